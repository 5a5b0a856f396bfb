"""Merges one trie into another without sorting either again."""

from dataclasses import replace

import numpy as np

from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array, distinct_tokens
from gen_plugins.rows.attributes import Attribute, check_names
from gen_plugins.rows.ids import Ids
from gen_plugins.rows.limits import MAX_NODES, check_item_count
from gen_plugins.trie._build import distances_to_ends
from gen_plugins.trie._derive import merge_nodes
from gen_plugins.trie._walk import search_sorted
from gen_plugins.trie.items import Items, index_items
from gen_plugins.trie.nodes import Nodes
from gen_plugins.trie.view import View


def merge(old: View, new_nodes: Nodes, new_items: Items) -> tuple[Nodes, Items]:
    """The old items whose ids are not among the new, then all the new ones."""
    new_ids = new_items.ids_of(np.arange(len(new_items)))
    replaced = old.named(new_ids)
    if len(replaced) == old.count:
        kept = np.zeros(len(old.contents.items), bool)
        attributes = _joined_attributes(old.contents.items, kept, new_items)
        return new_nodes, replace(new_items, attributes=attributes)
    old = old.without(replaced)
    (nodes, items, _), kept = old.contents, old.mask()
    check_item_count(old.count + len(new_items))
    if len(nodes.tokens) + len(new_nodes.tokens) > MAX_NODES:
        raise InputError(f"the catalog needs more than the limit of {MAX_NODES:,} trie nodes")
    tokens, offsets, ends, of_old, of_new = merge_nodes(nodes.walker, new_nodes.walker)
    inner, end = 0, 1
    while end < len(tokens):
        inner, end = end, int(offsets[end])
    offsets = offsets[: inner + 1].copy()
    reach = distances_to_ends(offsets, ends[:inner])
    merged = Nodes(tokens, offsets, reach, distinct_tokens(tokens[1:]))

    numbers = np.cumsum(kept, dtype=np.int32)
    count = int(numbers[-1])
    numbers *= kept  # From 1, and 0 for an item that goes.
    item_nodes = np.concatenate([of_old.take(items.nodes[kept]), of_new.take(new_items.nodes)])

    def order(keys: Array, old: Array | None, new: Array | None) -> Array:
        """int32 [items]: all items sorted by `keys`, given each side sorted.

        None stands for a side that is already in the order of its numbers.
        """
        old = np.arange(count, dtype=np.int32) if old is None else _renumbered(old, numbers)
        new = count + (np.arange(len(new_items), dtype=np.int32) if new is None else new)
        if len(old) != count or item_nodes.min() < 1:
            raise InputError("the trie has a broken structure: its items and its nodes disagree")
        return np.insert(old, search_sorted(keys, old, keys[new].astype(np.int64), True), new)

    by_node = order(item_nodes, items.by_node, new_items.by_node)
    parts = items.ids_of(kept), new_ids
    ids = Ids.join(parts)
    attributes = _joined_attributes(items, kept, new_items)
    if any((part.text is None) != (ids.text is None) for part in parts):  # Ids became text.
        return merged, index_items(item_nodes, by_node, ids, attributes)
    by_id = order(ids.keys, items.by_id, new_items.by_id)
    return merged, Items(item_nodes, by_node, ids, by_id, attributes)


def _joined_attributes(old: Items, kept: Array, new: Items) -> dict[str, Attribute]:
    """The columns of the old items that are `kept` (bool [old items]), then of the new ones."""
    names = dict.fromkeys([*old.attributes, *new.attributes])
    check_names(names)
    joined = {}
    for name in names:
        first = (
            old.attributes[name].select(kept)
            if name in old.attributes
            else Attribute.of_nulls(int(np.count_nonzero(kept)))
        )
        second = new.attributes.get(name) or Attribute.of_nulls(len(new))
        joined[name] = Attribute.join(name, [first, second])
    return joined


def _renumbered(order: Array, numbers: Array) -> Array:
    """Drops the lost items from `order`. `numbers` [old items] has each new number plus 1, or 0."""
    if numbers[-1] == len(numbers):  # Nothing goes.
        return order
    order = numbers.take(order)
    order -= 1
    return order[order >= 0]
