"""The one answer to "what may follow this node", for everything above the trie and the kernels.

A node may be followed by the token of each child that a filter has left open, and by EOS if an
item ends there. Nodes are numbered level by level from `ROOT`, and siblings in token order.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gen_plugins.rows.arrays import Array, Ragged, spans
from gen_plugins.rows.ids import ItemId
from gen_plugins.trie._walk import EOS, FINISH, ONWARD, TOO_LONG, TWIN, moves_of
from gen_plugins.trie.filters import closing
from gen_plugins.trie.trie import Trie, catalog_tokens, contents_of, from_contents, view_of

__all__ = ["ENDED", "EOS", "FINISH", "ONWARD", "ROOT", "TOO_LONG", "TWIN", "Moves", "Walk"]

ROOT = 0
ENDED = -1  # Past EOS. Like anything off the trie, it allows EOS alone.


class Moves(NamedTuple):
    """The moves open at some nodes, a row for each node: first each EOS, then each child.

    Their kinds:
        ONWARD: to a child, from which more will be written.
        FINISH: to a child where an item ends, with no EOS after it.
        TWIN: a FINISH whose token the next move repeats, on its way to longer items.
        EOS: ends the item at the row's own node.
        TOO_LONG: the trie allows it, but no item below fits the tokens left.
    """

    counts: Array  # int64 [rows]
    tokens: Array  # int32 [moves]
    targets: Array  # int32 [moves]: the node that each leads to
    kinds: Array  # uint8 [moves]

    @property
    def onward(self) -> Array:
        return self.kinds == ONWARD

    def rows(self) -> Array:
        """The row of each move."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def places(self, rows: Array) -> Array:
        """The indices of the moves of these rows."""
        return spans((self.counts.cumsum() - self.counts)[rows], self.counts[rows])

    def take(self, places: Array | slice, counts: Array) -> "Moves":
        """The moves at `places`, as rows of `counts` each."""
        return Moves(counts, self.tokens[places], self.targets[places], self.kinds[places])

    def of_rows(self, rows: Array) -> "Moves":
        return self.take(self.places(rows), self.counts[rows])


class Walk:
    """A trie with the tokens that end its items. With none, an item ends at its last token.

    Args:
        marks: More tokens that end an item, unless a longer one goes on with them. Only `moves`
            knows of that exception, so they are for a search or a score, and not for a mask.
    """

    def __init__(
        self, trie: Trie, eos_token_ids: tuple[int, ...], marks: tuple[int, ...] = ()
    ) -> None:
        self._trie, self.eos = trie, (*eos_token_ids, *marks)
        self.walker = walker = contents_of(trie).nodes.walker
        # The compiled methods themselves, as patterns call them for every token.
        self.step, self.is_end, self.goes_on = walker.step, walker.is_end, walker.goes_on
        self.next_tokens, self.fill_spelled = walker.next_tokens, walker.fill_spelled

    def without(self, node: int) -> "Walk | None":
        """This walk without the sequence that ends at `node`, or None if that was the last."""
        contents = contents_of(self._trie)
        nodes = closing(contents.nodes, np.array([node]))
        if not nodes.walker.goes_on(ROOT):
            return None
        trie = from_contents(contents._replace(nodes=nodes), catalog_tokens(self._trie))
        return Walk(trie, self.eos)

    @property
    def shortest(self) -> int:
        """The number of tokens in the shortest item."""
        return self.walker.shortest

    @property
    def unfiltered(self) -> object:
        """The same object for all walks whose tries number their nodes alike."""
        return contents_of(self._trie).nodes.whole

    @property
    def level_sizes(self) -> Array:
        """How many nodes of each level lead to an item, from the root's level down."""
        return contents_of(self._trie).nodes.open_counts

    def level_tokens(self, depth: int) -> Array:
        """The tokens that may follow some node of this depth, before any filter. No EOS."""
        levels = contents_of(self._trie).nodes.level_tokens
        return levels[depth] if depth < len(levels) else levels[0][:0]

    def follow(self, node: int, tokens: Iterable[int]) -> list[int]:
        """The node after each token, for as long as the tokens are allowed."""
        path = []
        for token in tokens:
            if node == ENDED:
                break
            if token in self.eos and self.walker.is_end(node):
                node = ENDED
            elif (node := self.walker.step(node, token)) < 0:
                break
            path.append(node)
        return path

    def paths(self, nodes: Array) -> Ragged:
        """The nodes from below the root down to each of `nodes`."""
        return contents_of(self._trie).nodes.paths(nodes)

    def parents(self, nodes: Array) -> Array:
        """The parent of each node. The root counts as its own parent."""
        return contents_of(self._trie).nodes.parents(nodes).clip(min=ROOT)

    def tokens_and_depths(self, nodes: Array) -> tuple[Array, Array]:
        """The token that leads to each node, and its depth."""
        arrays = contents_of(self._trie).nodes
        return arrays.tokens[nodes].astype(np.int64), arrays.depths(nodes)

    def fill_bitmask(self, bitmask: Array, row: int, node: int) -> None:
        """Overwrite one row of an xgrammar bitmask with what may follow `node`."""
        self.walker.fill_bitmask(bitmask, row, node, self.eos)

    def moves(self, nodes: Array, tokens_left: Array) -> Moves:
        """The moves at each of `nodes` that lead to a whole item within its `tokens_left`."""
        rules = [self.walker], [np.array(self.eos, np.int32)], np.zeros(1, np.uint8)
        return Moves(*moves_of(*rules, 0 * nodes, nodes, tokens_left))

    def items(self, nodes: Array | list[int]) -> list[list[ItemId]]:
        """The ids of the items that end at each of `nodes`."""
        ids, starts = view_of(self._trie).items_at(np.asarray(nodes, np.int64))
        return [ids[first:end] for first, end in pairwise(starts.tolist())]
