"""The one place that chooses between the host's bitmask and the processor on the device."""

from typing import Any

from gen_plugins.errors import InputError
from gen_plugins.serving.constraint import Constraint
from gen_plugins.vllm.settings import Settings

PROCESSOR = "gen_plugins.vllm.worker.processor:TrieProcessor"

# A worker makes a request's trie between two steps, while the host route has a thread for it.
MAX_DEVICE_RECIPE_BYTES = 64 << 10


def has_v2_runner(config: Any) -> bool:
    return bool(getattr(config, "use_v2_model_runner", True))


def wants_device(settings: Settings, config: Any) -> bool:
    """Whether this engine gets the processor at all."""
    from vllm.platforms import current_platform

    fits = has_v2_runner(config) and not getattr(config.model_config, "return_sampling_mask", False)
    if settings.route == "device" and not fits:
        raise InputError(
            "the device route needs vLLM's V2 model runner, and no --return-sampling-mask"
        )
    on_cuda = current_platform.is_cuda()
    return settings.route == "device" or (settings.route == "auto" and on_cuda and fits)


def route(
    settings: Settings, config: Any, params: Any, constraint: Constraint, thinks: bool
) -> str:
    """Only the host's mask comes before log-probabilities are taken, and waits for reasoning."""
    if PROCESSOR not in (config.model_config.logits_processors or ()):
        return "host"
    if thinks or params.num_logprobs is not None or params.thinking_token_budget is not None:
        return "host"
    is_large = len(constraint.recipe) > MAX_DEVICE_RECIPE_BYTES
    return "host" if settings.route == "auto" and is_large else "device"
