"""The last line of defence: an answer that stops on anything but an item ends with `error`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.v1.engine import FinishReason

from gen_plugins.serving.constraint import Constraint
from gen_plugins.vllm import wire
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.reasoning import IsClosed
from gen_plugins.vllm.log import logger


class Expected(NamedTuple):
    constraint: Constraint
    is_closed: IsClosed | None  # None unless the answer follows a reasoning block.

    def is_met(self, tokens: list[int], finish_reason: Any) -> bool:
        trie = self.constraint.trie
        if finish_reason == FinishReason.STOP:
            if self.is_closed is None:
                return tokens[:-1] in trie
            starts = range(max(len(tokens) - 1 - trie.max_length, 0), len(tokens))
            return any(tokens[at:-1] in trie for at in starts) and self.is_closed(tokens[:-1])
        if finish_reason == FinishReason.LENGTH and self.is_closed is None:
            return tokens in trie or bool(trie.next_tokens(tokens))  # It may be cut, not astray.
        return True


def track(
    original: Callable[..., None],
    outputs: Any,
    request: Any,
    prompt: Any,
    parent_req: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(outputs, request, prompt, parent_req, *args, **kwargs)
    if expected := wire.EXPECTED.get((parent_req or request).sampling_params):
        if request.reasoning_ended:  # A route may have overruled us.
            expected = expected._replace(is_closed=None)
        wire.EXPECTED.set(outputs.request_states[request.request_id], expected)


def make_output(
    original: Callable[..., Any],
    state: Any,
    new_token_ids: list[int],
    pooling_output: Any,
    finish_reason: Any,
    stop_reason: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    expected = None if finish_reason is None else wire.EXPECTED.get(state)
    if expected and not expected.is_met(list(state.detokenizer.output_token_ids), finish_reason):
        logger.error("Request %s ends in error: its answer is not an item", state.request_id)
        metrics.ERRORS.labels("not_an_item").inc()
        finish_reason, stop_reason = FinishReason.ERROR, None
    return original(
        state, new_token_ids, pooling_output, finish_reason, stop_reason, *args, **kwargs
    )
