"""The methods of `LLM`: generate, chat and beam search."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from gen_plugins.errors import InputError
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.requests import check_options
from gen_plugins.vllm.compat import BeamSearchOutput, BeamSearchSequence, SamplingParams
from gen_plugins.vllm.compat.hooks import Original
from gen_plugins.vllm.frontend import arguments, calls, drivers, prompts, tools
from gen_plugins.vllm.frontend.admission import constrained_copy
from gen_plugins.vllm.frontend.beam_text import logprobs_of
from gen_plugins.vllm.frontend.front_end import FrontEnd, front_end_of
from gen_plugins.vllm.frontend.refusals import refusals
from gen_plugins.vllm.frontend.searches import PromptSearch

_KNOWN = {"self", "prompts", "params", "lora_request", "use_tqdm", "concurrency_limit", "priority"}


def handle(original: Original, llm: Any, *args: Any, **kwargs: Any) -> Any:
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
    is_unset = params.max_tokens == SamplingParams().max_tokens  # A chosen 16 looks the same.
    limit = front_end.room_for(constraint) if is_unset else None
    return constrained_copy(params, wire.Constrained(constraint, chat, limit))


def beam_search(original: Original, llm: Any, *args: Any, **kwargs: Any) -> Any:
    if (front_end := front_end_of(llm.llm_engine)) is None:
        return original(llm, *args, **kwargs)
    given = inspect.signature(original).bind(llm, *args, **kwargs).arguments
    params = given["params"]
    with refusals():
        constraint = front_end.resolver.resolve(arguments.of_params(params, takes_default=True))
        if constraint is None:
            arguments.refuse_other_constraints_on_beams(params.structured_outputs)
            return original(llm, *args, **kwargs)
        if unknown := sorted(given.keys() - _KNOWN):
            raise InputError(f"a constrained beam search cannot honour {unknown[0]}")
        check_options(params)
        # vLLM's default of 1.0 cannot be told from a chosen one, which extra arguments can give.
        penalty = None if params.length_penalty == 1 else params.length_penalty
        extra = {"max_new_tokens": params.max_tokens, **(getattr(params, "extra_args", None) or {})}
        options, boost = arguments.beam_settings(
            front_end, constraint, params.beam_width, penalty, extra
        )
        passed_on = given.get("lora_request"), given.get("priority") or 0
        rendered = prompts.render(llm, front_end, given["prompts"], *passed_on)
        searches = [PromptSearch(prompt, constraint, options, boost) for prompt in rendered]
    window = given.get("concurrency_limit") or len(searches)
    drivers.run(llm, [own.run() for own in searches], window)
    calls.warned(list(map(calls.summary, searches)))
    return [BeamSearchOutput(list(_sequences(own, params.skip_special_tokens))) for own in searches]


def _sequences(search: PromptSearch, skip_special_tokens: bool) -> Iterator[BeamSearchSequence]:
    prompt, tokenizer = search.prompt, search.prompt.front_end.tokenizer
    for hit, generated in search.generated():
        yield BeamSearchSequence(
            prompt.given,
            tokens := prompt.token_ids + generated,
            logprobs_of(tokenizer, generated, hit.token_logprobs or []),
            lora_request=prompt.passed_on["lora_request"],
            cum_logprob=hit.logprob,
            text=tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens),
            finish_reason="stop",
        )
