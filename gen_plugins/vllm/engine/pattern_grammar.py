"""A pattern as one of vLLM's grammars."""

from collections import deque

import torch

from gen_plugins.patterns.matcher import ENDED, Matcher
from gen_plugins.rows.arrays import Array
from gen_plugins.vllm.compat import StructuredOutputGrammar

_MOST_ROLLED_BACK = 128  # Only drafted tokens are.


class PatternGrammar(StructuredOutputGrammar):
    def __init__(self, matcher: Matcher, eos_token_ids: tuple[int, ...]) -> None:
        self._matcher, self._eos = matcher, eos_token_ids
        self._bitmask: torch.Tensor | None = None
        self._words: Array
        self.reset()

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        states = list(self._matcher.follow(self._states[-1], tokens, self._eos))
        if len(states) < len(tokens) and (states or self._states)[-1] is not ENDED:
            return False
        self._states += states
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return tokens[: len(list(self._matcher.follow(self._states[-1], tokens, self._eos)))]

    def rollback(self, num_tokens: int) -> None:
        for _ in range(min(num_tokens, len(self._states) - 1)):
            self._states.pop()

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        if bitmask is not self._bitmask:  # Making the view costs more than the fill.
            self._bitmask, self._words = bitmask, bitmask.numpy()
        self._matcher.fill_bitmask(self._states[-1], self._words, batch_index, self._eos)

    def is_terminated(self) -> bool:
        return self._states[-1] is ENDED

    def reset(self) -> None:
        self._states = deque([self._matcher.start()], _MOST_ROLLED_BACK + 1)
