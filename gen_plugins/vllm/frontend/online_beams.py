"""A constrained beam search on a server's OpenAI routes."""

import inspect
from collections.abc import AsyncIterator, Callable
from typing import Any

from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.query import Query
from gen_plugins.beam.thinking import Think
from gen_plugins.errors import InputError
from gen_plugins.vllm import wire
from gen_plugins.vllm.compat import CompletionOutput, RequestOutput
from gen_plugins.vllm.frontend import online
from gen_plugins.vllm.frontend.batches import Search
from gen_plugins.vllm.frontend.beam_text import logprobs_of, text_after
from gen_plugins.vllm.frontend.beams import Beams, options_of
from gen_plugins.vllm.frontend.front_end import FrontEnd, front_end_of
from gen_plugins.vllm.frontend.handlers import refuse_wrapped_answer
from gen_plugins.vllm.frontend.job import Interrupted
from gen_plugins.vllm.frontend.refusals import refusals
from gen_plugins.vllm.frontend.thinking import Thinking


def beam_search(original: Callable[..., Any], serving: Any, *args: Any, **kwargs: Any) -> Any:
    handled, front_end = wire.HANDLED.get(), front_end_of(serving.engine_client)
    if handled is None or front_end is None or isinstance(handled[0], wire.Deferred):
        return original(serving, *args, **kwargs)
    constrained, request = handled[0], handled[1]
    refuse_wrapped_answer(request)
    given = inspect.signature(original).bind(serving, *args, **kwargs).arguments
    _, prompt, request_id, params = (
        given.pop(k) for k in ("self", "prompt", "request_id", "params")
    )
    wants_logprobs = request.logprobs is not None and request.logprobs is not False
    with refusals():
        options = options_of(params, constrained)
        think = _one_thought(front_end, constrained, prompt, options, request, params.temperature)
        beams = Beams(front_end, constrained, prompt, options, constrained.boost, think)
        refuse_if_nothing_fits(beams)
        job = think and Thinking(beams, think, request.seed, with_logprobs=wants_logprobs)
    # The rest go to each request, as vLLM's own beam search passes them.
    return _answer(serving.engine_client, job or beams, given, request_id, params, wants_logprobs)


def refuse_if_nothing_fits(search: Search) -> None:
    if reason := search.query.no_item_fits():
        raise InputError(f"no item of the trie fits within the limit or max_model_len: {reason}")


def _one_thought(
    front_end: FrontEnd,
    constrained: wire.Constrained,
    prompt: Any,
    options: SearchOptions,
    request: Any,
    temperature: float,
) -> Think | None:
    """How a chat closes the reasoning block that its prompt leaves open. None if there is none."""
    chat, prompt_ids = constrained.chat_template_kwargs, prompt.get("prompt_token_ids")
    if chat is None or prompt_ids is None or not front_end.reasoning.open_block(prompt_ids, chat):
        return None
    if (until := front_end.reasoning.end_token(chat)) is None:
        return None
    left = front_end.config.model_config.max_model_len - len(prompt_ids)
    left = min(left, options.max_new_tokens or left)
    item = Query(constrained.constraint.trie, options).limit(front_end.eos_token_ids)
    if (room := left - item - 1) < 0:
        raise InputError(
            f"the end of the reasoning block and the longest item need {item + 1:,} tokens, and "
            f"max_tokens or max_model_len leaves {left:,}. Raise it, or turn thinking off"
        )
    budget = getattr(request, "thinking_token_budget", None)
    if budget is not None and budget >= 0:
        room = min(room, budget)
    return Think(room, until, temperature=temperature)


async def _answer(
    engine: Any,
    job: Search,
    passed_on: dict[str, Any],
    request_id: str,
    params: Any,
    wants_logprobs: bool,
) -> AsyncIterator[RequestOutput]:
    try:
        await online.run(engine, [job], passed_on, request_id)
        outputs = _outputs(job, params, wants_logprobs)
    except Interrupted as error:
        outputs = [CompletionOutput(0, "", [], None, [], finish_reason=error.finish_reason)]
    yield RequestOutput(
        request_id, job.decoder_prompt.get("prompt"), job.prompt_ids, None, outputs, True
    )


def _outputs(job: Search, params: Any, wants_logprobs: bool) -> list[CompletionOutput]:
    """Each begins with any thought, which vLLM's parser then moves to the reasoning field."""
    if isinstance(job, Thinking):
        (beams,), (thought,), (of_thought,) = job.followers, job.thoughts, job.logprobs
    else:
        beams, thought, of_thought = job, [], []
    tokenizer, skip = job.front_end.tokenizer, getattr(params, "skip_special_tokens", True)
    outputs = []
    for index, (hit, tokens) in enumerate(beams.generated()):
        text = text_after(tokenizer, job.prompt_ids, thought + hit.token_ids, skip=skip)
        values = [*of_thought, *(hit.token_logprobs or ())]
        logprobs = logprobs_of(tokenizer, thought + tokens, values) if wants_logprobs else None
        shown = thought + (tokens if params.include_stop_str_in_output else hit.token_ids)
        outputs.append(
            CompletionOutput(index, text, shown, hit.logprob, logprobs, finish_reason="stop")
        )
    return outputs
