"""Wraps the server's routes that generate. Only these and `LLM`'s methods apply the default trie.

A completion, a chat or a response passes here twice. `handle` comes first, and finds the request's
constraint. vLLM then renders the prompts and lets its parsers change the request. For each prompt
it asks for sampling parameters, to which `make_params` attaches the constraint, or for a beam
search, which `online_beams.py` takes over. `HANDLED` carries what `handle` found to those two.
"""

import copy
import json
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from gen_plugins.beam.options import SearchOptions
from gen_plugins.errors import InputError
from gen_plugins.patterns.pattern import NOT_FOR_BEAMS
from gen_plugins.patterns.schema.document import KEYWORD
from gen_plugins.patterns.schemas import as_text
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.boosts import ServedBoost
from gen_plugins.vllm.catalogs.recipes import Constraint
from gen_plugins.vllm.catalogs.requests import Schema, TrieRequest, check_options
from gen_plugins.vllm.catalogs.resolver import run_aside
from gen_plugins.vllm.compat import StructuredOutputsParams
from gen_plugins.vllm.compat.hooks import Original
from gen_plugins.vllm.frontend import arguments, tools
from gen_plugins.vllm.frontend.admission import constrained_copy
from gen_plugins.vllm.frontend.front_end import FrontEnd, front_end_of
from gen_plugins.vllm.frontend.line import Caller
from gen_plugins.vllm.frontend.refusals import Refusal, refusals

_LIMITS = ("max_output_tokens", "max_completion_tokens", "max_tokens")  # The first one set holds.
_ID_LISTS = ("trie_include", "trie_exclude")


@dataclass
class Handled:
    """What `handle` has found out about one HTTP request."""

    request: Any
    # None if it has no trie, or if its schema is settled only after vLLM's parsers have run.
    constraint: Constraint | None = None
    chat_template_kwargs: dict[str, Any] | None = None  # None unless it is a chat.
    unset_limit: int | None = None  # What `max_tokens` is raised to, if the request has set none.
    sent_x_trie: bool = False  # Its own schema names a trie, so the final one must too.
    # For constrained beams: their options, apart from the limit, their boost, and who they are for.
    beams: tuple[SearchOptions, ServedBoost, Caller] | None = None
    items: dict[int, wire.Items] = field(default_factory=dict)  # Of finished choices, by index.
    _prompts: "count[int]" = field(default_factory=count)
    _resolving: dict[Any, Any] = field(default_factory=dict)

    def for_next_prompt(self) -> wire.Constrained:
        """vLLM goes through the prompts in order, and numbers their choices in that order."""
        first = next(self._prompts) * (getattr(self.request, "n", None) or 1)

        def on_answer(index: int, items: wire.Items) -> None:
            self.items[first + index] = items

        return wire.Constrained(
            self.constraint, self.chat_template_kwargs, self.unset_limit, on_answer, self._resolving
        )


# `Handled` lives in a context variable, and not on the request, since vLLM copies requests. A copy
# would lack it, and so would not get the default trie.
HANDLED: ContextVar[Handled | None] = ContextVar("handled", default=None)


async def handle(
    original: Original,
    serving: Any,
    request: Any,
    raw_request: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Finds the constraint first, so that a bad one gets its 400 before any stream begins."""
    previous, handled = HANDLED.set(None), None
    try:
        if front_end := front_end_of(serving.engine_client):
            with refusals():
                HANDLED.set(handled := await _resolve(front_end, serving, request, raw_request))
        response = await original(serving, request, raw_request, *args, **kwargs)
    except Refusal as refusal:
        return serving.create_error_response(str(refusal))
    finally:
        HANDLED.reset(previous)
    if handled is None or _is_response(request):
        return response
    if isinstance(response, AsyncGenerator):
        return _stream_with_items(response, handled.items)
    # A prompt with fewer than `n` beams leaves gaps in the keys of `items`. So choices are
    # matched to items by their order, and not by their index.
    for choice, index in zip(getattr(response, "choices", ()), sorted(handled.items), strict=False):
        choice.trie_items = handled.items[index]
    return response


async def _stream_with_items(
    events: AsyncGenerator[Any, None], items: dict[int, wire.Items]
) -> AsyncGenerator[Any, None]:
    """Adds `trie_items` to each choice's last chunk.

    `on_answer` stores a choice's items in `items` before vLLM yields that chunk.
    """
    async with aclosing(events):
        async for event in events:
            if items and isinstance(event, str) and event.startswith("data: {"):
                chunk = json.loads(event.removeprefix("data: "))
                for choice in chunk.get("choices", ()):
                    if choice.get("finish_reason") and choice["index"] in items:
                        choice["trie_items"] = items.pop(choice["index"])
                        event = f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"
            yield event


async def _resolve(front_end: FrontEnd, serving: Any, request: Any, raw_request: Any) -> Handled:
    body = await _body(raw_request)
    ignored = arguments.adopt_ignored_fields(request, body)
    single, is_chat = arguments.single(request), _is_chat(request)
    chat = serving._effective_chat_template_kwargs(single) if is_chat else None
    structured = single.extract_structured_outputs()
    extra = arguments.as_sent(single.vllm_xargs, body)
    may_call_a_tool = is_chat and single.tools and single.tool_choice != "none"
    asked = arguments.trie_request(single, extra, structured, takes_default=not may_call_a_tool)
    wants_beams = not _is_response(request) and single.use_beam_search
    in_tools = _schemas_of_tools(single)
    if wants_beams and (in_tools or asked.marks):
        raise InputError(NOT_FOR_BEAMS)

    # vLLM's tool parser will join the tools' schemas into one, which admission then enforces.
    if in_tools and asked.marks is None:
        await _check_tool_schemas(front_end, in_tools, asked)
        check_options(single)
        arguments.refuse_top_level_rules(ignored)
        tools.make_strict(request.tools, request.tool_choice)
        return Handled(request, None, chat)

    constraint = await front_end.resolver.resolve_async(asked)
    handled = Handled(request, None, chat)
    if constraint is not None:
        check_options(single)
        arguments.refuse_top_level_rules(ignored)
        # A completion's limit is 16 once it is parsed, so only the body shows that it is unset.
        given = vars(single) if is_chat or not body else body
        is_unset = all(given.get(name) is None for name in _LIMITS)
        if is_unset and not (is_chat and constraint.matcher):
            enough = front_end.room_for(constraint)
            handled.unset_limit = min(enough, serving.override_max_tokens or enough)
    # A parser may still change a schema, so here it has only been checked.
    if constraint is None or asked.schema is not None:
        if wants_beams:
            arguments.refuse_other_constraints_on_beams(structured)
        handled.sent_x_trie = bool(constraint and constraint.snapshot)
        return handled

    handled.constraint = constraint
    if wants_beams:
        penalty = single.length_penalty if "length_penalty" in single.model_fields_set else None
        limit = handled.unset_limit or next(filter(None, map(vars(single).get, _LIMITS)), None)
        settings = front_end, constraint, single.n or 1, penalty, extra, limit
        options, boost = await run_aside(arguments.beam_settings, *settings, inline=not extra)
        handled.beams = options, boost, Caller(single.priority)
    else:
        arguments.refuse_search_options(front_end, extra)
    if is_chat and structured is None:
        # vLLM's chat parsers must see that the answer is constrained. If one of them wraps it,
        # this placeholder is gone by the time of `make_params`.
        request.structured_outputs = StructuredOutputsParams(choice=wire.PLACEHOLDER_CHOICE)
        if _is_response(request) and request.text is not None:
            request.text.format = None  # Plain text, which vLLM would count as a second constraint.
    return handled


async def _check_tool_schemas(
    front_end: FrontEnd, schemas: list[dict[str, Any]], asked: TrieRequest
) -> None:
    """Resolve each tool's schema alone, only so that a bad one is refused before any stream."""
    for text in map(as_text, schemas):
        # The request's filter is for the trie that it names, which this tool may not use.
        field = rf'"{KEYWORD}"\s*:\s*{re.escape(json.dumps(asked.name))}'
        own = asked if asked.name is None or re.search(field, text) else TrieRequest()
        await front_end.resolver.resolve_async(replace(own, schema=Schema(text)))


def make_params(original: Original, request: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `to_sampling_params`. By now vLLM's parsers have changed `request`."""
    if (handled := HANDLED.get()) is None:
        return original(request, *args, **kwargs)
    constraint, extra = handled.constraint, request.vllm_xargs
    # The constraint has applied the lists of ids. Hide them from vLLM, which would visit every id.
    if extra and constraint:
        request.vllm_xargs = {key: value for key, value in extra.items() if key not in _ID_LISTS}
    try:
        params = original(request, *args, **kwargs)
    finally:
        request.vllm_xargs = extra
    with refusals():
        schema = Schema.of(getattr(params, "structured_outputs", None))
        tools.check_enforced(_schemas_of_tools(arguments.single(handled.request)), schema)
        if handled.sent_x_trie and not (schema and schema.names_a_trie):
            raise InputError(
                "vLLM has dropped the schema that has x-trie, as it does for a tool call"
            )
    if constraint is None:
        if schema is not None:  # Admission will resolve it.
            wire.attach(params := copy.copy(params), handled.for_next_prompt())
        return params
    if constraint.snapshot is None and constraint.matcher is None and _is_wrapped(request):
        return params  # It is a plain `choice` list, which vLLM's own grammar now enforces.
    refuse_wrapped_answer(request)
    return constrained_copy(params, handled.for_next_prompt())


def refuse_wrapped_answer(request: Any) -> None:
    with refusals():
        if _is_wrapped(request):
            raise InputError(
                "a trie or constrained beams cannot be combined with a tool call, or with a chat "
                "format that wraps its answer, as gpt-oss's does. Set tool_choice to none, or "
                "send a completion whose prompt ends where the answer begins"
            )


# The routes below do not go through `make_params`. Their wrappers write the trie's name into the
# request's extra arguments, where admission finds it.


async def handle_tokens(
    original: Original,
    serving: Any,
    request: Any,
    raw_request: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Wraps `/inference/v1/generate`, whose body holds vLLM's `SamplingParams` themselves."""
    if front_end := front_end_of(serving.engine_client):
        body, params = await _body(raw_request), request.sampling_params
        with refusals():
            for fields in body, body.get("sampling_params") or {}:
                arguments.refuse_outside_extra_args(fields)
            asked = arguments.of_params(params, takes_default=True)
            params.extra_args = await _with_name(front_end, asked, params, params.extra_args)
    return await original(serving, request, raw_request, *args, **kwargs)


async def handle_speech(
    original: Original, serving: Any, audio_data: bytes, request: Any, *args: Any, **kwargs: Any
) -> Any:
    """Wraps transcriptions and translations."""
    if front_end := front_end_of(serving.engine_client):
        with refusals():
            arguments.refuse_unknown_form_fields(request.model_extra or {})
            asked = arguments.trie_request(request, request.vllm_xargs, None, takes_default=True)
            if request.use_beam_search and await front_end.resolver.resolve_async(asked):
                raise InputError("beams cannot be constrained on this route. Sample instead")
            request.vllm_xargs = await _with_name(front_end, asked, request, request.vllm_xargs)
    return await original(serving, audio_data, request, *args, **kwargs)


async def _with_name(front_end: FrontEnd, asked: TrieRequest, options: Any, extra: Any) -> Any:
    if (constraint := await front_end.resolver.resolve_async(asked)) is None:
        return extra
    check_options(options)
    is_named = constraint.snapshot is not None and asked.schema is None
    return (extra or {}) | {"trie": constraint.name} if is_named else extra


async def handle_rendering(
    original: Original, serving: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    """Wraps the routes that make bodies for `/inference/v1/generate`.

    A constraint in a field that vLLM ignores would be missing from such a body. So it is moved to a
    field that vLLM reads, or refused.
    """
    sent = (each for each in (*args, *kwargs.values()) if hasattr(each, "json"))
    body = await _body(next(sent, None))
    with refusals():
        arguments.adopt_ignored_fields(request, body)
    return await original(serving, request, *args, **kwargs)


async def handle_realtime(original: Original, connection: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `/v1/realtime`, which writes one endless answer, and takes no extra arguments."""
    front_end = front_end_of(connection.serving.engine_client)
    if front_end and await front_end.resolver.resolve_async(TrieRequest(takes_default=True)):
        raise InputError("this server has a default trie, which /v1/realtime cannot keep to")
    return await original(connection, *args, **kwargs)


def _schemas_of_tools(request: Any) -> list[dict[str, Any]]:
    return tools.schemas_with_tries(request.tools, request.tool_choice) if _is_chat(request) else []


def _is_response(request: Any) -> bool:
    """Whether it is for `/v1/responses`. Its class decides, as a client may add any field."""
    return "max_output_tokens" in type(request).model_fields


def _is_chat(request: Any) -> bool:
    return "messages" in type(request).model_fields or _is_response(request)


def _is_wrapped(request: Any) -> bool:
    """Whether a chat parser has replaced the choice by a grammar, for a tool call or a header."""
    return (
        _is_chat(request) and getattr(request.extract_structured_outputs(), "choice", None) is None
    )


async def _body(raw_request: Any) -> dict[str, Any]:
    """The request's JSON, which the server has already parsed. Empty if it came another way."""
    try:
        body = None if raw_request is None else await raw_request.json()
    except (RuntimeError, ValueError):
        return {}
    return body if isinstance(body, dict) else {}
