"""A worker's life: its hooks, the memory for its searches, their self-check, and sleep.

It is imported for every user of vLLM, so it imports the rest only once a trie is configured.
"""

from contextlib import suppress
from typing import Any

from gen_plugins.errors import InputError
from gen_plugins.switches import disabled
from gen_plugins.vllm import wire
from gen_plugins.vllm.compat import hooks, ledger
from gen_plugins.vllm.compat import worker as table
from gen_plugins.vllm.compat.config import why_no_prefix_cache, why_no_search, why_not_in_worker
from gen_plugins.vllm.compat.hooks import Original
from gen_plugins.vllm.log import logger
from gen_plugins.vllm.wire import SEARCHES

# What we keep on a model runner, beside its `SEARCHES`.
_SELF_CHECK = wire.AddedAttribute[Any]("self_check")
_TRIES = wire.AddedAttribute[Any]("tries")
_WHY_STEPS = wire.AddedAttribute[str | None]("why_steps")
_BY_CHOICE = "the settings say so"


def start_worker(original: Original, worker: Any, *args: Any, **kwargs: Any) -> None:
    config = wire.config_among(*args, *kwargs.values())
    if wire.settings_of(config) is not None:
        ledger.check_fit("trie")
        hooks.install(table.WITH_TRIES)
        hooks.install(table.LIFE_CYCLE, type(worker))
        if _why_steps(config) is None:
            hooks.install(table.SEARCH)
    original(worker, *args, **kwargs)


def _why_steps(config: Any) -> str | None:
    """Why this worker will run no searches, as far as it shows before the model is loaded."""
    settings = wire.settings_of(config)
    if settings is None or settings.beams == "steps" or disabled("worker_search"):
        return _BY_CHOICE
    if reason := why_not_in_worker(config):
        return f"the engine has {reason}"
    if reason := ledger.misfit("worker_search"):
        return f"the search does not fit this version of vLLM: {reason}"
    return None


def load_model(original: Original, worker: Any, *args: Any, **kwargs: Any) -> Any:
    """Take our memory. vLLM measures its own next, so ours is counted.

    The weights are loaded into a pool of their own, which sleep may discard, and from which nothing
    else can be allocated. This comes after that pool has closed.
    """
    result = original(worker, *args, **kwargs)
    config, runner = worker.vllm_config, worker.model_runner
    if (settings := wire.settings_of(config)) is None or SEARCHES.get(runner) is not None:
        return result
    from gen_plugins.runtime import search
    from gen_plugins.vllm.worker.device_tries import DeviceTries

    reason = _why_steps(config) or _unsupported_model(runner)
    _WHY_STEPS.set(runner, reason)
    ranks_on_device = reason is None and search.ranks_on(runner.device)
    for_ranking = DeviceTries.of(config, runner.device) if ranks_on_device else None
    if tries := DeviceTries.used_by(config):
        _TRIES.set(runner, tries)
        tries.take_memory()
    if reason is None:
        from gen_plugins.vllm.worker.searches import Searches
        from gen_plugins.vllm.worker.self_check import SelfCheck

        SEARCHES.set(runner, searches := Searches(runner, settings, for_ranking))
        _SELF_CHECK.set(runner, SelfCheck(worker, searches))
    return result


def _unsupported_model(runner: Any) -> str | None:
    from gen_plugins.vllm.compat import GPUModelRunner
    from gen_plugins.vllm.worker.layers import unsupported_layer

    if not isinstance(runner, GPUModelRunner):
        return "its model runner is not one that is known"
    try:
        return unsupported_layer(runner)
    except Exception as error:
        return f"its layers are not known ({error!r})"


def warm_up(original: Original, worker: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM's warm-up ends by sizing its cache. So memory that we cannot use is freed before it."""
    config, runner = worker.vllm_config, worker.model_runner
    if (settings := wire.settings_of(config)) is None:
        return original(worker, *args, **kwargs)
    reason = _WHY_STEPS.get(runner)
    if (check := _SELF_CHECK.get(runner)) is not None and (reason := check.check_attention()):
        _give_up(runner)
    del check  # It holds memory too.
    if reason is not None:
        if settings.beams == "worker":
            raise InputError(f'beams="worker" cannot be had, as {reason}')
        _announce_steps(config, reason)
    result = original(worker, *args, **kwargs)
    if (check := _SELF_CHECK.get(runner)) is not None:
        check.check_graphs()  # For an engine that has captured none of its own.
        _SELF_CHECK.set(runner, None)
    return result


def capture_model(original: Original, runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Our graphs are captured right after vLLM's, unless those are only for measuring."""
    result = original(runner, *args, **kwargs)
    if (check := _SELF_CHECK.get(runner)) is not None and not kwargs.get("profile_only"):
        check.check_graphs()
    return result


def _give_up(runner: Any) -> None:
    searches: Any = SEARCHES.get(runner)
    searches.release_memory()
    for layer in searches.model.layers:
        layer.uninstall()
    for attribute in SEARCHES, _SELF_CHECK:
        attribute.set(runner, None)
    if (tries := _TRIES.get(runner)) is not None and not tries.serves_masks:
        tries.forget()
        _TRIES.set(runner, None)


def _announce_steps(config: Any, reason: str) -> None:
    if refused := why_no_search(config):
        logger.info("Constrained beam searches are refused, as the engine has %s", refused)
        return
    log = logger.info if reason == _BY_CHOICE else logger.warning
    log("Beam searches run as steps, a request for each beam and token, as %s", reason)
    if uncached := why_no_prefix_cache(config):
        logger.warning("Each beam will compute much or all of its prompt again, as %s", uncached)


def _holders(worker: Any) -> list[Any]:
    held = (attribute.get(worker.model_runner) for attribute in (SEARCHES, _TRIES))
    return [each for each in held if each is not None]


def sleep(original: Original, worker: Any, *args: Any, **kwargs: Any) -> Any:
    """A sleeping engine leaves the device to a trainer, so our reserves go too. The tries stay."""
    for holder in _holders(worker):
        holder.release_memory()
    return original(worker, *args, **kwargs)


def wake_up(original: Original, worker: Any, tags: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Our reserves come back with the cache. If there is no room, searches run as steps."""
    import torch

    result = original(worker, tags, *args, **kwargs)
    for holder in _holders(worker) if tags is None or "kv_cache" in tags else ():
        with suppress(torch.OutOfMemoryError):
            holder.take_memory()
    return result
