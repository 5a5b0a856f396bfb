"""Every request passes vLLM's input processor, where its constraint becomes a `wire` message."""

import asyncio
import copy
from dataclasses import replace
from typing import Any

from gen_plugins.errors import InputError
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.recipes import Constraint
from gen_plugins.vllm.catalogs.requests import ARGUMENTS, check_options
from gen_plugins.vllm.compat import SamplingParams, StructuredOutputsParams
from gen_plugins.vllm.compat.hooks import Original
from gen_plugins.vllm.frontend import answers, arguments, mask_route, metrics
from gen_plugins.vllm.frontend.front_end import FRONT_END, FrontEnd, front_end_of
from gen_plugins.vllm.frontend.refusals import refusals

# On parameters whose structured output has turned out to be none of ours.
_IS_LEFT_TO_VLLM = wire.AddedAttribute[bool]("is_left_to_vllm")


def constrained_copy(params: Any, constrained: wire.Constrained) -> Any:
    """Sampling parameters in which the constraint stands for all that asked for it."""
    params = copy.copy(params)
    params.extra_args = {k: v for k, v in (params.extra_args or {}).items() if k not in ARGUMENTS}
    wire.attach(params, constrained)
    params.max_tokens = constrained.limit(params.max_tokens)
    matcher = constrained.constraint.matcher if constrained.constraint else None
    is_ours = matcher is not None and matcher.plan.kind == "grammar"
    if is_ours or getattr(params.structured_outputs, "choice", None) is not None:
        params.structured_outputs = None
    return params


async def add_request(
    original: Original,
    engine: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Resolve the constraint of a request from another route, off the event loop."""
    if (front_end := front_end_of(engine)) and isinstance(params, SamplingParams):
        with refusals():
            if _is_unsettled(params):
                params = _settled(params, constraint := await _resolved(front_end, params))
                if constraint is None and params.structured_outputs is not None:
                    # Or `process_inputs` would rewrite the schema again, on the event loop.
                    _IS_LEFT_TO_VLLM.set(params := copy.copy(params), True)
    return await original(engine, request_id, prompt, params, *args, **kwargs)


async def _resolved(front_end: FrontEnd, params: Any) -> Constraint | None:
    asked, resolve = arguments.of_params(params), front_end.resolver.resolve_async
    if not isinstance(ours := wire.attached(params), wire.Constrained):
        return await resolve(asked)
    if asked.schema not in ours.resolving:
        ours.resolving[asked.schema] = asyncio.create_task(resolve(asked))
    return await ours.resolving[asked.schema]


def _is_unsettled(params: Any) -> bool:
    ours = wire.attached(params)
    return ours is None or (isinstance(ours, wire.Constrained) and ours.constraint is None)


def _settled(params: Any, constraint: Constraint | None) -> Any:
    """Attach a constraint, or the lack of one, and keep whatever a handler has attached."""
    known = wire.attached(params)
    if constraint is not None:
        known = known if isinstance(known, wire.Constrained) else wire.Constrained(None)
        return constrained_copy(params, replace(known, constraint=constraint))
    if known is not None:
        wire.send(params := copy.copy(params), None)
    return params


def process_inputs(
    original: Original,
    processor: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    front_end = FRONT_END.get(processor)
    if front_end is None or not isinstance(params, SamplingParams):
        return original(processor, request_id, prompt, params, *args, **kwargs)
    with refusals():
        params = _checked(front_end, params)
    request = original(processor, request_id, prompt, params, *args, **kwargs)
    if isinstance(ours := wire.attached(params), wire.Constrained):
        with refusals():
            _constrain(front_end, request, ours)
    elif isinstance(ours, wire.Search | wire.BeamStep):
        wire.send(request.sampling_params, ours)
        if isinstance(ours, wire.BeamStep):  # After validation, so only ours get past max_logprobs.
            request.sampling_params.logprobs = ours.keep
    return request


def _checked(front_end: FrontEnd, params: Any) -> Any:
    # No default applies here, so vLLM's own scoring and beam steps never get it.
    if _is_unsettled(params) and not _IS_LEFT_TO_VLLM.get(params):
        params = _settled(params, front_end.resolver.resolve(arguments.of_params(params)))
    if isinstance(wire.attached(params), wire.Constrained):
        check_options(params)
        arguments.refuse_search_options(front_end, params.extra_args)
        if params.structured_outputs is not None:
            raise InputError(
                "a trie cannot be combined with a tool call or another structured output"
            )
    return params


def _constrain(front_end: FrontEnd, request: Any, constrained: wire.Constrained) -> None:
    params, constraint = request.sampling_params, constrained.constraint
    assert constraint is not None
    prompt_ids = request.prompt_token_ids or []
    if constrained.max_tokens:  # It has raised the limit, perhaps past the end of the context.
        room = front_end.config.model_config.max_model_len - len(prompt_ids)
        params.max_tokens = min(params.max_tokens, room)
    is_closed = front_end.reasoning.open_block(prompt_ids, constrained.chat_template_kwargs)
    request.reasoning_ended = is_closed is None
    if is_closed and params.stop:
        raise InputError("stop could end the reasoning block before the trie's answer begins")
    if constraint.matcher and not is_closed:  # The prompt may end in the mark that opens a span.
        constraint = replace(constraint, matcher=constraint.matcher.after(prompt_ids))
    on_device = mask_route.is_on_device(
        front_end.settings, front_end.config, params, constraint, reasons=is_closed is not None
    )
    recipes = tuple(part.recipe for part in constraint.parts)
    pattern = None if constraint.matcher is None else (constraint.matcher.plan, recipes)
    wire.send(params, wire.Mask(constraint.recipe, front_end.eos_token_ids, on_device, pattern))
    if not on_device:
        params.structured_outputs = StructuredOutputsParams(grammar=wire.GRAMMAR)
        params.structured_outputs._backend = wire.GRAMMAR
    expected = answers.Expected(constraint, is_closed, front_end.eos_token_ids, constrained.report)
    answers.EXPECTED.set(params, expected)
    metrics.REQUESTS.labels(constraint.name, "device" if on_device else "host").inc()
