"""Our logger is below vLLM's, so that it shares its handlers and level."""

import logging

logger = logging.getLogger("vllm.gen_plugins")
