# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The loops that make one trie's arrays from another's: a wide filter, and a merge."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t
from libc.string cimport memcpy

import numpy as np

from gen_plugins.trie._walk cimport Walker, lower_bound

cdef enum:
    CLOSED = 0xFFFF

cdef uint16_t REACH_OF_BITS[256][8]  # For eight nodes: 0 where an item ends.
for _bits in range(256):
    for _place in range(8):
        REACH_OF_BITS[_bits][_place] = 0 if _bits >> _place & 1 else CLOSED


def reach_of_kept(const int32_t[::1] offsets, Py_ssize_t nodes, const int32_t[::1] item_nodes,
                  const uint8_t[::1] kept):
    """The reach of every node, leaves included, if only the kept items were there."""
    # Items are in no order of their nodes. A bit for each node keeps those writes in the cache.
    cdef uint8_t[::1] ends = np.zeros(nodes // 8 + 1, np.uint8)
    result = np.empty(nodes + 7, np.uint16)
    cdef uint16_t[::1] reach = result
    cdef Py_ssize_t inner = offsets.shape[0] - 1, item, node, child
    cdef uint16_t nearest
    if kept.shape[0] != item_nodes.shape[0]:
        raise ValueError("each item needs its flag")
    with nogil:
        for item in range(kept.shape[0]):
            node = item_nodes[item]
            ends[node >> 3] |= (kept[item] != 0) << (node & 7)
        for node in range(0, nodes, 8):
            memcpy(&reach[node], REACH_OF_BITS[ends[node >> 3]], 16)
        for node in range(inner - 1, -1, -1):
            # Most nodes have one or two children, and a loop's exit would be mispredicted.
            child = offsets[node]
            if child < offsets[node + 1]:
                nearest = min(reach[child], reach[offsets[node + 1] - 1])
                for child in range(child + 1, offsets[node + 1] - 1):
                    nearest = min(nearest, reach[child])
                reach[node] &= nearest + (nearest != CLOSED)
    return result[:nodes]


def match_nodes(Walker old not None, Walker new not None):
    """Finds where each node of `new` stands among those of `old`, whether open or closed.

    Returns int64 [new nodes], the first old node that does not come before each, and
    bool [new nodes], whether that old node has the same tokens.
    """
    arrays = np.zeros(new.tokens.shape[0], np.int64), np.ones(new.tokens.shape[0], bool)
    cdef int64_t[::1] places = arrays[0]
    cdef uint8_t[::1] found = arrays[1].view(np.uint8)
    cdef Py_ssize_t parent, child, at, end
    with nogil:
        for parent in range(new.inner):
            # The children of a parent that `old` lacks go before those of the node after it.
            at = old.offsets[min(places[parent], old.inner)]
            end = old.offsets[min(places[parent] + found[parent], old.inner)]
            for child in range(new.offsets[parent], new.offsets[parent + 1]):
                at = lower_bound(&old.tokens[0], at, end, new.tokens[child])
                places[child], found[child] = at, at < end and old.tokens[at] == new.tokens[child]
    return arrays
