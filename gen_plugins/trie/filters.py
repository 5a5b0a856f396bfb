"""Narrows a trie to some of its items, in the way that is cheapest for how many they are.

Few kept: a small trie of its own. Few dropped: the same arrays, with a few nodes overridden.
Otherwise: the same tokens and offsets, with a reach of its own for every node.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from gen_plugins.rows.arrays import Array, distinct
from gen_plugins.trie._derive import reach_of_kept
from gen_plugins.trie._walk import Walker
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


def only(nodes: Nodes, items: Items, kept: Array) -> tuple[Nodes, Items]:
    """Builds a separate trie of the items whose numbers are in `kept` (int [n])."""
    attributes = {name: column.select(kept) for name, column in items.attributes.items()}
    return build(nodes.sequences(items.nodes[kept]), items.ids_of(kept), attributes)


def masked(nodes: Nodes, items: Items, kept: Array) -> Nodes:
    """Nodes that share the tokens and offsets, with a reach for just `kept` (bool [items])."""
    whole = nodes.whole
    reach = reach_of_kept(whole.offsets, len(whole.tokens), items.nodes, kept.view(np.uint8))
    return Nodes(whole.tokens, whole.offsets, reach, whole.vocabulary, base=whole)


def without(nodes: Nodes, items: Items, shown: Selection, dropped: Array) -> Nodes:
    """Nodes that share all arrays, and override the reach where losing `dropped` changes it.

    `dropped` (int [n]) are item numbers, which `shown` already lacks. `nodes` may have overrides.
    """
    ends = distinct(items.nodes[dropped].astype(np.int64))
    sharing = items.at(ends)
    survivors = np.repeat(np.arange(len(ends)), sharing.lengths)[shown.shows(sharing.values)]
    return closing(nodes, np.delete(ends, survivors))


def closing(nodes: Nodes, ends: Array) -> Nodes:
    """Nodes that share all arrays, as if no item ended at `ends` (int64 [n], sorted)."""
    cuts, old_cuts = (
        np.searchsorted(each, nodes.levels.astype(each.dtype)) for each in (ends, nodes.changed)
    )
    changed, reach, fresh = [nodes.changed[:0]], [nodes.changed_reach[:0]], ends[:0]
    for depth in reversed(range(len(nodes.levels) - 1)):
        parents = nodes.parents(fresh)
        parents = parents[nodes.walker.reach_at(parents) > 0]  # An end that stays keeps reach 0.
        level = distinct(parents, ends[cuts[depth] : cuts[depth + 1]])
        below = Walker(nodes.tokens, nodes.offsets, nodes.reach, changed[-1], reach[-1])
        new_reach = below.reach_by_children(level)
        differs = new_reach != nodes.walker.reach_at(level)
        fresh, old = level[differs], slice(old_cuts[depth], old_cuts[depth + 1])
        merged = _overridden(
            nodes.changed[old], nodes.changed_reach[old], fresh, new_reach[differs]
        )
        changed.append(merged[0])
        reach.append(merged[1])
    changes = np.concatenate(changed[::-1]), np.concatenate(reach[::-1])
    return (
        replace(nodes, changed=changes[0], changed_reach=changes[1], base=nodes.unchanged)
        if len(changes[0])
        else nodes
    )


def _overridden(
    keys: Array, values: Array, new_keys: Array, new_values: Array
) -> tuple[Array, Array]:
    """Merges two tables that are sorted by key. Where both have a key, the new value wins."""
    new_keys = new_keys.astype(np.int32)
    if not len(keys) or not len(new_keys):
        return (keys, values) if len(keys) else (new_keys, new_values)
    at = np.searchsorted(keys, new_keys)
    is_new = keys[at.clip(max=len(keys) - 1)] != new_keys
    keys, values = (
        np.insert(old, at[is_new], new[is_new])
        for old, new in ((keys, new_keys), (values, new_values))
    )
    values[np.searchsorted(keys, new_keys)] = new_values
    return keys, values
