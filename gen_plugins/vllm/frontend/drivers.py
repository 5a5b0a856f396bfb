"""The two drivers of jobs: one for an `LLM`, and one for an `AsyncLLM`, which others share."""

import asyncio
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from math import ceil
from typing import Any

import msgspec

from gen_plugins.errors import InputError
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.resolver import run_aside
from gen_plugins.vllm.compat import MaxQueuedTokensError, QueueOverflowError, RequestOutput
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.front_end import required_front_end
from gen_plugins.vllm.frontend.job import Ask, Interrupted, Job, Result, advance, together
from gen_plugins.vllm.frontend.line import Caller
from gen_plugins.vllm.frontend.refusals import refusals
from gen_plugins.vllm.log import logger

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5  # Seconds. Each pause is twice the one before.


def run(llm: Any, jobs: Sequence[Job[Result]], window: int) -> list[Result]:
    """Run jobs to their end, `window` of them at a time."""
    engine, results = llm.llm_engine, []
    if engine.has_unfinished_requests():
        raise InputError("a search or a score cannot start while enqueued requests are unfinished")
    try:
        for first in range(0, len(jobs), max(window, 1)):
            asks, done = advance(job := together(jobs[first : first + window]), None)
            while asks:
                outputs = llm._render_and_run_requests(
                    (ask.engine_prompt() for ask in asks),
                    [ask.params() for ask in asks],
                    RequestOutput,
                    lora_requests=[ask.prompt.passed_on.get("lora_request") for ask in asks],
                    priorities=[ask.prompt.passed_on.get("priority", 0) for ask in asks],
                    use_tqdm=False,
                )
                asks, done = advance(job, outputs)
            results += done
    except BaseException:  # Such as Ctrl-C. All that is left in the engine is ours.
        engine.abort_request(list(engine.output_processor.request_states), internal=True)
        raise
    return results


class AsyncDriver:
    """Runs one caller's jobs. If one fails or `run` is cancelled, all their requests are aborted.

    Args:
        is_quick: Whether the jobs may advance on the event loop, and need no thread.
    """

    def __init__(
        self, engine: Any, caller: Caller, *, is_quick: bool, request_id: str = ""
    ) -> None:
        self._engine, self._front_end = engine, required_front_end(engine)
        self._caller, self._is_quick = caller, is_quick
        self._request_id = request_id or f"trie-{uuid.uuid4().hex}"
        self._advancing, self._start = asyncio.Lock(), time.monotonic()

    async def run(
        self, jobs: Sequence[Job[Result]], window: int = 1, tokens_each: int = 1
    ) -> list[Result]:
        """Run jobs to their end. At most `window` are alive, and no more than keep the line busy.

        Args:
            tokens_each: About how many tokens each job has the worker run.

        Raises:
            QueueOverflowError: vLLM's own, if its requests and the callers in line together have
                reached `--max-num-queued-reqs`. A caller is let in or turned away whole.
        """
        line = self._front_end.line
        self._engine.check_admission(len(line.waiting) - (self._caller in line.waiting) + 1)
        unstarted, results = enumerate(jobs), {}

        async def work() -> None:
            for number, job in unstarted:
                results[number] = await self._finish(job)
                metrics.WAITING.dec()

        window = min(window, len(jobs), line.seats, 2 + 2 * line.tokens // tokens_each)
        workers = [asyncio.create_task(work()) for _ in range(window)]
        metrics.WAITING.inc(len(jobs))
        try:
            await asyncio.gather(*workers)
        except Interrupted as error:
            logger.error("The search or score of %s was interrupted: %s", self._request_id, error)
            metrics.ERRORS.labels("interrupted").inc()
            raise
        finally:
            metrics.WAITING.dec(len(jobs) - len(results))
            for worker in workers:
                worker.cancel()
        return [results[number] for number in range(len(jobs))]

    async def _finish(self, job: Job[Result]) -> Result:
        ranks, pinned, outputs = self._front_end.ranks, dict[str, int](), None
        while True:
            # One job advances at a time, and other callers' work goes on between two of them.
            async with self._advancing:
                with refusals():
                    asks, result = await run_aside(advance, job, outputs, inline=self._is_quick)
                await asyncio.sleep(0)
            if not asks:
                metrics.SECONDS.observe(time.monotonic() - self._start)
                return result
            # Requests that repeat a prompt go to one data-parallel rank, whose cache holds it.
            if ranks and not pinned and (outputs or not isinstance(asks[0].message, wire.Search)):
                pinned["data_parallel_rank"] = next(ranks)
            is_first, outputs, pause = outputs is None, [None] * len(asks), 0.0
            while missing := [place for place, output in enumerate(outputs) if output is None]:
                await asyncio.sleep(pause)
                again = [asks[place] for place in missing]
                answered = await self._send(again, pinned, is_first and not pause)
                for place, output in zip(missing, answered, strict=True):
                    outputs[place] = output
                pause = min(2 * pause or _FIRST_PAUSE, _LONGEST_PAUSE)

    async def _send(self, asks: list[Ask], pinned: dict[str, int], is_first: bool) -> list[Any]:
        """Send each request when its turn comes, and wait for all outputs."""
        tasks: list[asyncio.Task[Any]] = []
        with ExitStack() as at_the_end:
            for ask in asks:
                length = len(ask.prompt.token_ids) + len(ask.tail)  # See `FrontEnd.line`.
                seats = max(1 if ask.message else 2, ceil(length * self._front_end.seats_a_token))
                leave = await self._front_end.line.enter(self._caller, seats, ask.tokens)
                tasks.append(task := asyncio.create_task(self._output(ask, pinned)))
                task.add_done_callback(leave)
                at_the_end.callback(task.cancel)
                if len(tasks) == 1:
                    at_the_end.enter_context(metrics.running())
                    if is_first:
                        metrics.LINE_SECONDS.observe(time.monotonic() - self._start)
            return await asyncio.gather(*tasks)

    async def _output(self, ask: Ask, pinned: dict[str, int]) -> Any:
        """A request's last output, or None if it must be sent again after a pause."""
        if isinstance(ask.message, wire.Search):
            ask = ask._replace(message=msgspec.structs.replace(ask.message, may_retry=True))
        name = f"{self._request_id}-beam-{uuid.uuid4().hex[:16]}"
        more = pinned | {key: own for key, own in ask.prompt.passed_on.items() if own is not None}
        try:
            outputs = self._engine.generate(ask.engine_prompt(), ask.params(), name, **more)
            output = [each async for each in outputs][-1]
        except (QueueOverflowError, MaxQueuedTokensError):  # Others have since filled the queue.
            return None
        result = wire.SearchResult.of(output)
        return None if result and result.busy else output
