"""One step of a search: which moves compete, and which of them are kept.

Ranking has two stages. The *ranker* (`_ranking.pyx`) reads the moves' scores, and returns a
shortlist whose size depends on the beams alone. `Shortlist.ranked` then puts those few in order.
"""

from typing import NamedTuple

import numpy as np

from gen_plugins.beam.nodes import Beams, ranks_within, run_starts
from gen_plugins.rows.arrays import Array


class Step(NamedTuple):
    """Beams that are about to move, and how many of their moves a ranker must return.

    The beams of one prompt and depth form a *pool*, whose moves compete with each other. Moves
    onward and moves that end an item are ranked apart, so a finished item costs no beam.

    Under `max_per_prefix`, the beams that share the prefix also form a *group*. A move is *within
    the cap* if it is among the best of its group. A ranker returns those beside the pool's best.
    """

    beams: Beams
    tokens_left: Array  # int64 [beams]
    pools: Array  # int64 [beams], ascending from 0.
    limits: Array  # int64 [pools, 2]: how many moves onward, and how many that end an item.
    groups: Array | None  # int64 [beams], ascending from 0. None if no beam is under a cap.
    group_limits: Array | None  # int64 [groups, 2]: the same under its cap, or 0 if it has none.


class Shortlist(NamedTuple):
    """The best moves of a step, in any order. Every field is [moves]."""

    rows: Array  # int64: the beam that makes the move.
    tokens: Array  # int64
    targets: Array  # int64: the node that it leads to. For EOS, that is the beam's own.
    ends: Array  # int64: 1 if the move ends an item, and otherwise 0.
    within_cap: Array  # int64: 1 or 0. A move within its cap may be listed again without the mark.
    logprobs: Array  # float64: of the move alone.
    # These three are float64, and become the new beam's. `Beams` describes them.
    chances: Array
    merits: Array
    bonuses: Array

    @staticmethod
    def of(table: Array) -> "Shortlist":
        """Read a ranker's float64 [fields, moves], drop repeats, and sort by beam and target."""
        rows, _, targets, ends, within_cap = table[:5].astype(np.int64)
        moves = (rows << 32 | targets) << 1 | ends
        order = np.argsort(moves << 1 | 1 - within_cap)
        if within_cap.any():
            order = order[run_starts(moves[order])]
        table = table.take(order, 1)
        return Shortlist(*table[:5].astype(np.int64), *table[5:])

    def take(self, rows: Array) -> "Shortlist":
        return Shortlist(*[column[rows] for column in self])

    def ranked(self, step: Step) -> Array:
        """int64 [moves]: each move's rank among its pool's moves onward, or those that end.

        Under a cap, the moves within it come first. The other moves onward then fill beams that
        would stay empty, so the list still fills, and with enough beams nothing is pruned. An
        item over its cap gets a rank past every limit.
        """
        rivals, costs = 2 * step.pools[self.rows] + self.ends, -(self.merits + self.bonuses)
        if step.groups is None or step.group_limits is None:
            return ranks_within(rivals, costs)
        is_over = (step.group_limits[step.groups[self.rows], 0] > 0) & (self.within_cap == 0)
        ranks = ranks_within(rivals, is_over, costs)
        return np.where(is_over & (self.ends == 1), np.iinfo(np.int64).max, ranks)
