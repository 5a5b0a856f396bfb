"""A constrained beam search on a server."""

import inspect
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

from gen_plugins.errors import InputError
from gen_plugins.serving.line import all_or_none
from gen_plugins.vllm import wire
from gen_plugins.vllm.compat import CompletionOutput, RequestOutput
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.beam_text import logprobs_of
from gen_plugins.vllm.frontend.beams import Beams, Interrupted, rules_of
from gen_plugins.vllm.frontend.front_end import FrontEnd, front_end_of
from gen_plugins.vllm.frontend.handlers import refuse_wrapped_answer
from gen_plugins.vllm.frontend.refusals import refusals
from gen_plugins.vllm.log import logger


def beam_search(original: Callable[..., Any], serving: Any, *args: Any, **kwargs: Any) -> Any:
    handled, front_end = wire.HANDLED.get(), front_end_of(serving.engine_client)
    if handled is None or front_end is None or isinstance(handled[0], wire.Deferred):
        return original(serving, *args, **kwargs)
    constrained, request = handled[0], handled[1]
    refuse_wrapped_answer(request)
    given = inspect.signature(original).bind(serving, *args, **kwargs).arguments
    _, prompt, request_id, params = (
        given.pop(k) for k in ("self", "prompt", "request_id", "params")
    )
    with refusals():
        beams = Beams(front_end, constrained, prompt, *rules_of(params, constrained))
        refuse_if_nothing_fits(beams)
    # The rest go to each request, as vLLM's own beam search passes them.
    searcher = Searcher(front_end, serving.engine_client, given)
    wants_logprobs = request.logprobs is not None and request.logprobs is not False
    return _answer(searcher, beams, request_id, params, wants_logprobs)


def refuse_if_nothing_fits(beams: Beams) -> None:
    if reason := beams.query.no_item_fits():
        raise InputError(f"no item of the trie fits within the limit or max_model_len: {reason}")


class Searcher:
    """`passed_on` goes to each request: the LoRA, the priority and so on."""

    def __init__(self, front_end: FrontEnd, engine: Any, passed_on: dict[str, Any]) -> None:
        self.front_end, self._engine, self._passed_on = front_end, engine, passed_on

    async def run(self, beams: Beams, request_id: str) -> None:
        passed_on, ranks = dict(self._passed_on), self.front_end.ranks

        async def last_output(prompt: Any, params: Any) -> Any:
            name = f"{request_id}-beam-{uuid.uuid4().hex[:16]}"
            return [
                each async for each in self._engine.generate(prompt, params, name, **passed_on)
            ][-1]

        try:
            while not beams.done:
                if beams.steps and ranks and passed_on.get("data_parallel_rank") is None:
                    passed_on["data_parallel_rank"] = next(ranks)  # Whose cache has the prompt.
                async with self.front_end.line.turn(beams.cost):
                    outputs = await all_or_none(last_output(*each) for each in beams.requests())
                with refusals():
                    beams.advance(outputs)
        except Interrupted as error:
            logger.error("The beam search of %s was interrupted: %s", request_id, error)
            metrics.ERRORS.labels("interrupted").inc()
            raise


async def _answer(
    searcher: Searcher, beams: Beams, request_id: str, params: Any, wants_logprobs: bool
) -> AsyncIterator[RequestOutput]:
    outputs = []
    try:
        await searcher.run(beams, request_id)
    except Interrupted as error:
        outputs.append(CompletionOutput(0, "", [], None, [], finish_reason=error.finish_reason))
    for index, (hit, tokens) in enumerate(beams.generated()):
        text = beams.text(hit, skip_special_tokens=getattr(params, "skip_special_tokens", True))
        logprobs = (
            logprobs_of(searcher.front_end.tokenizer, hit, tokens) if wants_logprobs else None
        )
        shown = tokens if params.include_stop_str_in_output else hit.token_ids
        outputs.append(
            CompletionOutput(index, text, shown, hit.logprob, logprobs, finish_reason="stop")
        )
    yield RequestOutput(
        request_id, beams.decoder_prompt.get("prompt"), beams.prompt_ids, None, outputs, True
    )
