"""The functions that vLLM calls, in each of its processes, through `vllm.general_plugins`."""

import importlib
import logging

from gen_plugins.vllm import hooks

# Below "vllm", so that it shares vLLM's handlers and level.
logger = logging.getLogger("vllm.gen_plugins")


def register_detokenizer() -> None:
    _register_text_plugin("detokenizer")


def register_token_text() -> None:
    _register_text_plugin("token_text")


def _register_text_plugin(name: str) -> None:
    """vLLM is whole without a text plugin, so one that does not fit steps aside."""
    if hooks.disabled(name):
        return
    if reason := hooks.misfit(name):
        logger.warning("gen_plugins_%s is off, as it does not fit this vLLM: %s", name, reason)
        return
    importlib.import_module(f"gen_plugins.vllm.text.{name}").install()
