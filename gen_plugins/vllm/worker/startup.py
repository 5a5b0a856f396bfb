"""Sets up a worker: its hooks, the memory for its searches, and their trial.

It is imported for every user of vLLM, so it imports the rest only once a trie is configured.
"""

from collections.abc import Callable
from typing import Any

from gen_plugins.errors import InputError
from gen_plugins.switches import disabled
from gen_plugins.vllm import hooks, ledger, obstacles, wire
from gen_plugins.vllm.log import logger
from gen_plugins.vllm.worker import table


def start_worker(original: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
    config = wire.config_among(*args, *kwargs.values())
    if wire.settings_of(config) is not None:
        ledger.check_fit("trie")
        hooks.install(table.WITH_TRIES)
        hooks.install(table.WARM_UP, type(worker))
        if _obstacle(config) is None:
            hooks.install(table.SEARCH)
    original(worker, *args, **kwargs)


def _obstacle(config: Any) -> str | None:
    """Why this worker will run no searches, as far as it shows before the model is loaded."""
    settings = wire.settings_of(config)
    if settings is None or settings.beams == "steps" or disabled("worker_search"):
        return "the settings say so"
    if obstacle := obstacles.to_search_in_worker(config):
        return f"the engine has {obstacle}"
    if reason := ledger.misfit("worker_search"):
        return f"the search does not fit this version of vLLM: {reason}"
    return None


def load_model(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM measures its memory next, so what is taken here is counted."""
    result = original(runner, *args, **kwargs)
    if wire.SEARCHES.get(runner) is None and _obstacle(runner.vllm_config) is None:
        from gen_plugins.vllm.worker.searches import Searches

        wire.SEARCHES.set(runner, Searches(runner))
    return result


def warm_up(original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    """Our kernel is compiled before vLLM forbids that, and tried once its graphs are captured."""
    config = worker.vllm_config
    if (settings := wire.settings_of(config)) is None:
        return original(worker, *args, **kwargs)
    obstacle: str | None
    if (searches := wire.SEARCHES.get(worker.model_runner)) is None:
        result = original(worker, *args, **kwargs)
        obstacle = _obstacle(config) or "its model runner is not one that is known"
    else:
        from gen_plugins.vllm.worker.trial import Trial

        trial = Trial(worker, searches)
        trial.compile()
        result = original(worker, *args, **kwargs)
        obstacle = trial.run()
    if obstacle is not None:
        if settings.beams == "worker":
            raise InputError(f'beams="worker" cannot be had, as {obstacle}')
        _announce_steps(config, obstacle)
    return result


def _announce_steps(config: Any, reason: str) -> None:
    if refused := obstacles.to_any_search(config):
        logger.info("Constrained beam searches are refused, as the engine has %s", refused)
        return
    logger.info("Beam searches run as steps, a request for each beam and token, as %s", reason)
    if uncached := obstacles.to_prefix_cache(config):
        logger.warning("Each beam will compute much or all of its prompt again, as %s", uncached)
