"""Builds the arrays of a trie from checked sequences, one level at a time."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gen_plugins.errors import InputError
from gen_plugins.rows._rows import length_range
from gen_plugins.rows.arrays import Array, Ragged, distinct_tokens
from gen_plugins.rows.attributes import Attributes
from gen_plugins.rows.ids import Ids
from gen_plugins.rows.limits import MAX_NODES, check_item_count
from gen_plugins.trie._build import distances_to_ends, end_level, split_level
from gen_plugins.trie._packed import column_ranges, pack, split_packed_level
from gen_plugins.trie.items import Items, index_items
from gen_plugins.trie.nodes import Nodes

_KEY_BITS = 64


class _KeyBits(NamedTuple):
    """Where a level's token lies in a packed key."""

    shift: int
    bits: int
    low: int


def build(sequences: Ragged, ids: Ids | None, attributes: Attributes) -> tuple[Nodes, Items]:
    """Builds the nodes of some sequences, and the index of their items."""
    if not len(sequences):
        raise InputError("the catalog is empty: a trie needs at least one item")
    check_item_count(len(sequences))
    if ids is not None and len(ids) != len(sequences):
        raise InputError(f"there are {len(ids):,} item ids for {len(sequences):,} items")
    item_nodes, by_node = np.empty(len(sequences), np.int32), np.empty(len(sequences), np.int32)
    nodes = _build_nodes(sequences, item_nodes, by_node)
    return nodes, index_items(item_nodes, by_node, ids, attributes)


def _build_nodes(sequences: Ragged, item_nodes: Array, by_node: Array) -> Nodes:
    """Builds the nodes, and fills in the two arrays, both int32 [rows].

    `item_nodes` gets the node where each row ends, and `by_node` the rows sorted by that node.
    """
    rows = len(sequences)
    keys, spare = np.arange(rows, dtype=np.uint64), np.empty(rows, np.uint64)
    bounds, next_bounds = np.empty(rows + 1, np.int32), np.empty(rows + 1, np.int32)
    # Page faults are half of a build's time, so each level is written straight into the final
    # arrays. They have room for one node per token, and pages that are never touched cost nothing.
    room = min(len(sequences.values), MAX_NODES + rows) + 2
    tokens, offsets, ends = (np.empty(room, kind) for kind in (np.int32, np.int32, np.uint8))
    bounds[:2], tokens[0], offsets[0] = (0, rows), 0, 1
    first, count = 0, 1  # The nodes of this level.
    shortest, longest = length_range(sequences.starts)
    width = longest if shortest == longest else 0
    fields = _sort_packed(sequences.values.reshape(rows, width), keys) if width else None
    for depth in range(longest):
        level, labels, counts = bounds[: count + 1], tokens[first + count :], offsets[first + 1 :]
        if fields:
            children = split_packed_level(keys, *fields[depth], level, labels, counts, next_bounds)
            ends[first : first + count] = 0
        else:
            children = split_level(
                sequences.values,
                sequences.starts,
                width,
                depth,
                keys,
                spare,
                level,
                first,
                item_nodes,
                by_node[rows - bounds[count] :],
                labels,
                counts,
                ends[first:],
                next_bounds,
            )
        first, count, bounds, next_bounds = first + count, children, next_bounds, bounds
        if first + count > MAX_NODES:
            raise InputError(f"the catalog needs more than the limit of {MAX_NODES:,} trie nodes")
    if fields:
        keys &= (1 << fields[-1].shift) - 1  # Only the row numbers remain.
    end_level(keys, bounds[: count + 1], first, item_nodes, by_node[rows - bounds[count] :])
    del keys, spare, bounds, next_bounds
    tokens, offsets = tokens[: first + count], offsets[: first + 1]
    np.cumsum(offsets, out=offsets)
    reach = distances_to_ends(offsets, ends[:first])
    return Nodes(tokens, offsets, reach, distinct_tokens(tokens[1:]))


def _sort_packed(matrix: Array, keys: Array) -> list[_KeyBits] | None:
    """Packs each row of `matrix` (int32 [rows, width]) above its number in `keys`, and sorts those.

    Returns where each level's token lies in a key (uint64), or None if 64 bits are too few.
    """
    lows, highs = column_ranges(matrix)
    bits = [max(span, 1).bit_length() for span in (highs - lows).tolist()]
    *shifts, total = accumulate(reversed(bits), initial=(len(matrix) - 1).bit_length())
    if total > _KEY_BITS:
        return None
    shifts.reverse()
    pack(matrix, lows, np.array(shifts, np.uint8), keys)
    keys.sort()
    return list(map(_KeyBits, shifts, bits, lows.tolist()))
