"""The server's doors: completions, chat and responses. Nothing deeper applies the default trie."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from vllm.sampling_params import StructuredOutputsParams

from gen_plugins.errors import InputError
from gen_plugins.serving.constraint import Constraint
from gen_plugins.vllm import hooks
from gen_plugins.vllm.frontend.admission import attach
from gen_plugins.vllm.frontend.beams import check_searchable, refuse_other_constraints
from gen_plugins.vllm.frontend.state import Ask, Front, Refusal, check_options, front_of, refusals

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")

# Carries a door's constraint to where the same call makes its parameters.
_constraint: ContextVar[Constraint | None] = ContextVar("constraint", default=None)


def install() -> None:
    for targets, wrapper in ((hooks.SERVER_DOORS, _door), (hooks.MAKE_PARAMS, _make_params)):
        for target in targets:
            hooks.wrap(target, wrapper)


async def _door(
    original: Callable[..., Awaitable[Any]], serving: Any, request: Any, raw_request: Any = None
) -> Any:
    previous = _constraint.set(None)
    try:
        if front := front_of(serving.engine_client):
            with refusals():
                _constraint.set(await _resolve(front, serving, request, raw_request))
        return await original(serving, request, raw_request)
    except Refusal as refusal:
        return serving.create_error_response(str(refusal))
    finally:
        _constraint.reset(previous)


async def _resolve(front: Front, serving: Any, request: Any, raw_request: Any) -> Constraint | None:
    is_batch = hasattr(request, "to_chat_completion_request")  # Its chats differ only in messages.
    single = request.to_chat_completion_request(request.messages[0]) if is_batch else request
    is_response = hasattr(single, "max_output_tokens")
    structured = single.extract_structured_outputs()
    takes_default = not is_response and not getattr(single, "tools", None)
    constraint = await front.resolve_aside(Ask(single.vllm_xargs or {}, structured, takes_default))
    wants_beams = not is_response and single.use_beam_search
    if constraint is None:
        if wants_beams:
            refuse_other_constraints(structured)
        return None
    check_options(single, constraint)
    if wants_beams:
        check_searchable(front.config, single.n or 1)
    if structured is None:  # To vLLM's parsers, a trie looks like a choice.
        request.structured_outputs = StructuredOutputsParams(choice=["trie"])
        if is_response and request.text is not None:
            request.text.format = None  # Plain text, which vLLM would count as a second constraint.
    if is_response or hasattr(single, "messages"):
        constraint, given = as_chat(constraint, serving, single), vars(single)
    else:  # The parsed request cannot tell an absent limit from 16.
        given = vars(single) if raw_request is None else await raw_request.json()
    if any(given.get(name) is not None for name in _LIMITS):
        return constraint
    enough = constraint.trie.max_length + 1
    return replace(constraint, max_tokens=min(enough, serving.override_max_tokens or enough))


def as_chat(constraint: Constraint, serving: Any, request: Any) -> Constraint:
    return replace(
        constraint, chat_template_kwargs=serving._effective_chat_template_kwargs(request)
    )


def _make_params(original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
    params, constraint = original(request, *args, **kwargs), _constraint.get()
    if constraint is None:
        return params
    if getattr(request.extract_structured_outputs(), "choice", None) is not None:
        return attach(params, constraint)
    # A parser has made a grammar of the choice: the answer may be a tool call, or needs a header.
    if constraint.snapshot is None and not getattr(request, "use_beam_search", False):
        return params
    with refusals():
        raise InputError(
            "a trie or constrained beams cannot be combined with a tool call, or with a chat "
            "format that wraps its answer, as gpt-oss's does. Set tool_choice to none, or send a "
            "completion whose prompt ends where the answer begins"
        )
