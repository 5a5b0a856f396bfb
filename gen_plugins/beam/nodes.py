"""The two tables that a search passes around: nodes to run, and the beams that stand on them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gen_plugins.rows.arrays import Array


class NodeBatch(NamedTuple):
    """Nodes of the trees that hang from the prompts. Every field is int64 [nodes].

    The rows are sorted by prompt and then by node. A trie numbers its nodes level by level, so a
    parent comes before its children, siblings are in token order, and ties go the same way in
    every engine.
    """

    prompts: Array
    nodes: Array  # Its number in its prompt's trie.
    parents: Array  # The number of the node above.
    tokens: Array  # The token that leads to the node.
    depths: Array  # How many tokens lead to it from the root.

    @property
    def size(self) -> int:
        return len(self.nodes)

    def take(self, rows: Array | slice) -> "NodeBatch":
        return NodeBatch(*[column[rows] for column in self])

    def keys(self) -> Array:
        """int64 [nodes], sorted: the prompt and the node in one number, for `searchsorted`."""
        return self.prompts << 32 | self.nodes

    def parent_keys(self) -> Array:
        """The key of each node's parent. A root counts as its own parent."""
        return self.prompts << 32 | self.parents

    def ended_with_eos(self) -> Array:
        """bool [nodes], for finished beams. EOS is the one move that stays on its node."""
        return self.nodes == self.parents

    @staticmethod
    def join(parts: Sequence["NodeBatch"]) -> "NodeBatch":
        return NodeBatch(*map(np.concatenate, zip(*parts, strict=True)))


class Beams(NamedTuple):
    """Paths from the root, a row for each: the node that each has reached, and its scores."""

    at: NodeBatch
    logprobs: Array  # float64: the sum over its tokens.
    chances: Array  # float64: when sampling, the log-probability that this path is drawn.
    merits: Array  # float64: its log-probability or, when sampling, its Gumbel key.
    bonuses: Array  # float64: the largest that it can reach. Beams are ranked by merit plus bonus.
    prefixes: Array  # int64: its ancestor at the depth of `max_per_prefix`, or else its own node.
    entries: Array  # int64: where its last move is in the search's history.

    def take(self, rows: Array | slice) -> "Beams":
        return Beams(self.at.take(rows), *[column[rows] for column in self[1:]])

    def in_order(self) -> "Beams":
        """Sorted as a `NodeBatch` must be."""
        return self.take(np.argsort(self.at.keys()))

    @staticmethod
    def join(parts: Sequence["Beams"]) -> "Beams":
        if len(parts) == 1:
            return parts[0]
        nodes, *columns = zip(*parts, strict=True)
        return Beams(NodeBatch.join(nodes), *map(np.concatenate, columns))


def run_starts(values: Array) -> Array:
    """bool [values]: whether each value differs from the one before it."""
    starts = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=starts[1:])
    return starts


def order_within(groups: Array, *costs: Array) -> Array:
    """int64 [rows]: the rows sorted by group, and then by ascending `costs`.

    The first cost counts most, and the earlier row wins a tie.
    """
    if len(costs) != 1 or len(groups) <= 256 or groups.max() >= 1 << 31:
        return np.lexsort((*costs[::-1], groups))
    # Three unstable sorts are several times as fast: by cost, then ties by row, then by group.
    order = np.argsort(costs[0])
    order = np.sort(run_starts(costs[0][order]).cumsum() << 32 | order) & 0xFFFFFFFF
    return order[np.sort(groups[order] << 32 | np.arange(len(order))) & 0xFFFFFFFF]


def ranks_within(groups: Array, *costs: Array) -> Array:
    """int64 [rows]: each row's rank in its group, from 0, in the order of `order_within`."""
    order, places = order_within(groups, *costs), np.arange(len(groups))
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = places - np.maximum.accumulate(places * run_starts(groups[order]))
    return ranks
