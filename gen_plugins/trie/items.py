"""Which item ends at which node, searchable both ways."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array, Ragged, distinct, spans, starts_of
from gen_plugins.rows.attributes import Attributes
from gen_plugins.rows.ids import Ids, ItemId
from gen_plugins.trie._walk import equal_ranges, search_sorted
from gen_plugins.trie.nodes import Nodes


def _matches(keys: Array, order: Array, wanted: Array) -> Ragged:
    """For each of `wanted` [n], the items that have this key. `order` sorts `keys` [items]."""
    wanted = np.ascontiguousarray(wanted, np.int64)
    firsts = search_sorted(keys, order, wanted, False)
    counts = np.maximum(search_sorted(keys, order, wanted, True) - firsts, 0)
    # `spans` holds the GIL, and most keys have one item.
    places = firsts[counts > 0] if counts.max(initial=0) <= 1 else spans(firsts, counts)
    return Ragged(order[places], starts_of(counts))


@dataclass(frozen=True, eq=False)
class Items:
    """Items are numbered in catalog order. Without `ids`, that number is the id.

    Both indexes are searched through the array that they sort, so shared sequences and shared ids
    need no table of their own, and an item costs eight bytes.
    """

    nodes: Array  # int32 [items]: where each item ends
    by_node: Array  # int32 [items]: the items, sorted by node and then by number
    ids: Ids | None = None
    by_id: Array | None = None  # int32 [items]: the items, sorted by `ids.keys`
    attributes: Attributes = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.nodes)

    @cached_property
    def most_sequences(self) -> int:
        """The most sequences that one id has. A file records it, which spares this scan."""
        if self.ids is None or self.by_id is None:
            return 1
        keys = self.ids.keys[self.by_id]
        repeats = np.flatnonzero(keys[1:] == keys[:-1])
        run_ends = np.flatnonzero(np.diff(repeats, append=-1) != 1)
        return 1 + int(np.diff(run_ends, prepend=-1).max(initial=0))

    def at(self, nodes: Array) -> Ragged:
        """For each of `nodes` (int [n]), the numbers of the items that end there."""
        return _matches(self.nodes, self.by_node, nodes)

    def sharing(self, nodes: Array, whole: Nodes) -> Ragged:
        """`at`, for int64 nodes of the unfiltered trie `whole`. It is faster for the deepest."""
        firsts, length = np.zeros(len(nodes), np.int64), len(self)
        if len(nodes) and nodes.min() >= whole.levels[-2]:
            # An item ends at every node of the deepest level. So a node's place among the items
            # is known but for those that share a sequence, which leaves little to search.
            length = max(len(self) - whole.end_count, 0)
            firsts = (nodes + whole.end_count - len(whole.tokens)).clip(0, len(self) - length)
        counts = equal_ranges(self.nodes, self.by_node, nodes, firsts, length)
        return Ragged(self.by_node[spans(firsts, counts)], starts_of(counts))

    def find(self, wanted: Ids) -> tuple[Ragged, Array]:
        """The numbers of the items that have each id. Repeats of an id share a row.

        Returns:
            The rows of numbers, and int64 [wanted], the row of each id. An unknown id's is empty.
        """
        if self.ids is None or self.by_id is None:
            keys, fits = wanted.as_integers(unsigned=False)
            fits &= (keys >= 0) & (keys < len(self))
            return Ragged(keys[fits], starts_of(fits)), np.arange(len(keys))
        if self.ids.text is None:
            keys, fits = wanted.as_integers(unsigned=self.ids.unsigned)
            wanted, order = Ids(keys), np.flatnonzero(fits)
        else:
            wanted, order = wanted.as_text(), np.arange(len(wanted))
        order = order[np.argsort(wanted.keys[order])]  # Sorted searches share cache lines.
        is_new = np.ones(len(order), bool)
        is_new[1:] = ~wanted.equals(order[1:], wanted, order[:-1])
        found = _matches(self.ids.keys, self.by_id, wanted.keys[firsts := order[is_new]])
        if self.ids.text is not None:
            found = found.where(wanted.equals(firsts.repeat(found.lengths), self.ids, found.values))
        rows = np.full(len(wanted), len(found))  # One more row, for the ids that cannot fit.
        rows[order] = is_new.cumsum() - 1
        starts = np.append(found.starts, found.starts[-1])
        return Ragged(found.values.astype(np.int64), starts), rows

    def id_list(self, items: Array) -> list[ItemId]:
        """The ids of the items with these numbers (int [n]), as Python values."""
        return items.tolist() if self.ids is None else self.ids.tolist(items)

    def ids_of(self, items: Array) -> Ids:
        """The ids of some items, given as their numbers (int [n]) or as a mask (bool [items])."""
        if self.ids is not None:
            return self.ids.select(items)
        return Ids(np.flatnonzero(items) if items.dtype == bool else items.astype(np.int64))

    @property
    def id_type(self) -> str:
        """The type of the ids that `lookup` returns."""
        if self.ids is None or self.ids.text is None:
            return "int"
        return "text" if self.ids.integers is None else "int and text"


def index_items(nodes: Array, by_node: Array, ids: Ids | None, attributes: Attributes) -> Items:
    """Index the ids, and drop each row that repeats both the id and the sequence of another."""
    if ids is None or ids.are_row_numbers():
        return Items(nodes, by_node, attributes=attributes)
    by_id = np.argsort(ids.keys).astype(np.int32)
    repeats = _repeats(nodes, ids, by_id, attributes)
    if len(repeats):
        keep = np.ones(len(nodes), bool)
        keep[repeats] = False
        renumber = np.cumsum(keep, dtype=np.int32) - 1
        nodes, ids = nodes[keep], ids.select(keep)
        by_node, by_id = renumber[by_node[keep[by_node]]], renumber[by_id[keep[by_id]]]
        attributes = {name: column.select(keep) for name, column in attributes.items()}
        if ids.are_row_numbers():
            return Items(nodes, by_node, attributes=attributes)
    return Items(nodes, by_node, ids, by_id, attributes)


def _repeats(nodes: Array, ids: Ids, by_id: Array, attributes: Attributes) -> Array:
    """Find the repeated rows, and put ties in `by_id` into one fixed order."""
    keys = ids.keys[by_id]
    tied = np.flatnonzero(keys[1:] == keys[:-1])
    places = distinct(tied, tied + 1)
    rows = by_id[places]
    by_id[places] = rows = rows[np.lexsort((rows, nodes[rows], keys[places]))]
    earlier, later = rows[:-1], rows[1:]
    same = ids.equals(earlier, ids, later) & (bool(attributes) | (nodes[earlier] == nodes[later]))
    earlier, later = earlier[same], later[same]
    for name, column in attributes.items():
        if len(torn := later[column.differs(earlier, later)]):
            raise InputError(
                f"the rows of item {ids.tolist(torn[:1])[0]!r:.80} differ in the attribute "
                f"{name!r}. An attribute belongs to the id: make it a list, or use two ids"
            )
    return later[nodes[earlier] == nodes[later]]
