"""Reads the items of each finished answer. One that is not made of items ends with `error`."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

from gen_plugins.patterns.matcher import Matcher
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.recipes import Constraint
from gen_plugins.vllm.compat import FinishReason
from gen_plugins.vllm.compat.hooks import Original
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.front_end import IsClosed
from gen_plugins.vllm.log import logger

_MOST_DRAFTED = 16  # The step that closes a reasoning block may bring more tokens.


class Expected(NamedTuple):
    constraint: Constraint
    is_closed: IsClosed | None  # None unless the answer follows a reasoning block.
    eos_token_ids: tuple[int, ...]
    report: Callable[[int, wire.Items], None]

    def items(self, tokens: list[int], finish_reason: Any) -> wire.Items | None:
        """The ids of each whole item in a finished answer, or None if it breaks the constraint."""
        if finish_reason not in (FinishReason.STOP, FinishReason.LENGTH):
            return []
        has_stopped, trie = finish_reason == FinishReason.STOP, self.constraint.trie
        if self.constraint.matcher is not None:
            return self._of_pattern(self.constraint.matcher, tokens, has_stopped)
        answer = tokens[:-1] if has_stopped else tokens
        starts = range(1)
        if self.is_closed is not None:  # The item is the longest that the answer ends with.
            starts = range(max(len(answer) - trie.max_length, 0), len(answer))
        item = next((answer[at:] for at in starts if answer[at:] in trie), None)
        if item is not None and (self.is_closed is None or self.is_closed(answer)):
            return [trie.lookup(item)]
        # An answer that hit max_tokens may be the start of an item, but must not leave the trie.
        return [] if not has_stopped and (self.is_closed or trie.next_tokens(tokens)) else None

    def _of_pattern(
        self, matcher: Matcher, tokens: list[int], has_stopped: bool
    ) -> wire.Items | None:
        """Every token must be allowed. An answer that ends with EOS is then whole."""
        starts = range(1)
        if (is_closed := self.is_closed) is not None:
            first = bisect_left(range(len(tokens) + 1), True, key=lambda n: is_closed(tokens[:n]))
            if first > len(tokens):  # It never answered, which vLLM lets pass for its own schemas.
                return None if has_stopped and self.constraint.snapshot is not None else []
            starts = range(first, max(min(first + _MOST_DRAFTED, len(tokens)), first + 1))
        for at in starts:
            count, items = matcher.read(tokens[at:], self.eos_token_ids)
            if count == len(tokens) - at:
                return items
        return None


EXPECTED = wire.AddedAttribute[Expected]("expected")  # On parameters, then on a `RequestState`.


def track(
    original: Original,
    outputs: Any,
    request: Any,
    prompt: Any,
    parent_req: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(outputs, request, prompt, parent_req, *args, **kwargs)
    if expected := EXPECTED.get((parent_req or request).sampling_params):
        if request.reasoning_ended:  # A route may have overruled us.
            expected = expected._replace(is_closed=None)
        EXPECTED.set(outputs.request_states[request.request_id], expected)


def make_output(
    original: Original,
    state: Any,
    new_token_ids: list[int],
    pooling_output: Any,
    finish_reason: Any,
    stop_reason: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if finish_reason is not None and (expected := EXPECTED.get(state)):
        items = expected.items(list(state.detokenizer.output_token_ids), finish_reason)
        if items is None:
            logger.error("Request %s ends in error: its answer is not an item", state.request_id)
            metrics.ERRORS.labels("not_an_item").inc()
            finish_reason, stop_reason = FinishReason.ERROR, None
        expected.report(state.request_index, items or [])
    return original(
        state, new_token_ids, pooling_output, finish_reason, stop_reason, *args, **kwargs
    )
