"""What `search`, `score` and `search_async` do. Each gets its public twin's arguments by name."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gen_plugins.beam.hits import Hit, warn_if_out_of_nodes
from gen_plugins.beam.options import check_count
from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.vllm.catalogs.resolver import run_aside
from gen_plugins.vllm.frontend import drivers, prompts
from gen_plugins.vllm.frontend.front_end import FrontEnd, required_front_end
from gen_plugins.vllm.frontend.job import Job
from gen_plugins.vllm.frontend.line import Caller
from gen_plugins.vllm.frontend.scores import ScoreBatch
from gen_plugins.vllm.frontend.searches import PromptSearch, SearchBatch

# A prompt's hits, whether `max_nodes` has ended its search, and why it has no hits, if none fits.
_Searched = tuple[list[Hit], bool, str | None]
# Checking any of these can take long, and other requests must go on meanwhile.
_LONG_ARGUMENTS = ("include", "exclude", "where", "boost", "think", "beam_widths")


def search(llm: Any, given: Mapping[str, Any]) -> list[list[Hit]]:
    front_end, listed = _checked(llm, given)
    batch = SearchBatch(front_end, given, len(listed))
    rendered = prompts.render(llm, front_end, listed, given["lora_request"])
    jobs = [_search(batch, *own) for own in enumerate(rendered)]
    return warned(drivers.run(llm, jobs, min(given["batch_size"] or batch.window, batch.window)))


def score(llm: Any, given: Mapping[str, Any]) -> list[list[float]]:
    front_end, listed = _checked(llm, given)
    batch = ScoreBatch(front_end, given, len(listed))
    rendered = prompts.render(llm, front_end, listed, given["lora_request"])
    jobs = [batch.job(*own) for own in enumerate(rendered)]
    return [row.tolist() for row in drivers.run(llm, jobs, given["batch_size"] or len(jobs))]


def _checked(llm: Any, given: Mapping[str, Any]) -> tuple[FrontEnd, Sequence[Any]]:
    if given["batch_size"] is not None:
        check_count("batch_size", given["batch_size"])
    return required_front_end(getattr(llm, "llm_engine", None)), prompts.listed(given["prompts"])


async def search_async(engine: Any, given: Mapping[str, Any]) -> list[Hit]:
    if hasattr(engine, "llm_engine"):
        raise InputTypeError("search_async takes an AsyncLLM. For an LLM, call search")
    front_end, listed = required_front_end(engine), prompts.listed(given["prompt"])
    if len(listed) != 1:
        raise InputError(
            f"search_async takes one prompt, not {len(listed):,}: gather several calls"
        )
    check_count("priority", priority := given["priority"], -(2**63), 2**63 - 1)
    inline = all(given[name] is None for name in _LONG_ARGUMENTS)
    batch = await run_aside(SearchBatch, front_end, given, 1, inline=inline)
    rendered = await prompts.render_async(engine, front_end, listed[0])
    rendered.passed_on = {"lora_request": given["lora_request"], "priority": priority}
    driver = drivers.AsyncDriver(engine, Caller(priority), is_quick=batch.is_quick)
    return warned(await driver.run([_search(batch, 0, rendered)]))[0]


def _search(batch: SearchBatch, number: int, prompt: prompts.Rendered) -> Job[_Searched]:
    """It returns only what the caller needs, so that the prompt's trie and bonuses can go."""
    return summary((yield from batch.search(number, prompt).run()))


def summary(search: PromptSearch) -> _Searched:
    return search.hits(), any(own.ran_out_of_nodes for own in search.found), search.why_empty


def warned(results: Sequence[_Searched]) -> list[list[Hit]]:
    """The hits, for a caller in Python, who is warned of a prompt that got too few."""
    warn_if_out_of_nodes(np.array([ran_out for _, ran_out, _ in results]))
    for number, (*_, reason) in enumerate(results):
        if reason:
            warnings.warn(f"Prompt {number} gets no hits, as {reason}", UserWarning, stacklevel=4)
            break
    return [hits for hits, *_ in results]
