"""Sets up a front end: checks its tries, and installs the rest of its hooks.

It is imported for every user of vLLM, so it imports the rest only once a trie is configured.
"""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gen_plugins.errors import GenPluginsError, InputError
from gen_plugins.switches import disabled
from gen_plugins.vllm import wire
from gen_plugins.vllm.compat import frontend as table
from gen_plugins.vllm.compat import hooks, ledger
from gen_plugins.vllm.compat.hooks import Original
from gen_plugins.vllm.log import logger
from gen_plugins.vllm.settings import KEY, NONE, Settings

if TYPE_CHECKING:
    from gen_plugins.vllm.frontend.front_end import FrontEnd

# By the id of their config, until its input processor starts. A launcher has none: it keeps its
# entry, and so keeps current snapshots on a machine that runs only engines.
_waiting: dict[str, "FrontEnd"] = {}


def make_config(original: Original, engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs before any weights load: in the launcher, and in each API server."""
    command = wire.COMMAND.get(engine_args)
    try:
        if (settings := wire.settings_of(engine_args)) is None:
            return original(engine_args, *args, **kwargs)
        _refuse_other_front_ends(command)
        front_end = _start(settings, lambda: original(engine_args, *args, **kwargs))
    except GenPluginsError as error:
        if command is None:
            raise
        sys.exit(f"gen-plugins: {error}")
    _waiting[front_end.config.instance_id] = front_end
    return front_end.config


def start_input_processor(original: Original, processor: Any, *args: Any, **kwargs: Any) -> None:
    """Every front end has one, wherever and however its config was made."""
    config = wire.config_among(*args, *kwargs.values())
    if (settings := wire.settings_of(config)) is not None:
        front_end = _waiting.pop(config.instance_id, None) or _start(settings, lambda: config)
        from gen_plugins.vllm.frontend.front_end import FRONT_END

        FRONT_END.set(processor, front_end)
    original(processor, *args, **kwargs)


def refuse_without_tries(
    original: Original,
    processor: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """On an engine that was given no tries, a request that needs one would run unconstrained."""
    extra = getattr(params, "extra_args", None)
    structured = getattr(params, "structured_outputs", None)
    if (extra or structured) and wire.settings_of(processor.vllm_config) is None:
        from gen_plugins.vllm.catalogs.requests import ARGUMENTS, Schema
        from gen_plugins.vllm.compat import VLLMValidationError

        names_one = any((extra or {}).get(key) not in (None, NONE) for key in ARGUMENTS)
        if names_one or ((schema := Schema.of(structured)) and schema.names_a_trie):
            raise VLLMValidationError(
                "this request needs a trie, and the engine has none. "
                "Start it with --guided-decoding-trie-path"
            )
    return original(processor, request_id, prompt, params, *args, **kwargs)


def _start(settings: Settings, get_config: Callable[[], Any]) -> "FrontEnd":
    ledger.check_fit("trie")
    from gen_plugins.vllm.catalogs.store import TrieStore
    from gen_plugins.vllm.compat import __version__
    from gen_plugins.vllm.frontend import mask_route, metrics
    from gen_plugins.vllm.frontend.front_end import FrontEnd

    # First, since a missing or damaged file needs no model to show.
    store = TrieStore(settings.tries, metrics.StoreObserver())
    config = get_config()
    model = config.model_config
    if model.runner_type != "generate" or getattr(model, "is_diffusion", False):
        raise InputError("a trie needs a model that generates one token after another")
    if not __version__.startswith(ledger.TESTED_VERSIONS):
        logger.warning("The trie backend fits vLLM %s, but has not been tested on it", __version__)
    mask_route.add_processor(settings, config)
    front_end = FrontEnd(config, settings, store)
    ours = wire.Configured.of(settings, tuple(map(store.recipe, store.current)))
    config.additional_config = config.additional_config | {KEY: ours}
    hooks.install(table.WITH_TRIES)
    if settings.routes:
        ledger.check_fit("routes")
        hooks.install(table.ROUTES)
    return front_end


def _refuse_other_front_ends(command: Any) -> None:
    """`vllm serve` has already replaced `auto` by its choice. An offline `LLM` has no command."""
    choice = os.environ.get("VLLM_USE_RUST_FRONTEND", "0").strip().lower()
    if command is not None and choice not in ("", "0", "auto"):
        raise InputError(
            "vLLM's Rust front end cannot enforce a trie. Set VLLM_USE_RUST_FRONTEND=0"
        )
    if getattr(command, "grpc", False):
        raise InputError("vLLM's gRPC front end cannot enforce a trie. Leave out --grpc")


def attach_routes(app: Any) -> None:
    if not disabled("trie") and not disabled("routes"):
        ledger.check_fit("routes")
        from gen_plugins.vllm.frontend.routes import router

        app.include_router(router)


def load_endpoint_plugins(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Adds our routes to those that VLLM_PLUGINS names, if any."""
    from importlib.metadata import entry_points

    plugins = list(original(*args, **kwargs))
    (ours,) = {*entry_points(group="vllm.endpoint_plugins", name="gen_plugins_routes")}
    return plugins if any(each.name == ours.name for each in plugins) else [*plugins, ours.load()()]
