"""Chooses where a sampled request is masked: in the engine's bitmask, or on the device."""

from typing import Any

from gen_plugins.errors import InputError
from gen_plugins.vllm.catalogs.recipes import Constraint
from gen_plugins.vllm.compat import current_platform
from gen_plugins.vllm.settings import Settings

PROCESSOR = "gen_plugins.vllm.worker.processor:TrieProcessor"


def add_processor(settings: Settings, config: Any) -> None:
    """Add our logits processor to the config, if this engine is to have the device route."""
    model = config.model_config
    fits = not model.return_sampling_mask
    if settings.route == "device" and not fits:
        raise InputError("the device route cannot be combined with --return-sampling-mask")
    suits = settings.route == "auto" and fits and current_platform.is_cuda()
    if settings.route == "device" or suits:
        model.logits_processors = list(dict.fromkeys([*(model.logits_processors or []), PROCESSOR]))


def is_on_device(
    settings: Settings, config: Any, params: Any, constraint: Constraint, *, reasons: bool
) -> bool:
    if constraint.matcher or PROCESSOR not in (config.model_config.logits_processors or ()):
        return False
    # Only the engine's mask comes before log-probabilities are taken, and waits for reasoning.
    if reasons or params.num_logprobs is not None or params.thinking_token_budget is not None:
        return False
    if constraint.recipe.where:  # The engine works it out in a thread, and a worker in its step.
        return False
    # The device takes two launches for each distinct trie in a batch. That beats the bitmask for
    # the few that are served, and loses to it once each request has a filter of its own.
    return settings.route == "device" or constraint.recipe.served() is constraint.recipe
