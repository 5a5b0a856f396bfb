"""The methods of `LLM`: generate, chat and beam search. Also `search` and `score`."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

from gen_plugins.beam.hits import Hit, warn_if_out_of_nodes
from gen_plugins.beam.options import check_count
from gen_plugins.beam.per_prompt import one_for_each
from gen_plugins.beam.query import warn_if_nothing_fits
from gen_plugins.errors import InputError
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.requests import check_options
from gen_plugins.vllm.compat import (
    BeamSearchOutput,
    BeamSearchSequence,
    RequestOutput,
    SamplingParams,
)
from gen_plugins.vllm.frontend import arguments, batches, prompts, tools
from gen_plugins.vllm.frontend.admission import constrained_copy
from gen_plugins.vllm.frontend.beam_text import logprobs_of
from gen_plugins.vllm.frontend.beams import Beams, options_of, refuse_other_constraints
from gen_plugins.vllm.frontend.front_end import FrontEnd, front_end_of, required_front_end
from gen_plugins.vllm.frontend.job import Job
from gen_plugins.vllm.frontend.refusals import refusals
from gen_plugins.vllm.frontend.served_search import boost_among, search_arguments

Kind = TypeVar("Kind", bound=Job)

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
        rules = options_of(params, constrained), boost_among(extra, constraint, front_end.engine)
        rendered = llm._preprocess_cmpl(given["prompts"])
        searches = [Beams(front_end, constrained, prompt, *rules) for prompt in rendered]
    loras = _per_prompt("LoRA requests", given.get("lora_request"), len(rendered))
    priorities = _per_prompt("priorities", given.get("priority") or 0, len(rendered))
    warn_if_nothing_fits([beams.query for beams in searches])
    _run(llm, searches, loras, priorities, given.get("concurrency_limit"))
    warn_if_out_of_nodes([found for beams in searches for found in beams.results()])
    skip = getattr(params, "skip_special_tokens", True)
    return [
        BeamSearchOutput(
            [
                BeamSearchSequence(
                    beams.prompt,
                    tokens := beams.prompt_ids + generated,
                    logprobs_of(front_end.tokenizer, generated, hit.token_logprobs or []),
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
    searches, loras = _jobs(llm, batches.searches, given)
    warn_if_nothing_fits([each.query for each in searches])
    _run(llm, searches, loras, [0] * len(searches), given["batch_size"])
    return batches.hits_of(searches)


def score(llm: Any, given: dict[str, Any]) -> list[list[float]]:
    """`gen_plugins.vllm.score`, once vLLM is known to be there. `given` has its arguments."""
    scores, loras = _jobs(llm, batches.scores, given)
    _run(llm, scores, loras, [0] * len(scores), given["batch_size"])
    return [each.scores().tolist() for each in scores]


def _jobs(
    llm: Any, plan: Callable[..., list[Callable[[prompts.Rendered], Kind]]], given: dict[str, Any]
) -> tuple[list[Kind], Sequence[Any]]:
    """Each prompt's job, and its LoRA request."""
    if given["batch_size"] is not None:
        check_count("batch_size", given["batch_size"])
    front_end = required_front_end(getattr(llm, "llm_engine", None))
    listed = prompts.listed(given["prompts"])
    loras = _per_prompt("LoRA requests", given["lora_request"], len(listed))
    each = zip(plan(front_end, given, len(listed)), prompts.render(llm, listed), strict=True)
    return [make(rendered) for make, rendered in each], loras


def _per_prompt(name: str, given: Any, count: int) -> Sequence[Any]:
    return one_for_each(name, list(given) if isinstance(given, Sequence) else given, count)


def _run(
    llm: Any,
    jobs: Sequence[Job],
    loras: Sequence[Any],
    priorities: Sequence[int],
    batch_size: int | None,
) -> None:
    """Run each prompt's job to its end, with up to `batch_size` prompts in the engine at once."""
    if llm.llm_engine.has_unfinished_requests():
        raise InputError("a search or a score cannot start while enqueued requests are unfinished")
    waiting = (number for number, job in enumerate(jobs) if _unfinished(job))
    live: list[int] = []
    while live := [*live, *islice(waiting, batch_size and batch_size - len(live))]:
        asked = [(n, job, job.requests()) for n in live for job in _unfinished(jobs[n])]
        flat = [(number, *request) for number, _, requests in asked for request in requests]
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
        for _, job, requests in asked:
            job.advance(list(islice(unread, len(requests))))
        live = [number for number in live if _unfinished(jobs[number])]


def _unfinished(job: Job) -> list[Job]:
    """The job itself or, once it is done, those of its followers that are not."""
    return [each for each in job.followers if not each.done] if job.done else [job]


@contextmanager
def _aborting(engine: Any) -> Iterator[None]:
    """After Ctrl-C or an error, abort what is left in the engine, all of which is ours."""
    try:
        yield
    except BaseException:
        engine.abort_request(list(engine.output_processor.request_states), internal=True)
        raise
