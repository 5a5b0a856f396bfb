"""The last line of defence: an answer that stops on anything but an item ends with `error`."""

from collections.abc import Callable
from typing import Any

from vllm.v1.engine import FinishReason

from gen_plugins.serving.store import logger
from gen_plugins.trie.trie import Trie
from gen_plugins.vllm import hooks
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.reasoning import Thought
from gen_plugins.vllm.settings import KEY


def install() -> None:
    hooks.wrap(hooks.TRACK_REQUEST, _track)
    hooks.wrap(hooks.MAKE_OUTPUT, _make_output)


def _track(
    original: Callable[..., None],
    outputs: Any,
    request: Any,
    prompt: Any,
    parent_req: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(outputs, request, prompt, parent_req, *args, **kwargs)
    if ours := getattr((parent_req or request).sampling_params, KEY, None):
        constraint, thought = ours
        thought = None if request.reasoning_ended else thought  # A route may have overruled us.
        setattr(outputs.request_states[request.request_id], KEY, (constraint, thought))


def _make_output(
    original: Callable[..., Any],
    state: Any,
    new_token_ids: list[int],
    pooling_output: Any,
    finish_reason: Any,
    stop_reason: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if finish_reason is not None and (ours := getattr(state, KEY, None)):
        constraint, thought = ours
        tokens = list(state.detokenizer.output_token_ids)
        if not _is_right(constraint.trie, tokens, finish_reason, thought):
            logger.error("Request %s ends in error: its answer is not an item", state.request_id)
            metrics.ERRORS.labels("not_an_item").inc()
            finish_reason, stop_reason = FinishReason.ERROR, None
    return original(
        state, new_token_ids, pooling_output, finish_reason, stop_reason, *args, **kwargs
    )


def _is_right(trie: Trie, tokens: list[int], finish_reason: Any, thought: Thought | None) -> bool:
    if finish_reason == FinishReason.STOP:
        if thought is None:
            return tokens[:-1] in trie
        starts = range(max(len(tokens) - 1 - trie.max_length, 0), len(tokens))
        return any(tokens[start:-1] in trie for start in starts) and thought(tokens[:-1])
    if finish_reason == FinishReason.LENGTH and thought is None:  # It may be cut, but not astray.
        return tokens in trie or bool(trie.next_tokens(tokens))
    return True
