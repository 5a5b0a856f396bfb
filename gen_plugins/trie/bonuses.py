"""Boosts as numbers on nodes: the bonus of the item that ends at each, and the largest below it."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.rows.arrays import Array, distinct
from gen_plugins.rows.attributes import DESCRIPTIONS
from gen_plugins.rows.ids import as_ids
from gen_plugins.trie._bonuses import BonusTable
from gen_plugins.trie.trie import Trie, view_of
from gen_plugins.trie.view import View

MAX_BONUS = 1e9
Boost = Mapping[Any, float] | str  # Bonuses by item id, or the name of an attribute.
BonusOf = Callable[[Array], Array]  # From the numbers of items to their bonuses.
_KEPT = 4
_FEW_IDS = 4096  # Up to here, each prompt's filter may work the whole boost out for itself.


class BonusLayer(NamedTuple):
    """For some nodes, the bonus of the item that ends there (`own`) and the largest `below` it.

    A sequence that items share takes the largest of theirs. Items that a filter hides do not count.
    """

    nodes: Array = np.empty(0, np.int32)  # Sorted. Empty too if `own` has a value for every node.
    own: Array = np.empty(0)
    below: Array = np.empty(0)  # For every node, it leaves out the deepest level.


class Bonuses(NamedTuple):
    """A node has the bonuses of the first layer that lists it, or else 0."""

    top: BonusLayer  # The paths of a few boosted items, or of those that a prompt excludes.
    # An attribute or many ids, before any exclusions. Prompts share it.
    shared: BonusLayer = BonusLayer()

    def table(self, trie: Trie) -> BonusTable:
        """The same arrays, in the form that compiled code reads."""
        return BonusTable(view_of(trie).contents.nodes.walker, *self)


class Booster:
    """A checked `boost`. Prompts that it is put `on` share the work, whatever each excludes."""

    def __init__(self, boost: Any) -> None:
        self.attribute = boost if isinstance(boost, str) else None
        if boost is not None and not isinstance(boost, str | Mapping):
            raise InputTypeError(
                f"boost must map item ids to numbers, or name an attribute, not {boost!r:.60}"
            )
        numbers = boost if isinstance(boost, Mapping) else {}
        self.ids = as_ids(list(numbers), "boost")
        self._numbers = np.array(_checked_numbers(numbers), float)
        # Prompts that share a filter mostly follow each other, and each entry may be large.
        self._made = LRUCache[tuple[View, int], Bonuses | None](_KEPT)
        self._shared = LRUCache[tuple[View, int], tuple[BonusOf, BonusLayer]](_KEPT)

    def on(self, trie: Trie, limit: int | None) -> Bonuses | None:
        """The bonuses of a trie's nodes. Items of over `limit` tokens do not count."""
        if self.attribute is None and not len(self.ids):
            return None
        longest = (view := view_of(trie)).wide.contents.nodes.depth
        if (key := (view, min(limit or longest, longest))) not in self._made:
            self._made[key] = self._make(*key)
        return self._made[key]

    def _make(self, view: View, limit: int) -> Bonuses | None:
        if self.attribute is not None:
            bonus_of, shared = _of_attribute(view.wide, self.attribute, limit)
        elif len(self.ids) > _FEW_IDS:
            if (key := (view.wide, limit)) not in self._shared:
                self._shared[key] = self._of_ids(*key)
            bonus_of, shared = self._shared[key]
        else:
            top = self._of_ids(view, limit)[1]
            return Bonuses(top) if len(top.nodes) else None
        top = _along(view, view.selection.excluded, bonus_of, limit, shared)
        return Bonuses(top, shared) if len(shared.own) else None

    def _of_ids(self, view: View, limit: int) -> tuple[BonusOf, BonusLayer]:
        found, rows = view.find(self.ids)
        of_rows = np.zeros(len(found))
        of_rows[rows] = self._numbers
        # Of 17 and "17", the later counts. One more item, past all others, ends every search.
        order = np.argsort(found.values, kind="stable")
        named = np.append(found.values[order], len(view.contents.items))
        values = np.append(of_rows.repeat(found.lengths)[order], 0)

        def bonus_of(items: Array) -> Array:
            at = np.searchsorted(named, items, "right") - 1
            return np.where(named[at] == items, values[at], 0)

        return bonus_of, _along(view, found.values, bonus_of, limit, BonusLayer())


def _checked_numbers(boost: Mapping[Any, Any]) -> list[Any]:
    values = list(boost.values())
    if not set(map(type, values)) <= {int, float}:
        values = [value.item() if hasattr(value, "item") else value for value in values]
    for item, value in zip(boost, values, strict=True):
        if type(value) not in (int, float) and (
            isinstance(value, bool) or not isinstance(value, Real)
        ):
            raise InputTypeError(f"boost: the bonus of {item!r:.60} is {value!r:.60}, not a number")
        if not -MAX_BONUS <= value <= MAX_BONUS:
            raise InputError(f"boost: the bonus of {item!r:.60} is not within ±{MAX_BONUS:g}")
    return values


def _of_attribute(view: View, name: str, limit: int) -> tuple[BonusOf, BonusLayer]:
    attributes = view.contents.items.attributes
    if name not in attributes:
        known = ", ".join(attributes) or "none"
        raise InputError(f"boost: unknown attribute {name!r:.60}. This trie has: {known:.500}")
    if (column := attributes[name]).kind not in ("integer", "number", "null"):
        raise InputTypeError(f"boost: {name} holds {DESCRIPTIONS[column.kind]}, not numbers")
    layer = view.cache.get(("boost", name, limit), lambda: _of_all_nodes(view, name, limit))
    return column.values.__getitem__, layer


def _of_all_nodes(view: View, name: str, limit: int) -> tuple[BonusLayer, int]:
    (nodes, items), kept = view.contents[:2], view.selection.kept
    values = items.attributes[name].values.astype(np.float64)
    if not -MAX_BONUS <= values.min() <= values.max() <= MAX_BONUS:
        raise InputError(f"boost: {name} has a value that is not within ±{MAX_BONUS:g}")
    if kept is not None:
        values[~kept] = -math.inf
    own = np.full(len(nodes.tokens), -math.inf)
    layer = BonusLayer(own=own, below=np.empty(len(nodes.offsets) - 1))
    np.maximum.at(layer.own, items.nodes, values)
    BonusTable(nodes.walker, layer, BonusLayer()).fill_below(layer.below, nodes.levels, limit)
    return layer, layer.own.nbytes + layer.below.nbytes


def _along(
    view: View, touched: Array, bonus_of: BonusOf, limit: int, shared: BonusLayer
) -> BonusLayer:
    """The layer of the nodes on the paths of the `touched` items, which lies on `shared`."""
    nodes, items = view.contents[:2]
    levels = [distinct(items.nodes[touched])]
    while len(levels[-1]) and levels[-1][-1]:
        levels.append(nodes.parents(levels[-1]).clip(min=0))
    path = distinct(*levels).astype(np.int32)
    layer = BonusLayer(path, np.full(len(path), -math.inf), np.empty(len(path)))
    sharing = items.at(path[ends := np.flatnonzero(nodes.walker.reach_at(path.astype(int)) == 0)])
    values = np.where(view.selection.shows(sharing.values), bonus_of(sharing.values), -math.inf)
    np.maximum.at(layer.own, ends.repeat(sharing.lengths), values)
    BonusTable(nodes.walker, layer, shared).fill_below(layer.below, nodes.levels, limit)
    return layer
