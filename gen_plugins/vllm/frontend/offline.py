"""The methods of `LLM`: generate, chat and beam search."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from gen_plugins.beam.hits import Hit, warn_if_out_of_nodes
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.query import warn_if_nothing_fits
from gen_plugins.beam.sampling import with_seeds
from gen_plugins.errors import InputError
from gen_plugins.serving.boosts import checked_boosts
from gen_plugins.serving.requests import check_options, requests_of_each
from gen_plugins.serving.searches import search_arguments
from gen_plugins.vllm import wire
from gen_plugins.vllm.compat import (
    BeamSearchOutput,
    BeamSearchSequence,
    RequestOutput,
    SamplingParams,
)
from gen_plugins.vllm.frontend import arguments, prompts, tools
from gen_plugins.vllm.frontend.admission import constrained_copy
from gen_plugins.vllm.frontend.beam_text import logprobs_of
from gen_plugins.vllm.frontend.beams import Beams, refuse_other_constraints, rules_of
from gen_plugins.vllm.frontend.front_end import FrontEnd, front_end_of
from gen_plugins.vllm.frontend.refusals import refusals

_KNOWN = {"self", "prompts", "params", "lora_request", "use_tqdm", "concurrency_limit", "priority"}


def handle(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    """Applies the default trie, which nothing deeper does."""
    if (front_end := front_end_of(llm.llm_engine)) is None:
        return original(llm, *args, **kwargs)
    call = inspect.signature(original).bind(llm, *args, **kwargs)
    given = call.arguments
    params = given.get("sampling_params")
    params = llm.get_default_sampling_params() if params is None else params
    with refusals():
        if isinstance(params, Sequence):
            given["sampling_params"] = [_constrained(front_end, each, given) for each in params]
        else:
            given["sampling_params"] = _constrained(front_end, params, given)
    return original(*call.args, **call.kwargs)


def _constrained(front_end: FrontEnd, params: Any, given: dict[str, Any]) -> Any:
    if not isinstance(params, SamplingParams):
        return params
    asked = arguments.of_params(params, takes_default=not given.get("tools"))
    tools.check_enforced(tools.schemas_with_tries(given.get("tools")), asked.schema)
    if (constraint := front_end.resolver.resolve(asked)) is None:
        return params
    chat = (given.get("chat_template_kwargs") or {}) if "messages" in given else None
    is_unset = params.max_tokens == SamplingParams().max_tokens  # Nothing tells it from a choice.
    limit = constraint.trie.max_length + 1 if is_unset and constraint.matcher is None else None
    return constrained_copy(params, wire.Constrained(constraint, chat, limit))


def beam_search(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    if (front_end := front_end_of(llm.llm_engine)) is None:
        return original(llm, *args, **kwargs)
    given = inspect.signature(original).bind(llm, *args, **kwargs).arguments
    params = given["params"]
    with refusals():
        constraint = front_end.resolver.resolve(arguments.of_params(params, takes_default=True))
        if constraint is None:
            refuse_other_constraints(params.structured_outputs)
            return original(llm, *args, **kwargs)
        if unknown := sorted(given.keys() - _KNOWN):
            raise InputError(f"a constrained beam search cannot honour {unknown[0]}")
        check_options(params)
        extra = search_arguments(getattr(params, "extra_args", None))
        constrained = wire.Constrained(constraint, search_arguments=extra)
        rules, rendered = rules_of(params, constrained), llm._preprocess_cmpl(given["prompts"])
        searches = [Beams(front_end, constrained, prompt, *rules) for prompt in rendered]
    loras = _per_prompt("LoRA requests", given.get("lora_request"), len(rendered))
    priorities = _per_prompt("priorities", given.get("priority") or 0, len(rendered))
    _run(llm, searches, loras, priorities, given.get("concurrency_limit"))
    skip = getattr(params, "skip_special_tokens", True)
    return [
        BeamSearchOutput(
            [
                BeamSearchSequence(
                    beams.prompt,
                    tokens := beams.prompt_ids + generated,
                    logprobs_of(front_end.tokenizer, hit, generated),
                    lora_request=lora,
                    cum_logprob=hit.logprob,
                    text=front_end.tokenizer.decode(tokens, skip_special_tokens=skip),
                    finish_reason="stop",
                )
                for hit, generated in beams.generated()
            ]
        )
        for beams, lora in zip(searches, loras, strict=True)
    ]


def search(llm: Any, given: dict[str, Any]) -> list[list[Hit]]:
    """`gen_plugins.vllm.search`, once vLLM is known to be there. `given` has its arguments."""
    if (front_end := front_end_of(getattr(llm, "llm_engine", None))) is None:
        raise InputError(
            'this LLM has no tries. Give it additional_config={"gen_plugins": {"tries": '
            '{"default": "catalog.trie"}}}, and leave the gen_plugins_trie plugin on'
        )
    listed = prompts.listed(given["prompts"])
    options = with_seeds(SearchOptions.among(given), given["seed"], len(listed))
    loras = _per_prompt("LoRA requests", given["lora_request"], len(listed))
    constraints = front_end.resolver.resolve_each(
        requests_of_each(given["trie"], given, len(listed))
    )
    boosts = checked_boosts(given["boost"], constraints, strict=given["strict"])
    each = zip(prompts.render(llm, listed), constraints, options, boosts, strict=True)
    searches = [
        Beams(front_end, wire.Constrained(constraint, chat), prompt, *rules)
        for (prompt, chat), constraint, *rules in each
    ]
    _run(llm, searches, loras, [0] * len(searches), given["batch_size"])
    return [beams.hits() for beams in searches]


def _per_prompt(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise InputError(f"there are {len(given)} {name} for {count} prompts")
    return given


def _run(
    llm: Any,
    searches: list[Beams],
    loras: Sequence[Any],
    priorities: Sequence[int],
    batch_size: int | None,
) -> None:
    """Search to the end, with up to `batch_size` prompts in the engine at once."""
    if llm.llm_engine.has_unfinished_requests():
        raise InputError("a beam search cannot start while enqueued requests are unfinished")
    warn_if_nothing_fits([beams.query for beams in searches])
    waiting = (number for number, beams in enumerate(searches) if not beams.done)
    live: list[int] = []
    while live := [*live, *islice(waiting, batch_size and batch_size - len(live))]:
        requests = {number: searches[number].requests() for number in live}
        flat = [(number, *request) for number in live for request in requests[number]]
        with _aborting(llm.llm_engine):
            outputs = llm._render_and_run_requests(
                (prompt for _, prompt, _ in flat),
                [params for _, _, params in flat],
                RequestOutput,
                lora_requests=[loras[number] for number, _, _ in flat],
                priorities=[priorities[number] for number, _, _ in flat],
                use_tqdm=False,
            )
        unread = iter(outputs)
        for number in live:
            searches[number].advance(list(islice(unread, len(requests[number]))))
        live = [number for number in live if not searches[number].done]
    warn_if_out_of_nodes([beams.found for beams in searches if beams.found is not None])


@contextmanager
def _aborting(engine: Any) -> Iterator[None]:
    """After Ctrl-C or an error, abort what is left in the engine, all of which is ours."""
    try:
        yield
    except BaseException:
        engine.abort_request(list(engine.output_processor.request_states), internal=True)
        raise
