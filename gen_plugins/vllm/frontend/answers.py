"""The last line of defence: an answer that stops on anything but an item ends with `error`."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gen_plugins.patterns.matcher import Matcher
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.recipes import Constraint
from gen_plugins.vllm.compat import FinishReason
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.frontend.reasoning import IsClosed
from gen_plugins.vllm.log import logger

_MOST_DRAFTED = 16  # The step that closes a reasoning block may bring more tokens.


class Expected(NamedTuple):
    constraint: Constraint
    is_closed: IsClosed | None  # None unless the answer follows a reasoning block.
    eos_token_ids: tuple[int, ...] = ()

    def is_met(self, tokens: list[int], finish_reason: Any) -> bool:
        if self.constraint.matcher is not None:
            is_over = finish_reason in (FinishReason.STOP, FinishReason.LENGTH)
            return not is_over or self._fits(self.constraint.matcher, tokens, finish_reason)
        trie = self.constraint.trie
        if finish_reason == FinishReason.STOP:
            if self.is_closed is None:
                return tokens[:-1] in trie
            starts = range(max(len(tokens) - 1 - trie.max_length, 0), len(tokens))
            return any(tokens[at:-1] in trie for at in starts) and self.is_closed(tokens[:-1])
        if finish_reason == FinishReason.LENGTH and self.is_closed is None:
            return tokens in trie or bool(trie.next_tokens(tokens))  # It may be cut, not astray.
        return True

    def _fits(self, matcher: Matcher, tokens: list[int], finish_reason: Any) -> bool:
        """Every token must be allowed. An answer that ends with EOS is then whole."""
        starts: Iterable[int] = [0]
        if (is_closed := self.is_closed) is not None:
            first = bisect_left(range(len(tokens) + 1), True, key=lambda n: is_closed(tokens[:n]))
            if first > len(tokens):  # It never answered, which vLLM lets pass for its own schemas.
                return finish_reason == FinishReason.LENGTH or self.constraint.snapshot is None
            starts = range(first, max(min(first + _MOST_DRAFTED, len(tokens)), first + 1))
        return any(
            matcher.read(tokens[at:], self.eos_token_ids)[0] == len(tokens) - at for at in starts
        )


EXPECTED = wire.AddedAttribute[Expected]("expected")  # On parameters, then on a `RequestState`.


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
    if expected := EXPECTED.get((parent_req or request).sampling_params):
        if request.reasoning_ended:  # A route may have overruled us.
            expected = expected._replace(is_closed=None)
        EXPECTED.set(outputs.request_states[request.request_id], expected)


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
    expected = None if finish_reason is None else EXPECTED.get(state)
    if expected and not expected.is_met(list(state.detokenizer.output_token_ids), finish_reason):
        logger.error("Request %s ends in error: its answer is not an item", state.request_id)
        metrics.ERRORS.labels("not_an_item").inc()
        finish_reason, stop_reason = FinishReason.ERROR, None
    return original(
        state, new_token_ids, pooling_output, finish_reason, stop_reason, *args, **kwargs
    )
