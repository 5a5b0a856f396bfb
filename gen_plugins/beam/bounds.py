"""How high the items beneath a beam can score. That proves hits, and steers an exact search.

A log-probability only falls along a path. So no item beneath a beam scores more than the beam's
own log-probability, plus the largest bonus beneath it, over the most favourable length.
"""

from dataclasses import dataclass

import numpy as np

from gen_plugins.beam.nodes import Beams, ranks_within
from gen_plugins.rows.arrays import Array
from gen_plugins.rows.limits import MAX_NODES


def rounding_of(dtype: object, *, is_quantized: bool = False) -> float:
    """How far a token's log-probability may differ between two ways of running a model.

    This is for a model whose noise cannot be measured. Logits reach about 16, where neighbouring
    numbers are 1/8 apart in bfloat16 and 1/64 in float16, and it allows two such steps. In float32
    the errors of many operations add up to more. A quantized model's noise can be anything.
    """
    usual = {"torch.bfloat16": 1 / 4, "torch.float16": 1 / 32}.get(str(dtype), 5e-5)
    return np.inf if is_quantized else usual


@dataclass
class Scoring:
    """How each prompt turns a log-probability into a score. The arrays are [prompts]."""

    length_penalties: Array
    shortest: Array  # The fewest tokens that an item is scored on, EOS included.
    longest: Array
    # How far the engine's arithmetic may move one token's log-probability. If that is not known it
    # is infinite: no hit is then proven, and the bounds that steer an exact search allow nothing.
    rounding: float

    def scores(self, finished: Beams) -> Array:
        lengths, penalties = finished.at.depths, self.length_penalties[finished.at.prompts]
        return (finished.logprobs + finished.bonuses) / lengths**penalties

    def lowest_scores(self, finished: Beams) -> Array:
        """The least that each could score if the model were run in another way."""
        lowest = finished.logprobs - self.rounding * finished.at.depths
        return self.scores(finished._replace(logprobs=lowest))

    def bounds(self, prompts: Array, totals: Array, depths: Array, ends: Array | int) -> Array:
        """float64 [moves]: the most that an item at or beneath each move can score.

        Args:
            totals: The log-probability up to and with the move, plus its bonus.
            depths: The tokens up to and with the move.
            ends: 1 where the move ends an item, whose length is then known.
        """
        longest = np.where(ends, depths, self.longest[prompts])
        shortest = np.minimum(np.maximum(depths + 1, self.shortest[prompts]), longest)
        # Later tokens need no allowance, since no rounding lifts a log-probability above 0.
        totals = totals + (self.rounding if self.rounding < np.inf else 0) * depths
        penalties = self.length_penalties[prompts]
        return np.maximum(totals / shortest**penalties, totals / longest**penalties)

    def bounds_of(self, beams: Beams, ends: int = 0) -> Array:
        return self.bounds(beams.at.prompts, beams.logprobs + beams.bonuses, beams.at.depths, ends)


class Frontier:
    """The beams that exact searches have pruned, and that may yet lead to a better hit.

    A prompt's plain search runs first, and leaves its pruned beams here. Then each pass takes up
    the most promising of every depth, twice as many as the pass before. A few at first let the bar
    rise before much is spent, and the doubling keeps the passes few. The first takes four for each
    hit: in `benchmarks/exact.py`, fewer cost more passes, and more run nodes in vain.

    Every array here has an entry for each prompt.

    Args:
        budgets: How many nodes each may run. 0 if its search is not exact.
        bars_may_fall: Where ids have several sequences, one new hit can take the place of two.
    """

    def __init__(
        self, scoring: Scoring, hits: Array, budgets: Array, bars_may_fall: Array, empty: Beams
    ) -> None:
        self.nodes_left = budgets
        self.floors = np.full(len(hits), -np.inf)  # A beam with a lower bound will never be run.
        self.best_bounds = self.floors.copy()  # Among the beams that are dropped unexplored.
        self.ran_out_of_nodes = np.zeros(len(hits), bool)
        self._scoring, self._quotas, self._bars_may_fall = scoring, 4 * hits, bars_may_fall
        self._beams = [empty]

    def add(self, beams: Beams) -> None:
        self._beams.append(beams)

    def parent_keys(self) -> Array:
        return np.concatenate([beams.at.parent_keys() for beams in self._beams])

    def take_next(self, is_idle: Array, bars: Array) -> Beams:
        """The beams that the idle prompts run next. `bars` are the scores of their last hits."""
        beams = Beams.join(self._beams)
        prompts, bounds = beams.at.prompts, self._scoring.bounds_of(beams)
        np.copyto(self.floors, bars, where=is_idle & ~self._bars_may_fall)
        rows = np.flatnonzero(is_idle[prompts] & (bounds >= bars[prompts]))
        self.ran_out_of_nodes[prompts[rows[self.nodes_left[prompts[rows]] <= 0]]] = True
        pools = prompts[rows] << 16 | beams.at.depths[rows]
        rows = rows[ranks_within(pools, -bounds[rows]) < self._quotas[prompts[rows]]]
        rows = rows[ranks_within(prompts[rows], -bounds[rows]) < self.nodes_left[prompts[rows]]]
        self._quotas = np.minimum(self._quotas << is_idle, MAX_NODES)
        goes_on = ~is_idle
        goes_on[prompts[rows]] = True
        stays = goes_on[prompts] & (bounds >= self.floors[prompts])
        np.fmax.at(self.best_bounds, prompts[~stays], bounds[~stays])
        stays[rows] = False
        self._beams = [beams.take(np.flatnonzero(stays))]
        return beams.take(rows)
