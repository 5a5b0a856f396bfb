"""Sets up a front end: checks its tries, and installs its hooks."""

from collections.abc import Callable
from typing import Any

from vllm import __version__

from gen_plugins.errors import InputError
from gen_plugins.serving.store import Catalog, logger
from gen_plugins.vllm import hooks
from gen_plugins.vllm.frontend import admission, answers, offline, online_beams
from gen_plugins.vllm.frontend import handlers as online
from gen_plugins.vllm.frontend.mask_route import PROCESSOR, wants_device
from gen_plugins.vllm.frontend.state import Front
from gen_plugins.vllm.settings import KEY, Settings

# Waiting for their input processor. A launcher has none: it keeps its entry, and so keeps current
# snapshots on a machine that runs only engines.
_fronts: dict[str, Front] = {}


def configure(settings: Settings, make_config: Callable[[], Any]) -> Any:
    """The engine's config, once every trie has been found whole and fit for its model."""
    catalog = Catalog(settings)  # First, since a missing or damaged file needs no model to show.
    config = make_config()
    if config.model_config.runner_type != "generate" or getattr(
        config.model_config, "is_diffusion", False
    ):
        raise InputError("a trie needs a model that generates one token after another")
    if wants_device(settings, config):
        processors = config.model_config.logits_processors or []
        config.model_config.logits_processors = list(dict.fromkeys([*processors, PROCESSOR]))
    if not __version__.startswith(hooks.TESTED_VERSIONS):
        logger.warning("The trie backend fits vLLM %s, but has not been tested on it", __version__)
    _fronts[config.instance_id] = Front(config, settings, catalog)
    hooks.wrap(hooks.START_INPUTS, _start_inputs)
    for module in (admission, answers, offline, online, online_beams):
        module.install()
    return config


def _start_inputs(
    original: Callable[..., None], processor: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    original(processor, config, *args, **kwargs)
    if settings := Settings.of(config.additional_config):
        front = _fronts.pop(config.instance_id, None)
        setattr(processor, KEY, front or Front(config, settings, Catalog(settings)))
