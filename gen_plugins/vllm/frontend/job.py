"""A job is one prompt's search or score, as a generator. The drivers run it, online or offline.

It yields a list of requests that the engine may run at the same time, and is sent their
`RequestOutput`s in the same order. What it returns is its result.
"""

from collections.abc import Generator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from gen_plugins.errors import GenPluginsError
from gen_plugins.vllm import wire
from gen_plugins.vllm.compat import BeamSearchSequence, RequestOutputKind, SamplingParams
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.prompts import Rendered
from gen_plugins.vllm.log import logger

Result = TypeVar("Result")
_ONE_TOKEN = {"max_tokens": 1, "temperature": 0.0, "flat_logprobs": True}


class Ask(NamedTuple):
    """One request to the engine, for a prompt followed by `tail`."""

    prompt: Rendered
    tail: list[int]
    message: wire.Search | wire.BeamStep | None = None  # None for a thought, which is sampled
    sampling: dict[str, Any] = _ONE_TOKEN  # with these arguments of `SamplingParams`.
    tokens: int = 0  # The most that the worker runs for it after the prompt, within one step.

    def engine_prompt(self) -> Any:
        """vLLM's own class carries the cache salt, any media and the encoder's input over."""
        tokens = self.prompt.token_ids + self.tail
        return BeamSearchSequence(self.prompt.given, tokens, []).get_prompt()

    def params(self) -> SamplingParams:
        kind = RequestOutputKind.FINAL_ONLY
        params = SamplingParams(
            detokenize=False, output_kind=kind, skip_clone=True, **self.sampling
        )
        if self.message is not None:
            wire.attach(params, self.message)
        return params


Job = Generator[list[Ask], Any, Result]


class Interrupted(GenPluginsError, RuntimeError):
    """The engine did not finish a search or a score."""

    def __init__(self, finish_reason: str, cause: str = "") -> None:
        super().__init__(cause or finish_reason)
        self.finish_reason = finish_reason


def advance(job: Job[Any], outputs: Sequence[Any] | None) -> tuple[list[Ask], Any]:
    """Start a job, or send it outputs. Returns its next requests, or none and its result."""
    try:
        return job.send(outputs), None
    except StopIteration as stop:
        return [], stop.value


def together(jobs: Sequence[Job[Result]]) -> Job[list[Result]]:
    """One job that runs several side by side, and returns all of their results."""
    states = [advance(job, None) for job in jobs]
    while asks := [ask for own, _ in states for ask in own]:
        outputs = iter((yield asks))
        states = [
            advance(job, list(islice(outputs, len(own)))) if own else (own, result)
            for job, (own, result) in zip(jobs, states, strict=True)
        ]
    return [result for _, result in states]


def finished(outputs: Sequence[Any]) -> list[Any]:
    """The one `CompletionOutput` of each request. It raises unless all have run to their end."""
    completions = [output.outputs[0] for output in outputs]
    for completion in completions:
        if completion.finish_reason in ("abort", "error"):
            raise Interrupted(completion.finish_reason)
    return completions


def in_worker(ask: Ask) -> Job[wire.SearchResult]:
    """Offer a whole search or score to the worker. Its result has arrays, unless it `declined`."""
    outputs = yield [ask]
    finished(outputs)
    if (result := wire.SearchResult.of(outputs[0])) is None:
        _warn_once("A search came back without a result, so it runs as steps. See the worker's log")
        return wire.SearchResult(declined="the worker does not run searches")
    if result.failed:
        raise Interrupted("error", result.failed)
    if not result.declined:
        metrics.count_work(result.nodes, result.passes)
    return result


@lru_cache
def _warn_once(message: str) -> None:
    logger.warning(message)
