"""Masks the rows of `generate` by a pattern. A row's state comes from its own tokens."""

from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from gen_plugins.kernels.api import apply_bitmask
from gen_plugins.kernels.device import send
from gen_plugins.patterns.matcher import ENDED, State
from gen_plugins.patterns.pattern import Pattern, matcher_of
from gen_plugins.trie.fit import check_model


class PatternRows:
    """Masks rows by a pattern. It keeps recent rows' states, so a step reads only new tokens."""

    def __init__(self, pattern: Pattern, eos_token_ids: tuple[int, ...]) -> None:
        self._matcher, self._eos = matcher_of(pattern), eos_token_ids
        self._known: Any = LRUCache(0)
        self._check(None)

    def _check(self, vocab_size: int | None) -> None:
        for trie in self._matcher.tries:
            check_model(trie, self._eos, vocab_size)

    def mask(self, scores: Tensor, generated: Tensor) -> bool:
        """Mask in place. Returns whether some row allowed only tokens that were already banned."""
        self._check(scores.shape[1])
        bitmask = np.empty((len(scores), -(-scores.shape[1] // 32)), np.int32)
        for row, state in enumerate(self._states(generated)):
            self._matcher.fill_bitmask(state or ENDED, bitmask, row, self._eos)
        words = send(bitmask, scores.device)
        apply_bitmask(scores, words)
        if not (stuck := scores.amax(1) == -torch.inf).any():
            return False
        lifted = torch.zeros_like(scores[stuck])
        apply_bitmask(lifted, words[stuck])
        scores[stuck] = lifted
        return True

    def any_fits(self, generated: Tensor) -> bool:
        """Whether some row is an unfinished answer."""
        return any(self._states(generated))

    def _states(self, generated: Tensor) -> list[State | None]:
        if self._known.maxsize < (room := 2 * len(generated) + 64):
            self._known = LRUCache(room)
        return [self._state(row) for row in generated.cpu().numpy()]

    def _state(self, tokens: Any) -> State | None:
        """The matcher's state after these tokens, or None if they leave the pattern."""
        known = len(tokens)
        while known and tokens[:known].tobytes() not in self._known:
            known -= 1
        if not known and b"" not in self._known:
            self._known[b""] = self._matcher.start()
        state = self._known[tokens[:known].tobytes()]
        for token in tokens[known:].tolist():
            state = self._matcher.accept(state, token, self._eos) if state else state
        self._known[tokens.tobytes()] = state
        return state
