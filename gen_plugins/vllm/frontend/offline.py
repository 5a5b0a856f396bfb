"""The doors of `LLM`: generate, chat and beam search."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from vllm import RequestOutput, SamplingParams
from vllm.entrypoints.generate.beam_search.utils import BeamSearchOutput, BeamSearchSequence

from gen_plugins.beam.search import warn_if_nothing_fits
from gen_plugins.errors import InputError
from gen_plugins.vllm import hooks
from gen_plugins.vllm.frontend.admission import attach
from gen_plugins.vllm.frontend.beams import Beams, options_of, refuse_other_constraints
from gen_plugins.vllm.frontend.state import Ask, Front, check_options, front_of, refusals


def install() -> None:
    for target in hooks.LLM_DOORS:
        hooks.wrap(target, _door)
    hooks.wrap(hooks.LLM_BEAMS, _beam_search)


def _door(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    if (front := front_of(llm.llm_engine)) is None:
        return original(llm, *args, **kwargs)
    call = inspect.signature(original).bind(llm, *args, **kwargs)
    given = call.arguments
    params = given.get("sampling_params")
    params = llm.get_default_sampling_params() if params is None else params
    with refusals():
        if isinstance(params, Sequence):
            given["sampling_params"] = [_constrained(front, each, given) for each in params]
        else:
            given["sampling_params"] = _constrained(front, params, given)
    return original(*call.args, **call.kwargs)


def _constrained(front: Front, params: Any, given: dict[str, Any]) -> Any:
    if not isinstance(params, SamplingParams):
        return params
    constraint = front.resolve(Ask.of(params, takes_default=not given.get("tools")))
    if constraint is None:
        return params
    if "messages" in given:
        constraint = replace(
            constraint, chat_template_kwargs=given.get("chat_template_kwargs") or {}
        )
    if params.max_tokens == SamplingParams().max_tokens:  # Nothing tells the default from a choice.
        constraint = replace(constraint, max_tokens=constraint.trie.max_length + 1)
    return attach(params, constraint)


def _beam_search(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    if (front := front_of(llm.llm_engine)) is None:
        return original(llm, *args, **kwargs)
    given = inspect.signature(original).bind(llm, *args, **kwargs).arguments
    params = given["params"]
    with refusals():
        constraint = front.resolve(Ask.of(params, takes_default=True))
        if constraint is None:
            refuse_other_constraints(params.structured_outputs)
            return original(llm, *args, **kwargs)
        check_options(params, constraint)
        prompts = llm._preprocess_cmpl(given["prompts"])
        searches = [Beams(front, constraint, prompt, options_of(params)) for prompt in prompts]
    loras = llm._lora_request_to_seq(given.get("lora_request"), len(prompts))
    priority = given.get("priority") or 0
    priorities = priority if isinstance(priority, Sequence) else [priority] * len(prompts)
    if len(priorities) != len(prompts):
        raise InputError(f"there are {len(priorities)} priorities for {len(prompts)} prompts")
    run(llm, searches, loras, priorities, given.get("concurrency_limit"))
    skip = getattr(params, "skip_special_tokens", True)
    return [
        BeamSearchOutput(
            [
                BeamSearchSequence(
                    beams.prompt,
                    tokens := beams.prompt_ids + finish.tokens,
                    logprobs,
                    lora_request=lora,
                    cum_logprob=finish.hit.logprob,
                    text=front.tokenizer.decode(tokens, skip_special_tokens=skip),
                    finish_reason="stop",
                )
                for finish, logprobs in beams.results_with_logprobs()
            ]
        )
        for beams, lora in zip(searches, loras, strict=True)
    ]


def run(
    llm: Any,
    searches: list[Beams],
    loras: Sequence[Any],
    priorities: Sequence[int],
    batch_size: int | None,
) -> None:
    """Search to the end, with the steps of up to `batch_size` prompts in the engine at once."""
    if llm.llm_engine.has_unfinished_requests():
        raise InputError("a beam search cannot start while enqueued requests are unfinished")
    warn_if_nothing_fits([beams.query for beams in searches])
    waiting = (number for number, beams in enumerate(searches) if not beams.done)
    live: list[int] = []
    while live := [*live, *islice(waiting, batch_size and batch_size - len(live))]:
        requests = {number: list(searches[number].requests()) for number in live}
        steps = [(number, *step) for number in live for step in requests[number]]
        outputs = llm._render_and_run_requests(
            (prompt for _, prompt, _ in steps),
            [params for _, _, params in steps],
            RequestOutput,
            lora_requests=[loras[number] for number, _, _ in steps],
            priorities=[priorities[number] for number, _, _ in steps],
            use_tqdm=False,
        )
        unread = iter(outputs)
        for number in live:
            searches[number].advance(list(islice(unread, len(requests[number]))))
        live = [number for number in live if not searches[number].done]
