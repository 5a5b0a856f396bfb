"""A constrained beam search on a server's OpenAI routes."""

import inspect
from collections.abc import AsyncIterator
from typing import Any

from gen_plugins.beam.query import Query
from gen_plugins.beam.thinking import Think
from gen_plugins.errors import InputError
from gen_plugins.vllm import wire
from gen_plugins.vllm.compat import CompletionOutput, RequestOutput
from gen_plugins.vllm.compat.hooks import Original
from gen_plugins.vllm.frontend.beam_text import logprobs_of, text_after
from gen_plugins.vllm.frontend.drivers import AsyncDriver
from gen_plugins.vllm.frontend.front_end import required_front_end
from gen_plugins.vllm.frontend.handlers import HANDLED, refuse_wrapped_answer
from gen_plugins.vllm.frontend.job import Interrupted, Job
from gen_plugins.vllm.frontend.prompts import Rendered
from gen_plugins.vllm.frontend.refusals import refusals
from gen_plugins.vllm.frontend.searches import FEW_BEAMS, PromptSearch


def beam_search(original: Original, serving: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM calls it for each prompt, and reads one `RequestOutput` from what it returns."""
    if (handled := HANDLED.get()) is None or handled.beams is None or handled.constraint is None:
        return original(serving, *args, **kwargs)
    refuse_wrapped_answer(request := handled.request)
    given = inspect.signature(original).bind(serving, *args, **kwargs).arguments
    _, prompt, request_id, params = map(given.pop, ("self", "prompt", "request_id", "params"))
    engine, constrained = serving.engine_client, handled.for_next_prompt()
    options, boost, caller = handled.beams
    caller.priority = given.get("priority", caller.priority)  # A header may have set it.
    limit = options.max_new_tokens or constrained.limit(params.max_tokens)
    options = options.changed(max_new_tokens=limit)
    with refusals():
        rendered = Rendered(required_front_end(engine), prompt, handled.chat_template_kwargs)
        rendered.passed_on = given  # As vLLM's own beam search passes them to each request.
        query = Query(handled.constraint.trie, options)
        think = _one_thought(rendered, query, request, params.temperature)
        options = options.with_seed(request.seed) if think and options.seed is None else options
        search = PromptSearch(rendered, handled.constraint, options, boost, think)
        search.refuse_if_empty()
    wants_logprobs = request.logprobs is not None and request.logprobs is not False
    job = _outputs(search, constrained, params, wants_logprobs)
    is_quick = options.num_beams <= FEW_BEAMS and not options.exact

    async def answer() -> AsyncIterator[RequestOutput]:
        try:
            driver = AsyncDriver(engine, caller, is_quick=is_quick, request_id=request_id)
            (outputs,) = await driver.run([job])
        except Interrupted as error:
            outputs = [CompletionOutput(0, "", [], None, [], finish_reason=error.finish_reason)]
            constrained.report(0, [])  # Or this choice would get the next prompt's items.
        yield RequestOutput(request_id, rendered.text, rendered.token_ids, None, outputs, True)

    return answer()


def _one_thought(prompt: Rendered, query: Query, request: Any, temperature: float) -> Think | None:
    """How a chat closes the reasoning block that its prompt leaves open. None if there is none."""
    chat, reasoning = prompt.chat_template_kwargs, prompt.front_end.reasoning
    if chat is None or not reasoning.open_block(prompt.token_ids, chat):
        return None
    if (until := reasoning.end_token(chat)) is None:
        return None
    left, item = min(prompt.room, query.options.max_new_tokens or prompt.room), query.longest_answer
    if (room := left - item - 1) < 0:
        raise InputError(
            f"the end of the reasoning block and the longest item need {item + 1:,} tokens, and "
            f"max_tokens or max_model_len leaves {left:,}. Raise it, or turn thinking off"
        )
    budget = getattr(request, "thinking_token_budget", None)
    if budget is not None and budget >= 0:
        room = min(room, budget)
    return Think(room, until, temperature=temperature)


def _outputs(
    search: PromptSearch, constrained: wire.Constrained, params: Any, wants_logprobs: bool
) -> Job[list[CompletionOutput]]:
    """Each begins with any thought, which vLLM's parser then moves to the reasoning field."""
    yield from search.run(thought_logprobs=wants_logprobs)
    tokenizer, outputs = search.prompt.front_end.tokenizer, []
    thought = list(next(iter(search.thoughts), ()))
    of_thought = []
    if thought and wants_logprobs:
        of_thought = logprobs_of(tokenizer, thought, search.thoughts[tuple(thought)])
    prompt_ids, skip = search.prompt.token_ids, params.skip_special_tokens
    for index, (hit, tokens) in enumerate(search.generated()):
        text, logprobs = text_after(tokenizer, prompt_ids, thought + hit.token_ids, skip=skip), None
        if wants_logprobs:
            logprobs = of_thought + logprobs_of(tokenizer, tokens, hit.token_logprobs or [])
        shown = thought + (tokens if params.include_stop_str_in_output else hit.token_ids)
        output = CompletionOutput(index, text, shown, hit.logprob, logprobs, finish_reason="stop")
        outputs.append(output)
        constrained.report(index, [hit.items])
    return outputs
