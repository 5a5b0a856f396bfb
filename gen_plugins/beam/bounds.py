"""How high the items beneath a beam can score. That proves hits, and steers an exact search.

A log-probability only falls along a path. So no item beneath a beam scores more than the beam's
own log-probability, plus the largest bonus beneath it, over the most favourable length.
"""

from typing import NamedTuple

import numpy as np

from gen_plugins.beam.nodes import Beams, ranks_within
from gen_plugins.rows.arrays import Array


def rounding_of(dtype: object) -> float:
    """How far a token's log-probability may differ between two ways of running a model.

    Logits reach about 16, where neighbouring numbers are 1/8 apart in bfloat16, and 1/64 in
    float16. In float32 the errors of many operations add up to more than that one step.
    """
    return {"torch.bfloat16": 1 / 8, "torch.float16": 1 / 64}.get(str(dtype), 5e-5)


class Scoring(NamedTuple):
    """How each prompt turns a log-probability into a score. The arrays are [prompts]."""

    length_penalties: Array
    shortest: Array  # The fewest tokens that an item is scored on, EOS included.
    longest: Array
    rounding: float  # How far the engine's arithmetic may move one token's log-probability.

    def scores(self, finished: Beams) -> Array:
        lengths, penalties = finished.at.depths, self.length_penalties[finished.at.prompts]
        return (finished.logprobs + finished.bonuses) / lengths**penalties

    def bounds(self, prompts: Array, totals: Array, depths: Array, ends: Array | int) -> Array:
        """float64 [moves]: the most that an item at or beneath each move can score.

        Args:
            totals: The log-probability up to and with the move, plus its bonus.
            depths: The tokens up to and with the move.
            ends: 1 where the move ends an item, whose length is then known.
        """
        longest = np.where(ends, depths, self.longest[prompts])
        shortest = np.minimum(np.maximum(depths + 1, self.shortest[prompts]), longest)
        totals, penalties = totals + self.rounding * longest, self.length_penalties[prompts]
        return np.maximum(totals / shortest**penalties, totals / longest**penalties)

    def bounds_of(self, beams: Beams, ends: int = 0) -> Array:
        return self.bounds(beams.at.prompts, beams.logprobs + beams.bonuses, beams.at.depths, ends)


class Frontier:
    """One prompt's exact search: the beams that were pruned, and may yet lead to a better hit.

    The plain search runs first, and leaves its pruned beams here. Then each pass takes up the
    most promising of every depth, twice as many as the pass before. A few at first let the bar
    rise before much is spent, and the doubling keeps the passes few. The first takes four for each
    hit: in `benchmarks/exact.py`, fewer cost more passes, and more run nodes in vain.
    """

    def __init__(self, scoring: Scoring, hits: int, budget: int) -> None:
        self.nodes_left = budget
        self.best_bound = -np.inf  # Among the beams that `max_nodes` leaves unexplored.
        self.ran_out_of_nodes = False
        self._scoring, self._hits, self._quota = scoring, hits, 4 * hits
        self._beams: list[Beams] = []

    def add(self, beams: Beams) -> None:
        self._beams.append(beams)

    def take_next(self, scores: Array) -> Beams | None:
        """The beams to run next, or None at the end. `scores` are those of the items so far."""
        if not self._beams:
            return None
        bar = np.sort(scores)[-self._hits] if len(scores) >= self._hits else -np.inf
        beams, self._beams = Beams.join(self._beams), []
        bounds = self._scoring.bounds_of(beams)
        rows = np.flatnonzero(bounds >= bar)
        if not len(rows):
            return None
        if self.nodes_left <= 0:
            self.best_bound, self.ran_out_of_nodes = bounds.max(), True
            return None
        rows = rows[np.argsort(-bounds[rows], kind="stable")]
        is_next = ranks_within(beams.at.depths[rows]) < self._quota
        is_next &= is_next.cumsum() <= self.nodes_left
        self._quota *= 2
        self.add(beams.take(rows[~is_next]))
        return beams.take(rows[is_next])
