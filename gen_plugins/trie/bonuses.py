"""Boosts as numbers on nodes: the bonus of the item that ends at each, and the largest below it."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.rows.arrays import Array, distinct
from gen_plugins.rows.attributes import DESCRIPTIONS
from gen_plugins.rows.ids import as_ids
from gen_plugins.trie import _bonuses
from gen_plugins.trie.trie import Trie, view_of
from gen_plugins.trie.view import View

MAX_BONUS = 1e9
Boost = Mapping[Any, float] | str  # Bonuses by item id, or the name of an attribute.
_NONE: Array = np.empty(0)


class Bonuses(NamedTuple):
    """For each node, the bonus of the item that ends there (`own`) and the largest `below` it.

    A sequence that items share takes the largest of theirs. Items that a filter hides do not count.
    """

    # For some sorted nodes: the paths of the boosted items, or of those that were excluded.
    nodes: Array
    own: Array
    below: Array
    # For all other nodes, where the boost is an attribute. Otherwise these are empty, and mean 0.
    wide_own: Array = _NONE
    wide_below: Array = _NONE

    def table(self, trie: Trie) -> _bonuses.BonusTable:
        """The same arrays, in the form that compiled code reads."""
        return _bonuses.BonusTable(view_of(trie).contents.nodes.walker, *self)


def bonuses_of(trie: Trie, boost: Any, limit: int | None) -> Bonuses | None:
    """Turn a `boost` into bonuses on nodes. Items of over `limit` tokens do not count."""
    if boost is None:
        return None
    view, limit = view_of(trie), min(limit or trie.max_length, trie.max_length)
    if isinstance(boost, str):
        return _of_attribute(view, boost, limit)
    if not isinstance(boost, Mapping):
        raise InputTypeError(
            f"boost must map item ids to numbers, or name an attribute, not {boost!r:.60}"
        )
    if not boost:
        return None
    named = view.named(as_ids(list(boost), "boost"))
    numbers = dict(zip(map(str, boost), _checked_numbers(boost), strict=True))
    values = np.array([numbers[str(each)] for each in view.contents.items.id_list(named)], float)

    def bonus_of(wanted: Array) -> Array:
        at = np.searchsorted(named, wanted).clip(max=len(named) - 1)
        return np.where(named[at] == wanted, values[at], 0)

    return _along(view, named, bonus_of, limit, _NONE, _NONE) if len(named) else None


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


def _of_attribute(view: View, name: str, limit: int) -> Bonuses:
    attributes = view.contents.items.attributes
    if name not in attributes:
        known = ", ".join(attributes) or "none"
        raise InputError(f"boost: unknown attribute {name!r:.60}. This trie has: {known:.500}")
    column, wide = attributes[name], view.wide
    if column.kind not in ("integer", "number", "null"):
        raise InputTypeError(f"boost: {name} holds {DESCRIPTIONS[column.kind]}, not numbers")
    # What a request excludes is left to a few nodes, so that all requests share the wide arrays.
    own, below = wide.cache.get(("boost", name, limit), lambda: _of_all_nodes(wide, name, limit))
    return _along(view, view.selection.excluded, column.values.__getitem__, limit, own, below)


def _of_all_nodes(view: View, name: str, limit: int) -> tuple[tuple[Array, Array], int]:
    (nodes, items, _), kept = view.contents, view.selection.kept
    values = items.attributes[name].values.astype(np.float64)
    if not -MAX_BONUS <= values.min() <= values.max() <= MAX_BONUS:
        raise InputError(f"boost: {name} has a value that is not within ±{MAX_BONUS:g}")
    if kept is not None:
        values[~kept] = -math.inf
    own, below = np.full(len(nodes.tokens), -math.inf), np.empty(len(nodes.offsets) - 1)
    np.maximum.at(own, items.nodes, values)
    _bonuses.fill_below(nodes.walker, None, nodes.levels, limit, own, below, _NONE, _NONE)
    return (own, below), own.nbytes + below.nbytes


def _along(
    view: View, touched: Array, bonus_of: Any, limit: int, wide_own: Array, wide_below: Array
) -> Bonuses:
    """Works out the nodes on the paths of the `touched` items."""
    nodes, items, _ = view.contents
    levels = [ends := distinct(items.nodes[touched])]
    while len(levels[-1]) and levels[-1][-1]:
        levels.append(nodes.parents(levels[-1]).clip(min=0))
    path = distinct(*levels).astype(np.int32)
    own = wide_own[path] if len(wide_own) else np.zeros(len(path))
    sharing = items.at(ends)
    values = np.where(view.selection.shows(sharing.values), bonus_of(sharing.values), -math.inf)
    at_ends = np.full(len(ends), -math.inf)
    np.maximum.at(at_ends, np.repeat(np.arange(len(ends)), sharing.lengths), values)
    own[np.searchsorted(path, ends)], below = at_ends, np.empty(len(path))
    _bonuses.fill_below(nodes.walker, path, nodes.levels, limit, own, below, wide_own, wide_below)
    return Bonuses(path, own, below, wide_own, wide_below)
