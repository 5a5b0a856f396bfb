"""Narrows a trie to some of its items, in the way that is cheapest for how many they are.

Few kept: a small trie of its own. Few dropped: the same arrays, with a few nodes overridden.
Otherwise: the same tokens and offsets, with a reach of its own for every node.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from gen_plugins.rows.arrays import Array
from gen_plugins.trie._derive import reach_of_kept
from gen_plugins.trie.build import build
from gen_plugins.trie.items import Items
from gen_plugins.trie.nodes import Nodes

# Up to this share of the items, a path for each is smaller than a reach for every node.
_FEW_SHARE = 1 / 32
_ALWAYS_FEW = 1024


@dataclass(frozen=True, eq=False)
class Selection:
    """The items that a filter shows: those that are `kept`, and not `excluded`."""

    kept: Array | None = None  # bool [items]. None for all.
    excluded: Array = field(default_factory=lambda: np.empty(0, np.int64))  # Sorted, and all kept.

    def shows(self, items: Array) -> Array:
        """bool [n]: whether each of `items` (int [n], their numbers) is shown."""
        shown = np.ones(len(items), bool) if self.kept is None else self.kept[items]
        if len(self.excluded):
            at = np.searchsorted(self.excluded, items).clip(max=len(self.excluded) - 1)
            shown &= self.excluded[at] != items
        return shown

    def mask(self, items: int) -> Array:
        """A new bool [items]: whether each item is shown."""
        shown = np.ones(items, bool) if self.kept is None else self.kept.copy()
        shown[self.excluded] = False
        return shown

    @property
    def is_everything(self) -> bool:
        return self.kept is None and not len(self.excluded)


def are_few(count: int, items: Items) -> bool:
    """Whether so few items are kept or dropped that a path for each is the smaller form."""
    return count <= max(len(items) * _FEW_SHARE, _ALWAYS_FEW)


def only(nodes: Nodes, items: Items, kept: Array, marks: tuple[int, ...]) -> tuple[Nodes, Items]:
    """Builds a separate trie of the items whose numbers are in `kept` (int [n])."""
    attributes = {name: column.select(kept) for name, column in items.attributes.items()}
    new, new_items = build(nodes.sequences(items.nodes[kept]), items.ids_of(kept), attributes)
    if marks:
        rows, which = nodes.walker.barred(items.nodes[kept[new_items.by_node]], marks).nonzero()
        at = new_items.nodes[new_items.by_node[rows]]
        new = replace(new, barred_nodes=at, barred_marks=np.array(marks, np.int32)[which])
    return new, new_items


def masked(nodes: Nodes, items: Items, kept: Array) -> Nodes:
    """Nodes that share the tokens and offsets, with a reach for just `kept` (bool [items])."""
    whole = nodes.whole
    reach = reach_of_kept(whole.offsets, len(whole.tokens), items.nodes, kept.view(np.uint8))
    return replace(whole, reach=reach, base=whole)


def without(nodes: Nodes, items: Items, shown: Selection, dropped: Array) -> Nodes:
    """Nodes that share all arrays, and override the reach where losing `dropped` changes it.

    `dropped` (int [n]) are item numbers, which `shown` already lacks. `nodes` may have overrides.
    """
    ends = np.sort(items.nodes[dropped].astype(np.int64))
    if nodes.whole.end_count < len(items):  # Another item may keep a sequence open.
        sharing = items.at(ends)
        ends = ends[sharing.where(shown.shows(sharing.values)).lengths == 0]
    return closing(nodes, ends)


def closing(nodes: Nodes, ends: Array) -> Nodes:
    """Nodes that share all arrays, as if no item ended at `ends` (int64 [n], in order)."""
    changed, reach = nodes.walker.closing(ends, len(nodes.levels))
    if not len(changed):
        return nodes
    return replace(nodes, changed=changed, changed_reach=reach, base=nodes.unchanged)
