"""Plans which nodes the model runs next, and drives a search to its end.

The model runs each node once, as one token that attends to the prompt and to its ancestors. A node
can be run before a beam reaches it. So where the subtrees under the live beams are small, one pass
runs them whole, and the steps that follow only read its scores.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gen_plugins.beam.ops import HOST, Ops, Vector
from gen_plugins.beam.search import BeamSearch
from gen_plugins.beam.state import Places
from gen_plugins.rows.arrays import Array, starts_of
from gen_plugins.trie.walk import Moves

# Up to here, NumPy ranks a step faster than a device's kernels can be launched.
MOST_MOVES_ON_HOST = 1 << 15


class LookAhead(NamedTuple):
    """How far a pass may run past the live beams."""

    waste: int  # For each pass saved, how many nodes may be run that no beam will reach.
    most_nodes: int  # In one pass. The live beams are run however many they are.

    @staticmethod
    def on(device_type: str) -> "LookAhead":
        """Reading the weights for a pass costs a CPU about as much as 16 tokens, and a GPU 256."""
        return LookAhead(16 if device_type == "cpu" else 256, 4096)


class Pass(NamedTuple):
    """The nodes to run, and the moves to score. The first pass has the roots alone."""

    places: Places
    moves: Moves

    def take(self, rows: Array) -> "Pass":
        moves = self.moves.take(self.moves.places(rows), self.moves.counts[rows])
        return Pass(self.places.take(rows), moves)

    def split(self, cuts: Sequence[int]) -> Iterator[tuple[slice, "Pass"]]:
        """The runs of rows between `cuts`, each as a pass of its own."""
        starts = starts_of(self.moves.counts)
        for first, end in pairwise([0, *cuts, len(self.moves.counts)]):
            rows = slice(first, end)
            moves = self.moves.take(slice(starts[first], starts[end]), self.moves.counts[rows])
            yield rows, Pass(self.places.take(rows), moves)

    def chunks(self, most_rows: int) -> Iterator[tuple[slice, "Pass"]]:
        """Runs of about equal size. A node's ancestors are never in a later one."""
        count = len(self.moves.counts)
        size = -(-count // -(-count // most_rows))
        return self.split(range(size, count, size))


# Runs a pass. Returns the log-probability of each move, and the operations for such a vector.
Engine = Callable[[Pass], tuple[Vector, Ops]]


def run(search: BeamSearch, engine: Engine, look_ahead: LookAhead | None) -> None:
    """Search to the end, with one wait for the device in each pass."""
    while not search.done:
        planned = plan(search, look_ahead)
        advance(search, planned, *engine(planned))


def plan(search: BeamSearch, look_ahead: LookAhead | None) -> Pass:
    """The live beams' nodes, and for each prompt as many whole levels below them as are cheap."""
    live = Pass(search.live, search.moves(search.live))
    if look_ahead is None or not live.places.depths[0]:
        return live
    widths, levels, (places, moves) = search.settings.widths, [live.places], live
    room = look_ahead.most_nodes - len(places.nodes)
    # A prompt's live beams are at most `num_beams` of a level. The rest of the level is waste.
    allowance = np.zeros(len(widths))
    share = look_ahead.waste / len(np.unique(places.prompts))
    while True:
        onward = moves.onward
        children = np.add.reduceat(onward, moves.counts.cumsum() - moves.counts, dtype=np.int64)
        sizes = np.bincount(places.prompts, children, len(widths))
        allowance += share - np.maximum(sizes - widths, 0)
        sizes[allowance < 0] = 0
        sizes[sizes.cumsum() > room] = 0
        if not sizes.any():
            break
        room -= int(sizes.sum())
        taken = np.flatnonzero(onward & np.repeat(sizes[places.prompts] > 0, moves.counts))
        above = places.take(moves.rows()[taken])
        nodes, tokens = (column[taken].astype(np.int64) for column in (moves.targets, moves.tokens))
        places = Places(above.prompts, nodes, above.nodes, tokens, above.depths + 1)
        levels.append(places)
        moves = search.moves(places)
    if len(levels) == 1:
        return live
    places = Places.join(levels)
    places = places.take(np.argsort(places.prompts, kind="stable"))
    return Pass(places, search.moves(places))


def advance(search: BeamSearch, ran: Pass, scores: Vector, ops: Ops) -> None:
    """Take every step that the scores of this pass allow."""
    moves = ran.moves
    if len(ran.places.nodes) == len(search.live.nodes):
        if len(moves.tokens) <= MOST_MOVES_ON_HOST:
            (scores,), ops = ops.fetch(scores), HOST
        search.advance(search.step(moves, scores, ops=ops))
        return
    (scores,), names = ops.fetch(scores), ran.places.names()
    while True:
        wanted = search.live.names()
        found = np.searchsorted(names, wanted).clip(max=len(names) - 1)
        rows = np.flatnonzero(names[found] == wanted)
        if not len(rows):
            return
        at = moves.places(found[rows])
        own = moves.take(at, moves.counts[found[rows]])
        search.advance(search.step(own, scores[at], rows=rows))
