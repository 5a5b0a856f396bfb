# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The loops of a build: a most-significant-token-first sort that emits nodes as it goes."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

import numpy as np

cdef extern from *:
    """
    #if defined(__GNUC__)
    #define prefetch(address) __builtin_prefetch(address)
    #else
    #define prefetch(address)
    #endif
    """
    void prefetch(const void* address) noexcept nogil

cdef enum:
    AHEAD = 24  # How many rows ahead memory is asked for.
    INSERTION_SORT_UP_TO = 40
    RADIX_BITS = 11


cdef inline void insertion_sort(uint64_t* keys, Py_ssize_t count) noexcept nogil:
    # Without branches: on a short run, mispredictions cost more than the extra comparisons.
    cdef Py_ssize_t i, j
    cdef uint64_t moving, other
    for i in range(1, count):
        moving = keys[i]
        for j in range(i):
            other = keys[j]
            keys[j] = min(moving, other)
            moving = max(moving, other)
        keys[i] = moving


cdef void radix_sort(uint64_t* keys, uint64_t* spare, Py_ssize_t count) noexcept nogil:
    """Stable, by the upper half of each key, and only over the range that occurs."""
    cdef uint32_t places[1 << RADIX_BITS]
    cdef uint32_t low = 0xFFFFFFFFU, high = 0, total, size, buckets
    cdef uint32_t digit_mask = (1 << RADIX_BITS) - 1
    cdef uint64_t* source = keys
    cdef uint64_t* target = spare
    cdef Py_ssize_t i
    cdef int shift = 0
    for i in range(count):
        low = min(low, <uint32_t>(keys[i] >> 32))
        high = max(high, <uint32_t>(keys[i] >> 32))
    while shift < 32 and (high - low) >> shift:
        buckets = min((high - low) >> shift, digit_mask) + 1
        memset(places, 0, buckets * sizeof(uint32_t))
        for i in range(count):
            places[(((source[i] >> 32) - low) >> shift) & digit_mask] += 1
        total = 0
        for i in range(buckets):
            size = places[i]
            places[i] = total
            total += size
        for i in range(count):
            size = (((source[i] >> 32) - low) >> shift) & digit_mask
            target[places[size]] = source[i]
            places[size] += 1
        source, target = target, source
        shift += RADIX_BITS
    if source != keys:
        memcpy(keys, source, count * sizeof(uint64_t))


def split_level(
    const int32_t[::1] tokens,
    const int64_t[::1] starts,
    Py_ssize_t width,
    Py_ssize_t depth,
    uint64_t[::1] keys,
    uint64_t[::1] spare,
    const int32_t[::1] bounds,
    int32_t first_node,
    int32_t[::1] item_nodes,
    int32_t[::1] ended_rows,
    int32_t[::1] labels,
    int32_t[::1] counts,
    uint8_t[::1] ends,
    int32_t[::1] next_bounds,
):
    """Split each node of one level into the rows that end there and its children, and count those.

    The low half of `keys[bounds[i]:bounds[i + 1]]` holds the rows under node `first_node + i`.
    Rows that go on are packed to the front of `keys`, for the next level. `width` is the length
    of every row, or 0 if they differ. It writes `counts` and `ends` for each node, and `labels` and
    `next_bounds` for each child: those two need room for one more than the rows that go on.
    """
    cdef Py_ssize_t groups = bounds.shape[0] - 1, rows = bounds[groups]
    cdef Py_ssize_t group, i, low, high, children = 0, before, kept = 0, ended = 0
    cdef int64_t at
    cdef uint64_t label, last
    cdef uint32_t row
    with nogil:
        # A loop of its own, so that the cache misses overlap. An end sorts first, as label 0.
        for i in range(rows):
            row = <uint32_t>keys[i]
            if width:
                prefetch(&tokens[<uint32_t>keys[min(i + AHEAD, rows - 1)] * width + depth])
                label = <uint64_t>tokens[row * width + depth] + 1
            else:
                prefetch(&starts[<uint32_t>keys[min(i + 2 * AHEAD, rows - 1)]])
                prefetch(&tokens[starts[<uint32_t>keys[min(i + AHEAD, rows - 1)]] + depth])
                at = starts[row] + depth
                label = <uint64_t>tokens[at] + 1 if at < starts[row + 1] else 0
            keys[i] = label << 32 | row
        for group in range(groups):
            low, high = bounds[group], bounds[group + 1]
            if high - low <= INSERTION_SORT_UP_TO:
                insertion_sort(&keys[low], high - low)
            else:
                radix_sort(&keys[low], &spare[0], high - low)
            ends[group] = keys[low] >> 32 == 0
            while low < high and keys[low] >> 32 == 0:
                item_nodes[<uint32_t>keys[low]] = first_node + group
                ended_rows[ended] = <uint32_t>keys[low]
                ended += 1
                low += 1
            before, last = children, 0
            for i in range(low, high):
                label = keys[i] >> 32
                labels[children] = label - 1
                next_bounds[children] = kept
                children += label != last
                last = label
                keys[kept] = keys[i]
                kept += 1
            counts[group] = children - before
        next_bounds[children] = kept
    return children


def end_level(
    const uint64_t[::1] keys,
    const int32_t[::1] bounds,
    int32_t first_node,
    int32_t[::1] item_nodes,
    int32_t[::1] ended_rows,
):
    """`split_level` for the deepest level, where every row ends."""
    cdef Py_ssize_t group, i, last = bounds[bounds.shape[0] - 1] - 1
    with nogil:
        for group in range(bounds.shape[0] - 1):
            for i in range(bounds[group], bounds[group + 1]):
                prefetch(&item_nodes[<uint32_t>keys[min(i + AHEAD, last)]])
                item_nodes[<uint32_t>keys[i]] = first_node + group
                ended_rows[i] = <uint32_t>keys[i]


def distances_to_ends(const int32_t[::1] offsets, const uint8_t[::1] ends):
    """For each node with offsets, the fewest further tokens that complete an item."""
    cdef Py_ssize_t inner = ends.shape[0], node, child
    result = np.empty(inner, np.uint16)
    cdef uint16_t[::1] reach = result
    cdef uint16_t nearest
    with nogil:
        for node in range(inner - 1, -1, -1):
            nearest = 0
            if offsets[node] < inner:
                nearest = 0xFFFE
                for child in range(offsets[node], offsets[node + 1]):
                    nearest = min(nearest, reach[child])
            reach[node] = 0 if ends[node] else nearest + 1
    return result
