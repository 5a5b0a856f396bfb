"""The arrays that decoding walks."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gen_plugins.rows.arrays import Array, Ragged, distinct, distinct_tokens, starts_of
from gen_plugins.trie._walk import CLOSED, Walker, search_sorted


def _nothing() -> Array:
    return np.empty(0, np.int32)


@dataclass(frozen=True, eq=False)
class Nodes:
    """Nodes numbered breadth-first from the root, 0, with siblings in token order.

    So the children of node `n` are the nodes `offsets[n]` to `offsets[n + 1]`, and a level is in
    the order of its token sequences. The deepest level holds only ends, and has neither offsets
    nor reach.
    """

    tokens: Array  # int32 [nodes]: the token that leads to each node
    offsets: Array  # int32 [inner + 1]
    reach: Array  # uint16 [inner]: the fewest tokens to an item's end; 0 where one ends
    vocabulary: Array  # int32: the distinct tokens, sorted
    # A filter shares the arrays of its `base`. It either overrides the reach of a few sorted nodes,
    # or brings a `reach` of its own, which then covers the deepest level too.
    changed: Array = field(default_factory=_nothing)
    changed_reach: Array = field(default_factory=_nothing)  # CLOSED where no item is left
    base: "Nodes | None" = None
    # A trie that was rebuilt from a few items lacks the longer ones that bar a mark. So it lists
    # the nodes where that is so, sorted, and beside each the mark.
    barred_nodes: Array = field(default_factory=_nothing)
    barred_marks: Array = field(default_factory=_nothing)

    def __reduce__(self) -> tuple[Any, ...]:
        return Nodes, tuple(getattr(self, name) for name in self.__dataclass_fields__)

    @property
    def whole(self) -> "Nodes":
        """Before any filter."""
        return self if self.base is None else self.base.whole

    @property
    def unchanged(self) -> "Nodes":
        """With the same `reach`, and no overrides."""
        return self.base if self.base is not None and len(self.changed) else self

    @cached_property
    def walker(self) -> Walker:
        changes = self.changed, self.changed_reach, self.barred_nodes, self.barred_marks
        return Walker(self.tokens, self.offsets, self.reach, *changes)

    @cached_property
    def fits(self) -> set[tuple[int | None, tuple[int, ...]]]:
        """The vocabulary sizes and EOS ids that these nodes have been found to suit."""
        return set()

    @cached_property
    def levels(self) -> Array:
        """The first node of each level, then the number of nodes."""
        if self.base is not None:
            return self.base.levels
        firsts = [0, 1]
        while firsts[-1] < len(self.tokens):
            firsts.append(int(self.offsets[firsts[-1]]))
        return np.array(firsts)

    @cached_property
    def depth(self) -> int:
        """The length of the longest item."""
        if len(self.changed) and len(self.changed) < self.unchanged.open_counts[-1]:
            return self.unchanged.depth  # Too few nodes have changed to close the deepest level.
        return int(np.count_nonzero(self.open_counts)) - 1

    @cached_property
    def open_counts(self) -> Array:
        """How many nodes of each level lead to an item."""
        if self.base is None:
            return np.diff(self.levels)
        if not len(self.changed):
            levels = np.split(self.reach, self.levels[1:-1])
            return np.array([np.count_nonzero(level != CLOSED) for level in levels])
        closed = np.searchsorted(self.changed[self.changed_reach == CLOSED], self.levels)
        return self.base.open_counts - np.diff(closed)

    @cached_property
    def end_count(self) -> int:
        """The number of distinct sequences."""
        if self.unchanged is self:
            return len(self.tokens) - int(np.count_nonzero(self.reach))
        lost = np.count_nonzero(self.stored_reach(self.changed) == 0)
        return self.unchanged.end_count - int(lost)

    @cached_property
    def fan_outs(self) -> list[int]:
        """The most children that a node has, at each level but the deepest."""
        if self.base is not None:
            return self.base.fan_outs
        return np.maximum.reduceat(np.diff(self.offsets), self.levels[:-2]).tolist()

    @cached_property
    def level_tokens(self) -> list[Array]:
        """For each level but the deepest, the distinct tokens of its nodes' children, sorted."""
        if self.base is not None:
            return self.base.level_tokens
        return [distinct_tokens(self.tokens[at:end]) for at, end in pairwise(self.levels[1:])]

    def closed(self) -> Array:
        """int64 [n]: the nodes that a filter has left with no item, sorted."""
        overridden = self.changed[self.changed_reach == CLOSED].astype(np.int64)
        if len(self.reach) < len(self.tokens):
            return overridden
        return distinct(np.flatnonzero(self.reach == CLOSED), overridden)

    def stored_reach(self, nodes: Array) -> Array:
        """The reach of `nodes` before any override."""
        return np.where(nodes < len(self.reach), self.reach.take(nodes, mode="clip"), 0)

    def parents(self, nodes: Array) -> Array:
        return search_sorted(self.offsets, None, np.ascontiguousarray(nodes, np.int64), True) - 1

    def sequences(self, nodes: Array) -> Ragged:
        """The tokens that lead from the root to each of `nodes`."""
        return self.paths(nodes, self.tokens)

    def depths(self, nodes: Array) -> Array:
        return np.searchsorted(self.levels, nodes, "right") - 1

    def paths(self, nodes: Array, labels: Array | None = None) -> Ragged:
        """The nodes from below the root down to each of `nodes`, or their `labels`."""
        starts = starts_of(self.depths(nodes))
        values, places = np.empty(starts[-1], np.int32), starts[1:]
        while (below_root := nodes > 0).any():
            nodes, places = nodes[below_root], places[below_root] - 1
            values[places] = nodes if labels is None else labels[nodes]
            nodes = self.parents(nodes)
        return Ragged(values, starts)

    def end_through(self, token: int) -> int | None:
        """The end of some item that holds `token`."""
        at = np.searchsorted(self.vocabulary, token)
        if at == len(self.vocabulary) or self.vocabulary[at] != token:
            return None
        holders = np.flatnonzero(self.tokens[1:] == token) + 1
        holders = holders[self.walker.reach_at(holders) != CLOSED]
        if not len(holders):
            return None
        node = int(holders[0])
        while not self.walker.is_end(node):
            node = self.walker.step(node, int(self.walker.next_tokens(node)[0]))
        return node


class End(NamedTuple):
    """How an item's end is scored by default. The catalog before any filter decides."""

    is_scored: bool
    marks: tuple[int, ...] = ()  # Tokens such as a full stop, which end an item as EOS does.
    is_text: bool = False  # A text build chose it. Otherwise the items' lengths did.

    @staticmethod
    def of_text(marks: tuple[int, ...], *, has_suffix: bool) -> "End":
        return End(not has_suffix, () if has_suffix else marks, is_text=True)

    @staticmethod
    def by_lengths(nodes: Nodes) -> "End":
        return End(nodes.walker.shortest < nodes.depth)
