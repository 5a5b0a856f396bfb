"""What each live beam can do next, and what the model thinks of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gen_plugins.beam.ops import Ops, Vector
from gen_plugins.beam.options import Options
from gen_plugins.trie._walk import CLOSED
from gen_plugins.trie.nodes import Nodes

# Given rows and tokens of one length, the log-probability of each token in its row.
Scorer = Callable[[Vector, Vector], Vector]

_FLOOR = -1e30  # Stands in for -inf where a difference is taken.


class Moves(NamedTuple):
    """Steps to a child, in node order, and ends. An end keeps its beam's node."""

    rows: Vector
    tokens: Vector
    nodes: Vector
    logprobs: Vector
    chances: Vector  # The log-probability of being drawn, among the moves of the row.

    def take(self, places: Vector) -> "Moves":
        return Moves(*(column[places] for column in self))


@dataclass(frozen=True)
class Step:
    """Where the live beams stand."""

    nodes: Nodes
    live: Vector  # The node of each row.
    room: int  # How many more tokens may be written.
    eos_token_ids: tuple[int, ...]
    options: Options
    ops: Ops

    def score(
        self,
        scorer: Scorer,
        adjusted: Scorer | None = None,
        on_overrule: Callable[[], None] = lambda: None,
        *,
        among: tuple[Vector, Vector] | None = None,
    ) -> Moves:
        """Score the moves that can still lead to a whole item.

        `adjusted` gives the scores after the caller's penalties. A move that it bans is dropped,
        unless that would leave its row with none. `among` holds the rows and nodes, in order, of
        the only children to consider.
        """
        ops, xp, count = self.ops, self.ops.xp, len(self.live)
        rows, tokens, nodes, reach, children = self._allowed(*among or self._children())
        logprobs = self._call(scorer, rows, tokens)
        usable = reach < self.room
        if adjusted is not None:
            changed = self._call(adjusted, rows, tokens)
            spared = usable & (changed > _FLOOR)
            stuck = (ops.row_sum(ops.floats(spared), rows, count) == 0)[rows]
            if stuck.any():
                on_overrule()
            usable, logprobs = xp.where(stuck, usable, spared), xp.where(stuck, logprobs, changed)
        if self.options.renormalize:
            logprobs = self._normalized(xp.where(reach < CLOSED, logprobs, -math.inf), rows)
        if len(self.eos_token_ids) > 1 and len(rows) > children:
            shape = (-1, len(self.eos_token_ids))
            ends = xp.where(usable, logprobs.clip(min=_FLOOR), -math.inf)[children:].reshape(shape)
            usable[children:] &= (ends.argmax(1)[:, None] == ops.arange(shape[1])).reshape(-1)
        moves = Moves(rows, tokens, nodes, logprobs, logprobs).take(ops.indices(usable))
        if not self.options.do_sample:
            return moves
        tempered = moves.logprobs / self.options.temperature
        return moves._replace(chances=self._normalized(tempered, moves.rows))

    def draws(self, moves: Moves) -> Vector:
        """Each move's chance plus Gumbel noise.

        The noise is a hash (SplitMix64) of the seed and the move. So it is the same in every
        engine and on every device, and no prompt's draws depend on its neighbours in a batch.
        """
        state = 2 * moves.nodes + (moves.nodes == self.live[moves.rows])
        state = _mix(_mix(state) + _signed(self.options.seed or 0))
        uniform = (self.ops.floats(state & (2**52 - 1)) + 0.5) / 2**52
        return moves.chances - self.ops.xp.log(-self.ops.xp.log(uniform))

    def _children(self) -> tuple[Vector, Vector]:
        ops = self.ops
        first, counts = ops.children(ops.arrays(self.nodes), self.live)
        rows = ops.repeat(ops.arange(len(self.live)), counts)
        return rows, ops.arange(len(rows)) + (first + counts - ops.xp.cumsum(counts, 0))[rows]

    def _allowed(self, rows: Vector, nodes: Vector) -> tuple[Vector, Vector, Vector, Vector, int]:
        """Rows, tokens, nodes and reach of so many children, then of each EOS at each end."""
        ops, xp, arrays = self.ops, self.ops.xp, self.ops.arrays(self.nodes)
        reach = ops.reach(arrays, nodes)
        # A filter may have closed a token that the model lacks, so none is looked up.
        tokens = xp.where(reach < CLOSED, ops.integers(arrays.tokens[nodes]), 0)
        ending = ops.indices(ops.reach(arrays, self.live) == 0)
        pairs, eos = ops.arange(len(ending) * len(self.eos_token_ids)), len(self.eos_token_ids) or 1
        ending = ending[pairs // eos]
        return (
            xp.concatenate([rows, ending]),
            xp.concatenate([tokens, ops.integers(self.eos_token_ids)[pairs % eos]]),
            xp.concatenate([nodes, self.live[ending]]),
            xp.concatenate([reach, ops.full(len(ending), 0)]),
            len(rows),
        )

    def _call(self, scorer: Scorer, rows: Vector, tokens: Vector) -> Vector:
        values = self.ops.floats(scorer(rows, tokens))
        return self.ops.xp.where(values < math.inf, values, -math.inf)  # NaN too ranks last.

    def _normalized(self, values: Vector, rows: Vector) -> Vector:
        ops, count = self.ops, len(self.live)
        values = values.clip(min=_FLOOR)
        values = values - ops.row_max(values, rows, count)[rows]
        return values - ops.xp.log(ops.row_sum(ops.xp.exp(values), rows, count)[rows])


def _signed(bits: int) -> int:
    return (int(bits) + 2**63) % 2**64 - 2**63


def _mix(state: Vector) -> Vector:
    state = state + _signed(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ ((state >> shift) & (2 ** (64 - shift) - 1))) * _signed(factor)
    return state
