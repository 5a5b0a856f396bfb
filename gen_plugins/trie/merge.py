"""Drops items from a trie and adds those of another, with no sort of the catalog.

Nodes, items and each attribute's words are all in an order that a change does not disturb. So each
takes one `Splice`, which is worked out from the change alone, and the arrays are then copied once.
The result is what a build of the same items gives.
"""

from dataclasses import replace

import numpy as np

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.rows._rows import mark_tokens
from gen_plugins.rows.arrays import Array, Ragged, distinct, distinct_tokens
from gen_plugins.rows.attributes import Attribute, Words, check_names, common_kind
from gen_plugins.rows.ids import Ids
from gen_plugins.rows.limits import MAX_NODES, check_item_count
from gen_plugins.trie._derive import match_nodes
from gen_plugins.trie._splice import BROKEN, accumulate
from gen_plugins.trie._walk import CLOSED, search_sorted
from gen_plugins.trie.items import Items, index_items
from gen_plugins.trie.nodes import Nodes
from gen_plugins.trie.splice import Splice

_NONE = np.empty(0, np.int32)
_EMPTY = Nodes(np.zeros(1, np.int32), np.ones(1, np.int32), np.full(1, CLOSED, np.uint16), _NONE)


def merge(
    nodes: Nodes, items: Items, dropped: Array, new: tuple[Nodes, Items] | None = None
) -> tuple[Nodes, Items]:
    """The arrays of the old items that are not dropped, followed by the new ones.

    Args:
        nodes: The old nodes, under a filter that already lacks `dropped`.
        items: All of the old items.
        dropped: int [n], their numbers, sorted. They include every item that has a new one's id.
        new: An unfiltered trie.
    """
    new_nodes, new_items = new or (_EMPTY, Items(_NONE, _NONE))
    check_item_count(len(items) - len(dropped) + len(new_items))
    of_items = Splice(len(items), dropped, np.full(len(new_items), len(items)))
    attributes = _attributes(items, new_items, of_items)
    if len(dropped) == len(items):
        return new_nodes, replace(new_items, attributes=attributes)
    places, found = match_nodes(nodes.walker, new_nodes.walker)
    merged, of_nodes, numbers = _nodes(nodes, new_nodes, places, found)

    item_nodes = of_items.kept(items.nodes, of_items.length)
    lost = of_nodes.renumbering.apply(item_nodes[: len(items) - len(dropped)])
    item_nodes[of_items.places] = numbers[new_items.nodes]
    if lost:
        raise InputError(BROKEN)
    last_before = (places + found - 1)[new_items.nodes[new_items.by_node]]
    before = search_sorted(items.nodes, items.by_node, last_before, True)
    by_node = _index(items.by_node, before, new_items.by_node, of_items)

    new_ids = new_items.ids_of(np.arange(len(new_items)))
    if (fitted := new_ids.like(items.ids_of(_NONE) if items.ids is None else items.ids)) is None:
        # The old form cannot hold the new ids, so all of them are converted and indexed again.
        ids = Ids.join([items.ids_of(np.delete(np.arange(len(items)), dropped)), new_ids])
        return merged, index_items(item_nodes, by_node, ids, attributes)
    return merged, Items(item_nodes, by_node, *_ids(items, new_items, fitted, of_items), attributes)


def _nodes(old: Nodes, new: Nodes, places: Array, found: Array) -> tuple[Nodes, Splice, Array]:
    """The open nodes of both tries, the change to the old, and the number that each new one gets.

    `places` and `found`, both [new nodes], are from `match_nodes`.
    """
    removed, added = np.setdiff1d(old.closed(), places[found], True), np.flatnonzero(~found)
    splice = Splice(len(old.tokens), removed, places[added])
    if splice.length > MAX_NODES:
        raise InputError(f"the catalog needs more than the limit of {MAX_NODES:,} trie nodes")
    numbers = splice.moved(places)
    numbers[added] = splice.places
    tokens = splice.apply(old.tokens, new.tokens[added])

    sizes = np.zeros(max(len(old.levels), len(new.levels)) - 1, np.int64)  # Of each level.
    sizes[: len(old.levels) - 1] += np.diff(old.levels - np.searchsorted(removed, old.levels))
    sizes[: len(new.levels) - 1] += np.diff(np.searchsorted(added, new.levels))
    inner = splice.length - int(sizes[sizes > 0][-1])

    def are_inner(nodes: Array) -> Array:
        return (nodes >= 0) & (nodes < inner)

    offsets, losers = splice.kept_lengths(old.offsets, inner), splice.moved(old.parents(removed))
    np.subtract.at(offsets[1:], losers[are_inner(losers)], np.int32(1))
    np.add.at(offsets[1:], numbers[new.parents(added)], np.int32(1))
    offsets[0] = 1
    accumulate(offsets)

    reach, changed = splice.kept(old.reach, inner), splice.moved(old.changed)
    reach[changed[are_inner(changed)]] = old.changed_reach[are_inner(changed)]
    reach[splice.places[are_inner(splice.places)]] = CLOSED
    np.minimum.at(reach, numbers[are_inner(numbers)], new.walker.all_reach()[are_inner(numbers)])

    vocabulary = (
        distinct_tokens(tokens[1:]) if len(removed) else distinct(old.vocabulary, new.vocabulary)
    )
    return Nodes(tokens, offsets, reach, vocabulary), splice, numbers


def _index(old: Array | None, before: Array, new: Array, splice: Splice) -> Array:
    """int32 [items]: one index from two. Entry `i` of `new` goes before entry `before[i]` of `old`.

    An `old` of None is in the order of the items' numbers.
    """
    index = splice.renumbering.reorder(old, before, splice.places[new].astype(np.int32))
    if len(index) != splice.length:
        raise InputError(BROKEN)
    return index


def _ids(old: Items, new: Items, added: Ids, splice: Splice) -> tuple[Ids | None, Array | None]:
    """The ids and their index, or None for ids that are the items' numbers and need no storing.

    `added` are the new items' ids, in the form of the old ones.
    """
    order = np.lexsort((new.nodes, added.keys))
    if old.ids is None:
        loses_only_its_end = (splice.removed >= len(old) - len(splice.removed)).all()
        if loses_only_its_end and np.array_equal(added.keys, splice.places):
            return None, None
        ids = Ids(splice.apply_to_positions(added.keys))
        return ids, _index(None, added.keys[order].clip(0, len(old)), order, splice)
    keys, text = splice.apply(old.ids.keys, added.keys), None
    if old.ids.text is not None and added.text is not None:
        text = splice.apply_to_rows(old.ids.text, added.text)
    integers = splice.apply_to_optional(old.ids.integers, added.integers)
    ids = Ids(keys, old.ids.unsigned and bool(keys.min() < 0), text, integers)
    if ids.are_row_numbers():
        return None, None
    before = search_sorted(old.ids.keys, old.by_id, added.keys[order], True)
    return ids, _index(old.by_id, before, order, splice)


def _attributes(old: Items, new: Items, splice: Splice) -> dict[str, Attribute]:
    """Every attribute of either side, in the wider of its two kinds."""
    names = dict.fromkeys([*old.attributes, *new.attributes])
    check_names(names)
    columns = {}
    for name in names:
        sides = [
            side.attributes[name] if name in side.attributes else Attribute.of_nulls(len(side))
            for side in (old, new)
        ]
        try:
            kind = common_kind(name, {side.kind for side in sides})
        except InputTypeError:
            if len(splice.removed) < len(old):
                raise
            columns[name] = sides[1]  # Every old item is replaced, so the type may change.
        else:
            columns[name] = _column(sides[0].widened(kind), sides[1].widened(kind), splice)
    return columns


def _column(old: Attribute, new: Attribute, splice: Splice) -> Attribute:
    """One column from two of the same kind."""
    nulls, starts = splice.apply_to_optional(old.nulls, new.nulls), None
    if old.starts is None or new.starts is None:
        values = splice.apply(old.values, new.values)
    else:
        lists = splice.apply_to_rows(Ragged(old.values, old.starts), Ragged(new.values, new.starts))
        values, starts = lists.values, lists.starts
    words = None
    if old.words is not None and new.words is not None:
        words = _words(old.words, new.words, values, len(new.values), nulls, starts is not None)
    remainders = splice.apply_to_optional(old.remainders, new.remainders)
    return Attribute(old.kind, values, nulls, words, starts, remainders)


def _words(
    old: Words, new: Words, values: Array, added: int, nulls: Array | None, are_lists: bool
) -> Words:
    """The words that some item still has. `values` (int32) is renumbered to match, in place.

    The last `added` values are places among the new words, and the others among the old.
    """
    cut, nulls = len(values) - added, None if are_lists else nulls
    old_used, new_used = (
        _used(words, values[side], None if nulls is None else nulls[side])
        for words, side in ((old, slice(cut)), (new, slice(cut, None)))
    )
    places, found = old.search(new)
    old_used[places[found & new_used]] = True
    fresh = np.flatnonzero(new_used & ~found)
    splice = Splice(len(old), np.flatnonzero(~old_used), places[fresh])
    numbers = splice.moved(places)
    numbers[fresh] = splice.places
    if len(new):
        values[cut:] = numbers[values[cut:]]
    is_changed = len(fresh) or len(splice.removed)
    lost = splice.renumbering.apply(values[:cut]) if is_changed else 0
    if nulls is not None:
        values *= ~nulls
    if lost and values.min() < 0:
        raise InputError(BROKEN)
    return Words(splice.apply_to_rows(old.text, new.text.take(fresh))) if is_changed else old


def _used(words: Words, values: Array, nulls: Array | None) -> Array:
    """bool [words]: whether each is among `values`. A null's 0 does not count."""
    used = np.zeros(len(words) + 1, bool)
    mark_tokens(values, used.view(np.uint8))
    if nulls is not None:
        used[0] = ((values == 0) > nulls).any()
    return used[:-1]
