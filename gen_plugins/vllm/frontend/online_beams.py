"""A constrained beam search on a server, where each step is a request to the engine."""

import asyncio
import inspect
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

from vllm import CompletionOutput, RequestOutput

from gen_plugins.errors import InputError
from gen_plugins.serving.store import logger
from gen_plugins.vllm import hooks
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.admission import attached
from gen_plugins.vllm.frontend.beams import Beams, Interrupted, options_of
from gen_plugins.vllm.frontend.state import front_of, refusals


def install() -> None:
    for target in hooks.SERVER_BEAMS:
        hooks.wrap(target, _beam_search)


def _beam_search(original: Callable[..., Any], serving: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(serving, *args, **kwargs).arguments
    _, prompt, request_id, params = (
        given.pop(k) for k in ("self", "prompt", "request_id", "params")
    )
    constraint, front = attached(params), front_of(serving.engine_client)
    if constraint is None or front is None:
        return original(serving, *args, **kwargs)
    with refusals():
        beams = Beams(front, constraint, prompt, options_of(params))
        if beams.done:
            raise InputError("no item of the trie fits within max_tokens and max_model_len")
    return _answer(serving.engine_client, beams, request_id, params, given)


async def run(engine: Any, beams: Beams, request_id: str, passed_on: dict[str, Any]) -> None:
    """Search to the end. `passed_on` goes to each step: the LoRA, the priority and so on."""

    async def last_output(prompt: Any, params: Any) -> Any:
        name = f"{request_id}-beam-{uuid.uuid4().hex[:16]}"
        return [output async for output in engine.generate(prompt, params, name, **passed_on)][-1]

    try:
        while not beams.done:
            tasks = [asyncio.create_task(last_output(*request)) for request in beams.requests()]
            try:
                beams.advance(await asyncio.gather(*tasks))
            finally:
                for task in tasks:  # Cancelling a step aborts it in the engine.
                    task.cancel()
    except Interrupted as error:
        logger.error("The beam search of %s was interrupted: %s", request_id, error)
        metrics.ERRORS.labels("interrupted").inc()
        raise


async def _answer(
    engine: Any, beams: Beams, request_id: str, params: Any, passed_on: dict[str, Any]
) -> AsyncIterator[RequestOutput]:
    outputs = []
    try:
        await run(engine, beams, request_id, passed_on)
    except Interrupted as error:
        outputs.append(CompletionOutput(0, "", [], None, [], finish_reason=error.args[0]))
    else:
        skip = getattr(params, "skip_special_tokens", True)
        for index, (finish, logprobs) in enumerate(beams.results_with_logprobs()):
            hit = finish.hit
            text = beams.text(hit, skip_special_tokens=skip)
            tokens = finish.tokens if params.include_stop_str_in_output else hit.token_ids
            outputs.append(
                CompletionOutput(index, text, tokens, hit.logprob, logprobs, finish_reason="stop")
            )
    yield RequestOutput(
        request_id, beams.decoder_prompt.get("prompt"), beams.prompt_ids, None, outputs, True
    )
