"""Plans a pass that looks ahead, and takes the steps that such a pass allows.

The model can run a node before any beam has reached it. So where the subtrees under the live beams
are small, one pass runs them whole, and the steps that follow only read its scores.
"""

from typing import NamedTuple

import numpy as np

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.beam.search import BeamSearch
from gen_plugins.rows.arrays import Array
from gen_plugins.trie.walk import Moves

# The host reads the score of every move of a pass that looks ahead. So that this grows with the
# nodes and not with the catalog, a level is run early only if it has this few moves.
_MOVES_FOR_EACH_NODE, _MOVES_FOR_FREE = 4, 4096


class LookAhead(NamedTuple):
    """How far a pass may run past the live beams."""

    waste: int  # For each pass saved, how many nodes may be run that no beam will reach.
    most_nodes: int  # In one pass. The live beams are run however many they are.
    graph_nodes: int = 0  # The most that a graph holds. A pass that fits one must not outgrow it.

    @staticmethod
    def on(device_type: str) -> "LookAhead":
        """Reading the weights for a pass costs a CPU about as much as 16 tokens, and a GPU 256."""
        return LookAhead(16 if device_type == "cpu" else 256, 4096)


class Pass(NamedTuple):
    """Nodes of several levels to run at once, and the moves to score at them."""

    nodes: NodeBatch
    moves: Moves


def plan(search: BeamSearch, look_ahead: LookAhead | None) -> Pass | None:
    """The live nodes, with as many whole levels beneath them as are cheap. None if no level is.

    An exact search does not look ahead, since it must count and keep every node that it runs.
    """
    level = live = search.live
    if look_ahead is None or not live.depths[0] or live.size >= look_ahead.most_nodes:
        return None
    if not _has_few_moves(search, live):
        return None
    levels, room, count = [live], look_ahead.most_nodes - live.size, len(search.queries)
    if live.size <= look_ahead.graph_nodes:
        room = min(room, look_ahead.graph_nodes - live.size)
    # How much each prompt may still waste. Every level saves a pass, and so adds to that.
    allowance = np.where(search.is_exact, -np.inf, 0)
    share = look_ahead.waste / len(np.unique(live.prompts))
    depths = np.ones(count, np.int64)  # Of each prompt's level.
    depths[live.prompts] = live.depths
    while True:
        moves, depths = search.moves(level), depths + 1
        onward, rows = moves.onward, moves.rows()
        sizes = np.bincount(level.prompts[rows[onward]], minlength=count)
        # The beams can reach only their width of a level's nodes. The rest are waste.
        allowance += share - np.maximum(sizes - search.widths(np.arange(count), depths), 0)
        sizes[allowance < 0] = 0
        sizes[sizes.cumsum() > room] = 0
        if not sizes.any():
            break
        taken = np.flatnonzero(onward & (sizes[level.prompts] > 0)[rows])
        above = level.take(rows[taken])
        nodes, tokens = (column[taken].astype(np.int64) for column in (moves.targets, moves.tokens))
        level = NodeBatch(above.prompts, nodes, above.nodes, tokens, above.depths + 1)
        if not _has_few_moves(search, level):
            break
        levels.append(level)
        room -= level.size
    if len(levels) == 1:
        return None
    joined = NodeBatch.join(levels)
    joined = joined.take(np.argsort(joined.prompts, kind="stable"))
    return Pass(joined, search.moves(joined))


def _has_few_moves(search: BeamSearch, nodes: NodeBatch) -> bool:
    return search.fan_outs(nodes).sum() <= _MOVES_FOR_EACH_NODE * nodes.size + _MOVES_FOR_FREE


def advance(search: BeamSearch, ran: Pass, scores: Array) -> None:
    """Take every step that the pass allows. `scores` has a log-probability for each move."""
    keys = ran.nodes.keys()
    while True:
        wanted = search.live.keys()
        found = keys.searchsorted(wanted).clip(max=len(keys) - 1)
        rows = np.flatnonzero(keys[found] == wanted)
        if not len(rows):
            return
        search.advance_by(scores[ran.moves.places(found[rows])], rows)
