"""Every request passes the input processor. There ours become what the engine is sent."""

import copy
from collections.abc import Awaitable, Callable
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from gen_plugins.errors import InputError
from gen_plugins.serving.constraint import Constraint
from gen_plugins.vllm import hooks
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.beams import BeamStep
from gen_plugins.vllm.frontend.mask_route import route
from gen_plugins.vllm.frontend.state import Ask, Front, check_options, front_of, refusals
from gen_plugins.vllm.settings import KEY


def install() -> None:
    hooks.wrap(hooks.ADD_REQUEST, _add_request)
    hooks.wrap(hooks.PROCESS_INPUTS, _process_inputs)


def attach(params: Any, ours: Constraint) -> Any:
    """A copy of sampling or beam parameters that carries a resolved constraint."""
    others = getattr(params, "extra_args", None) or {}
    params = copy.copy(params)
    params.extra_args = {k: v for k, v in others.items() if str(k).partition("_")[0] != "trie"}
    params.extra_args[KEY] = ours
    params.max_tokens = ours.limit(params.max_tokens)
    if getattr(params.structured_outputs, "choice", None) is not None:
        params.structured_outputs = None  # The constraint stands for it.
    return params


def attached(params: Any) -> Any:
    return (getattr(params, "extra_args", None) or {}).get(KEY)


async def _add_request(
    original: Callable[..., Awaitable[Any]],
    engine: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """For a route with no door: the input processor would build its choice on the event loop."""
    front = front_of(engine)
    if front is not None and isinstance(params, SamplingParams) and attached(params) is None:
        with refusals():
            ours = await front.resolve_aside(Ask.of(params))
        params = params if ours is None else attach(params, ours)
    return await original(engine, request_id, prompt, params, *args, **kwargs)


def _process_inputs(
    original: Callable[..., Any],
    processor: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    front: Front | None = getattr(processor, KEY, None)
    ours = None
    if front is not None and isinstance(params, SamplingParams):
        with refusals():
            params, ours = _checked(front, params)
    request = original(processor, request_id, prompt, params, *args, **kwargs)
    if isinstance(ours, BeamStep):
        # After validation, so that only our own steps get past max_logprobs.
        request.sampling_params.logprobs = ours.keep
        request.sampling_params.extra_args = {KEY: {"beam": list(ours.wire())}}
    elif front is not None and ours is not None:
        _constrain(front, request, ours)
    return request


def _checked(front: Front, params: Any) -> tuple[Any, Constraint | BeamStep | None]:
    ours = attached(params)
    if isinstance(ours, BeamStep):
        return params, ours
    if not isinstance(ours, Constraint):  # It came by no door of ours, so it gets no default.
        if (ours := front.resolve(Ask.of(params))) is None:
            return params, None
        params = attach(params, ours)
    check_options(params, ours)
    if params.structured_outputs is not None:
        raise InputError("a trie cannot be combined with a tool call or another structured output")
    return params, ours


def _constrain(front: Front, request: Any, constraint: Constraint) -> None:
    params, chat = request.sampling_params, constraint.chat_template_kwargs
    thought = front.reasoning.open_thought(request.prompt_token_ids or [], chat)
    request.reasoning_ended = thought is None
    way = route(front.settings, front.config, params, constraint, thought is not None)
    params.extra_args = params.extra_args | {
        KEY: {way: constraint.recipe, "eos": list(front.eos_token_ids)}
    }
    if way == "host":
        params.structured_outputs = StructuredOutputsParams(grammar="trie")
        params.structured_outputs._backend = "trie"
    vars(params)[KEY] = constraint, thought  # Not a field, so it stays in this process.
    metrics.REQUESTS.labels(constraint.name, way).inc()
