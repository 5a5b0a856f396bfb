"""The moves that a search has kept, from which each beam's tokens are read backwards."""

import numpy as np

from gen_plugins.beam.nodes import Beams, order_within, run_starts
from gen_plugins.rows.arrays import Array


class History:
    """A row for each move: the row of the move before it, its token, log-probability and beam."""

    def __init__(self) -> None:
        none = np.empty(0, np.int64)
        self._parts: list[tuple[Array, ...]] = [(none, none, np.empty(0), none)]
        self._size = 0

    def add(self, previous: Array, tokens: Array, logprobs: Array, beam_ranks: Array) -> Array:
        """Record some moves, and return their rows."""
        self._parts.append((previous, tokens, logprobs, beam_ranks))
        self._size += len(tokens)
        return np.arange(self._size - len(tokens), self._size)

    def of(self, beams: Beams) -> list[Array]:
        """The tokens, log-probabilities and beam ranks on each path: [beams, greatest length]."""
        if len(self._parts) > 1:
            self._parts = [tuple(map(np.concatenate, zip(*self._parts, strict=True)))]
        (previous, *columns), lasts, lengths = self._parts[0], beams.entries, beams.at.depths
        rows = np.empty((len(lasts), lengths.max(initial=0)), np.int64)
        for column in reversed(range(rows.shape[1])):
            rows[:, column] = lasts
            lasts = np.where(lengths > column, previous[lasts], lasts)
        return [column[rows] for column in columns]

    def best_first(self, ends: Beams, rows: Array, values: Array) -> Array:
        """Sort `rows` of finished beams by prompt, then by falling value, and ties by tokens."""
        prompts = ends.at.prompts
        rows = rows[order_within(prompts[rows], -values[rows])]
        is_first = run_starts(values[rows]) | run_starts(prompts[rows])
        if is_first.all():
            return rows
        places = np.flatnonzero(~(is_first & np.append(is_first[1:], True)))
        tied = ends.take(rows[places])
        tokens, lengths = self.of(tied)[0], tied.at.depths - tied.at.ended_with_eos()
        tokens[np.arange(tokens.shape[1]) >= lengths[:, None]] = -1
        rows[places] = rows[places[np.lexsort((*tokens.T[::-1], is_first.cumsum()[places]))]]
        return rows
