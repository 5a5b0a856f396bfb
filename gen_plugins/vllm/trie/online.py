"""The server's doors: completions and chat. The default trie is applied here and nowhere deeper."""

import asyncio
import inspect
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from vllm import CompletionOutput, RequestOutput

from gen_plugins.errors import InputError
from gen_plugins.vllm import hooks
from gen_plugins.vllm.trie import metrics
from gen_plugins.vllm.trie.admission import attach, attached
from gen_plugins.vllm.trie.beams import (
    Beams,
    Interrupted,
    check_searchable,
    options_of,
    refuse_other_constraints,
)
from gen_plugins.vllm.trie.catalog import logger
from gen_plugins.vllm.trie.constraint import Constraint
from gen_plugins.vllm.trie.front import Ask, Front, Refusal, check_options, front_of, refusals

# Carries a door's constraint to where the same call makes its parameters.
_constraint: ContextVar[Constraint | None] = ContextVar("constraint", default=None)


def install() -> None:
    for targets, wrapper in (
        (hooks.SERVER_DOORS, _door),
        (hooks.MAKE_PARAMS, _make_params),
        (hooks.SERVER_BEAMS, _beam_search),
    ):
        for target in targets:
            hooks.wrap(target, wrapper)


async def _door(
    original: Callable[..., Awaitable[Any]], serving: Any, request: Any, raw_request: Any = None
) -> Any:
    constraint = None
    if front := front_of(serving.engine_client):
        try:
            with refusals():
                constraint = await _resolve(front, serving, request, raw_request)
        except Refusal as refusal:
            return serving.create_error_response(str(refusal))
    previous = _constraint.set(constraint)
    try:
        return await original(serving, request, raw_request)
    finally:
        _constraint.reset(previous)


async def _resolve(front: Front, serving: Any, request: Any, raw_request: Any) -> Constraint | None:
    single = request
    if hasattr(
        request, "to_chat_completion_request"
    ):  # A batch: its chats differ only in messages.
        single = request.to_chat_completion_request(request.messages[0])
    structured = single.extract_structured_outputs()
    takes_default = not getattr(single, "tools", None)
    constraint = await front.resolve_aside(Ask(single.vllm_xargs or {}, structured, takes_default))
    if constraint is None:
        if single.use_beam_search:
            refuse_other_constraints(structured)
        return None
    check_options(single, constraint)
    if single.use_beam_search:
        check_searchable(front.config, single.n or 1)
    request.structured_outputs = None  # A choice, which a parser must not rewrite as a grammar.
    if hasattr(single, "messages"):
        constraint = as_chat(constraint, serving, single)
        limit = single.max_completion_tokens or single.max_tokens
    elif raw_request is not None:  # The parsed request cannot tell an absent limit from 16.
        limit = (await raw_request.json()).get("max_tokens")
    else:
        limit = single.max_tokens
    if limit is not None:
        return constraint
    enough = constraint.trie.max_length + 1
    return replace(constraint, max_tokens=min(enough, serving.override_max_tokens or enough))


def as_chat(constraint: Constraint, serving: Any, request: Any) -> Constraint:
    return replace(
        constraint, chat_template_kwargs=serving._effective_chat_template_kwargs(request)
    )


def _make_params(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    params, constraint = original(*args, **kwargs), _constraint.get()
    return params if constraint is None else attach(params, constraint)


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
    return _answer(serving.engine_client, front, beams, request_id, params, given)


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
    engine: Any, front: Front, beams: Beams, request_id: str, params: Any, passed_on: dict[str, Any]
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
            text = front.tokenizer.decode(hit.token_ids, skip_special_tokens=skip)
            tokens = finish.tokens if params.include_stop_str_in_output else hit.token_ids
            outputs.append(
                CompletionOutput(index, text, tokens, hit.logprob, logprobs, finish_reason="stop")
            )
    yield RequestOutput(
        request_id, beams.decoder_prompt.get("prompt"), beams.prompt_ids, None, outputs, True
    )
