# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The loops that make one trie's arrays from another's: a wide filter, and a merge."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t
from libc.string cimport memcpy

import numpy as np

from gen_plugins.trie._walk cimport Walker

cdef enum:
    CLOSED = 0xFFFF
    IN_FIRST = 1
    IN_SECOND = 2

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


def merge_nodes(Walker first not None, Walker second not None):
    """The union of the open nodes of two tries, level by level.

    Returns its tokens, its offsets and ends (for all nodes, leaves included), and the new number of
    each node of either trie, or -1.
    """
    cdef Py_ssize_t most = first.tokens.shape[0] + second.tokens.shape[0]
    arrays = (
        np.empty(most, np.int32), np.empty(most + 1, np.int32), np.empty(most, np.uint8),
        np.full(first.tokens.shape[0], -1, np.int32), np.full(second.tokens.shape[0], -1, np.int32),
    )
    cdef int32_t[::1] tokens = arrays[0], offsets = arrays[1]
    cdef int32_t[::1] of_first = arrays[3], of_second = arrays[4]
    cdef uint8_t[::1] ends = arrays[2], sides = np.empty(most, np.uint8)
    cdef const uint16_t[::1] reach_a = first.all_reach(), reach_b = second.all_reach()
    cdef Py_ssize_t node = 0, count = 1, a = 0, b = 0, i, i_end, j, j_end
    cdef int64_t token_a, token_b, token
    tokens[0], sides[0], ends[0], of_first[0], of_second[0] = 0, IN_FIRST | IN_SECOND, 0, 0, 0
    with nogil:
        while node < count:
            # Both tries keep their order, so each node's origins are the next that were taken.
            i = i_end = j = j_end = 0
            if sides[node] & IN_FIRST:
                while of_first[a] != node:
                    a += 1
                if a + 1 < first.offsets.shape[0]:
                    i, i_end = first.offsets[a], first.offsets[a + 1]
            if sides[node] & IN_SECOND:
                while of_second[b] != node:
                    b += 1
                if b + 1 < second.offsets.shape[0]:
                    j, j_end = second.offsets[b], second.offsets[b + 1]
            offsets[node] = count
            while i < i_end or j < j_end:
                token_a = first.tokens[i] if i < i_end else 1LL << 32
                token_b = second.tokens[j] if j < j_end else 1LL << 32
                token, sides[count], ends[count] = min(token_a, token_b), 0, 0
                if token_a == token:
                    if reach_a[i] != CLOSED:
                        of_first[i], sides[count], ends[count] = count, IN_FIRST, reach_a[i] == 0
                    i += 1
                if token_b == token:
                    if reach_b[j] != CLOSED:
                        of_second[j] = count
                        sides[count] |= IN_SECOND
                        ends[count] |= reach_b[j] == 0
                    j += 1
                tokens[count] = token
                count += sides[count] != 0
            node += 1
        offsets[count] = count
    return arrays[0][:count], arrays[1][: count + 1], arrays[2][:count], arrays[3], arrays[4]
