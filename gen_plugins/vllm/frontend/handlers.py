"""The server's handlers of completions, chat and responses. Only they apply the default trie."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from gen_plugins.beam.options import SearchOptions
from gen_plugins.errors import InputError
from gen_plugins.patterns.pattern import NOT_FOR_BEAMS
from gen_plugins.patterns.schemas import as_text
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.requests import Schema, TrieRequest, check_options
from gen_plugins.vllm.compat import StructuredOutputsParams
from gen_plugins.vllm.frontend import arguments, tools
from gen_plugins.vllm.frontend.admission import constrained_copy
from gen_plugins.vllm.frontend.beams import check_searchable, refuse_other_constraints
from gen_plugins.vllm.frontend.front_end import FrontEnd, front_end_of
from gen_plugins.vllm.frontend.refusals import Refusal, refusals
from gen_plugins.vllm.frontend.served_search import boost_among, search_arguments

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_ID_LISTS = ("trie_include", "trie_exclude")


async def handle(
    original: Callable[..., Awaitable[Any]],
    serving: Any,
    request: Any,
    raw_request: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Resolves the constraint first, so that a bad one gets its 400 before any stream begins."""
    previous = wire.HANDLED.set(None)
    try:
        if front_end := front_end_of(serving.engine_client):
            with refusals():
                constrained = await _resolve(front_end, serving, request, raw_request)
            wire.HANDLED.set((constrained, request))
        return await original(serving, request, raw_request, *args, **kwargs)
    except Refusal as refusal:
        return serving.create_error_response(str(refusal))
    finally:
        wire.HANDLED.reset(previous)


async def _resolve(
    front_end: FrontEnd, serving: Any, request: Any, raw_request: Any
) -> wire.Constrained | wire.Deferred:
    arguments.adopt_unknown_fields(request)
    single, body = arguments.single(request), await _body(raw_request)
    is_response, is_chat = "max_output_tokens" in type(single).model_fields, _is_chat(single)
    structured = single.extract_structured_outputs()
    takes_default = not is_response and not (is_chat and single.tools)
    extra = arguments.as_sent(single.vllm_xargs, body)
    asked = arguments.trie_request(single, extra, structured, takes_default=takes_default)
    chat = serving._effective_chat_template_kwargs(single) if is_chat else None
    wants_beams = not is_response and single.use_beam_search
    in_tools = _schemas_of_tools(single)
    if wants_beams and (in_tools or asked.marks):
        raise InputError(NOT_FOR_BEAMS)
    if in_tools and asked.marks is None:
        for schema in in_tools:  # Only to refuse a bad one now.
            name = asked.name if f'"{asked.name}"' in (text := as_text(schema)) else None
            own = replace(asked, name=name) if name == asked.name else TrieRequest()
            await front_end.resolver.resolve_async(replace(own, schema=Schema(text)))
        check_options(single)
        tools.make_strict(request.tools, request.tool_choice)
        return wire.Deferred(chat)
    constraint = await front_end.resolver.resolve_async(asked)
    if constraint is not None:
        check_options(single)
    if constraint is None or asked.schema is not None:
        if wants_beams:
            refuse_other_constraints(structured)
        return wire.Deferred(chat, constraint is not None and constraint.snapshot is not None)
    if wants_beams:
        check_searchable(front_end, SearchOptions(num_beams=single.n or 1))
    else:
        arguments.refuse_search_options(front_end, extra)
    if is_chat and structured is None:
        request.structured_outputs = StructuredOutputsParams(choice=wire.PLACEHOLDER_CHOICE)
        if is_response and request.text is not None:
            request.text.format = None  # Plain text, which vLLM would count as a second constraint.
    # A parsed completion cannot tell an absent limit from 16.
    given = vars(single) if is_chat or body is None else body
    limit = None
    if not constraint.matcher and all(given.get(name) is None for name in _LIMITS):
        enough = constraint.trie.max_length + 1
        limit = min(enough, serving.override_max_tokens or enough)
    given, boost = search_arguments(extra), None
    if wants_beams and "boost" in given:
        boost = await asyncio.to_thread(boost_among, given, constraint, front_end.engine)
    return wire.Constrained(constraint, chat, limit, given, boost)


def _schemas_of_tools(request: Any) -> list[dict[str, Any]]:
    if not _is_chat(request):
        return []
    return tools.schemas_with_tries(request.tools, request.tool_choice)


def _is_chat(request: Any) -> bool:
    """Whether it is a chat. That goes by its class, since a client may add fields of any name."""
    return not type(request).model_fields.keys().isdisjoint(("messages", "max_output_tokens"))


async def _body(raw_request: Any) -> Any:
    """The request's JSON, which the server has already parsed and kept."""
    try:
        return None if raw_request is None else await raw_request.json()
    except (RuntimeError, ValueError):  # Another route has made the request.
        return None


def make_params(original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
    if (handled := wire.HANDLED.get()) is None:
        return original(request, *args, **kwargs)
    (constrained, given), extra = handled, request.vllm_xargs
    if extra and isinstance(constrained, wire.Constrained):  # vLLM would go over each of our ids.
        request.vllm_xargs = {key: value for key, value in extra.items() if key not in _ID_LISTS}
    try:
        params = original(request, *args, **kwargs)
    finally:
        request.vllm_xargs = extra
    with refusals():
        schema = Schema.of(getattr(params, "structured_outputs", None))
        tools.check_enforced(_schemas_of_tools(arguments.single(given)), schema)
        if isinstance(constrained, wire.Deferred):
            if constrained.must_name_a_trie and not (schema and schema.names_a_trie):
                raise InputError(
                    "vLLM has dropped the schema that has x-trie, as it does for a tool call"
                )
            if schema is not None:
                wire.attach(params := copy.copy(params), constrained)
            return params
    constraint = constrained.constraint
    if constraint.snapshot is None and constraint.matcher is None and _is_wrapped(request):
        return params  # A choice, which vLLM's own grammar now holds.
    refuse_wrapped_answer(request)
    return constrained_copy(params, constrained)


def _is_wrapped(request: Any) -> bool:
    """Whether a chat parser has made a grammar of the choice, for a tool call or a header."""
    return (
        _is_chat(request) and getattr(request.extract_structured_outputs(), "choice", None) is None
    )


def refuse_wrapped_answer(request: Any) -> None:
    with refusals():
        if _is_wrapped(request):
            raise InputError(
                "a trie or constrained beams cannot be combined with a tool call, or with a chat "
                "format that wraps its answer, as gpt-oss's does. Set tool_choice to none, or "
                "send a completion whose prompt ends where the answer begins"
            )
