"""Builds the arrays of a trie from checked sequences, one level at a time."""

import numpy as np

from gen_plugins.errors import InputError
from gen_plugins.trie._build import distances_to_ends, end_level, mark_tokens, split_level
from gen_plugins.trie.arrays import Array, Ragged, distinct
from gen_plugins.trie.ids import Ids
from gen_plugins.trie.items import Items, index_items
from gen_plugins.trie.limits import MAX_NODES, check_item_count
from gen_plugins.trie.nodes import Nodes

_DENSE_VOCABULARY = 2**24  # Up to this id, a table of flags finds the distinct tokens.


def build(sequences: Ragged, ids: Ids | None) -> tuple[Nodes, Items]:
    if not len(sequences):
        raise InputError("the catalog is empty: a trie needs at least one item")
    check_item_count(len(sequences))
    if ids is not None and len(ids) != len(sequences):
        raise InputError(f"there are {len(ids):,} item ids for {len(sequences):,} items")
    item_nodes, by_node = np.empty(len(sequences), np.int32), np.empty(len(sequences), np.int32)
    nodes = _build_nodes(sequences, item_nodes, by_node)
    return nodes, index_items(item_nodes, by_node, ids)


def _build_nodes(sequences: Ragged, item_nodes: Array, by_node: Array) -> Nodes:
    """Also fills in where each row ends, and the rows in that order."""
    rows = len(sequences)
    keys, spare = np.arange(rows, dtype=np.uint64), np.empty(rows, np.uint64)
    bounds = np.array([0, rows], np.int32)
    labels, counts, ends = [np.zeros(1, np.int32)], [np.ones(1, np.int32)], []
    first, longest = 0, int(sequences.lengths.max())
    width = longest if longest * rows == len(sequences.values) else 0
    for depth in range(longest):
        level_labels, level_counts, level_ends, bounds = split_level(
            sequences.values,
            sequences.starts,
            width,
            depth,
            keys,
            spare,
            bounds,
            first,
            item_nodes,
            by_node[rows - bounds[-1] :],
        )
        labels.append(level_labels)
        counts.append(level_counts)
        ends.append(level_ends)
        first += len(level_counts)
        if first + len(level_labels) > MAX_NODES:
            raise InputError(f"the catalog needs more than the limit of {MAX_NODES:,} trie nodes")
    end_level(keys, bounds, first, item_nodes, by_node[rows - bounds[-1] :])
    del keys, spare, bounds
    tokens, offsets = np.concatenate(labels), np.concatenate(counts)
    np.cumsum(offsets, out=offsets)
    reach = distances_to_ends(offsets, np.concatenate(ends))
    return Nodes(tokens, offsets, reach, distinct_tokens(tokens[1:]))


def distinct_tokens(tokens: Array) -> Array:
    highest = int(tokens.max())
    if highest > _DENSE_VOCABULARY:
        return distinct(tokens)
    seen = np.zeros(highest + 1, np.uint8)
    mark_tokens(tokens, seen)
    return np.flatnonzero(seen.view(bool)).astype(np.int32)
