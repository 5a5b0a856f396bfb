"""Runs jobs on an `AsyncLLM`: for a server's routes, and for `search_async`."""

import asyncio
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from gen_plugins.beam.hits import Hit
from gen_plugins.beam.query import warn_if_nothing_fits
from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.vllm.catalogs.resolver import run_aside
from gen_plugins.vllm.frontend import batches, metrics, prompts
from gen_plugins.vllm.frontend.front_end import required_front_end
from gen_plugins.vllm.frontend.job import Interrupted, Job, TreeJob
from gen_plugins.vllm.frontend.line import all_or_none
from gen_plugins.vllm.frontend.refusals import refusals
from gen_plugins.vllm.log import logger

# With any of these, making a job can take long, and other requests must go on meanwhile.
_SLOW_ARGUMENTS = ("include", "exclude", "where", "boost", "think")


def is_quick(given: Mapping[str, Any]) -> bool:
    """Whether a search with these arguments may be set up on the event loop."""
    return all(given[name] is None for name in _SLOW_ARGUMENTS)


async def search(engine: Any, given: Mapping[str, Any]) -> list[Hit]:
    """`gen_plugins.vllm.search_async`, once vLLM is known to be there."""
    if hasattr(engine, "llm_engine"):
        raise InputTypeError("search_async takes an AsyncLLM. For an LLM, call search")
    front_end, listed = required_front_end(engine), prompts.listed(given["prompt"])
    if len(listed) != 1:
        raise InputError(
            f"search_async takes one prompt, not {len(listed):,}: gather several calls"
        )
    (make,) = await run_aside(batches.searches, front_end, given, 1, inline=is_quick(given))
    rendered = await prompts.render_async(engine, listed[0])
    job = await run_aside(make, rendered, inline=is_quick(given))
    warn_if_nothing_fits([job.query])
    await run(engine, [job], {name: given[name] for name in ("lora_request", "priority")})
    return batches.hits_of([job])[0]


async def run(
    engine: Any, jobs: Sequence[Job], passed_on: dict[str, Any], request_id: str | None = None
) -> None:
    """Run jobs to their end. If one fails or the caller is cancelled, all requests are aborted.

    Args:
        passed_on: Goes to each request: the LoRA, the priority and so on.

    Raises:
        QueueOverflowError: vLLM's own, if its requests and our line together have reached
            `--max-num-queued-reqs`. A batch is let in or turned away whole.
    """
    engine.check_admission(jobs[0].front_end.line.waiting + 1)
    name, start = request_id or f"trie-{uuid.uuid4().hex}", time.monotonic()

    async def timed(job: Job) -> None:
        await _run(engine, job, dict(passed_on), name)
        metrics.SECONDS.observe(time.monotonic() - start)

    try:
        await all_or_none(map(timed, jobs))
    except Interrupted as error:
        logger.error("The search or score of %s was interrupted: %s", name, error)
        metrics.ERRORS.labels("interrupted").inc()
        raise


async def _run(engine: Any, job: Job, passed_on: dict[str, Any], request_id: str) -> None:
    line, ranks = job.front_end.line, job.front_end.ranks

    async def last_output(prompt: Any, params: Any) -> Any:
        name = f"{request_id}-beam-{uuid.uuid4().hex[:16]}"
        return [each async for each in engine.generate(prompt, params, name, **passed_on)][-1]

    job.may_retry, waited = True, 0.0
    while not job.done:
        if ranks and passed_on.get("data_parallel_rank") is None and job.repeats_prompt:
            passed_on["data_parallel_rank"] = next(ranks)
        with ExitStack() as gauges:
            gauges.enter_context(metrics.WAITING.track_inprogress())
            start = time.monotonic()
            if job.pause:
                await asyncio.sleep(job.pause)
            async with line.turn(job.cost):
                waited += time.monotonic() - start
                gauges.close()
                gauges.enter_context(metrics.RUNNING.track_inprogress())
                outputs = await all_or_none(last_output(*each) for each in job.requests())
        with refusals():
            job.advance(outputs)
    if isinstance(job, TreeJob):
        metrics.LINE_SECONDS.observe(waited)
        metrics.NODES.observe(job.nodes)
        metrics.PASSES.observe(job.passes)
    await all_or_none(_run(engine, each, dict(passed_on), request_id) for each in job.followers)
