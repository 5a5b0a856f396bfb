# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""A short cut for IDs of one length, where all of a row and its number fit in 64 bits.

One sort of those keys then orders every level, and no level has to fetch its tokens from all over
the input, which is most of the general build's time.
"""

from libc.stdint cimport int32_t, uint8_t, uint64_t

import numpy as np


def column_ranges(const int32_t[:, ::1] matrix):
    """The least and greatest of each column. NumPy is slow along this axis."""
    ranges = np.array([matrix[0], matrix[0]])
    cdef int32_t[::1] lows = ranges[0], highs = ranges[1]
    cdef Py_ssize_t row, column
    with nogil:
        for row in range(matrix.shape[0]):
            for column in range(matrix.shape[1]):
                if matrix[row, column] < lows[column]:
                    lows[column] = matrix[row, column]
                elif matrix[row, column] > highs[column]:
                    highs[column] = matrix[row, column]
    return ranges


def pack(const int32_t[:, ::1] matrix, const int32_t[::1] lows, const uint8_t[::1] shifts,
         uint64_t[::1] keys):
    """Add to each key its row's tokens, each less its column's low and at its column's shift."""
    cdef Py_ssize_t row, column
    cdef uint64_t key
    with nogil:
        for row in range(matrix.shape[0]):
            key = keys[row]
            for column in range(matrix.shape[1]):
                key |= <uint64_t>(matrix[row, column] - lows[column]) << shifts[column]
            keys[row] = key


def split_packed_level(
    const uint64_t[::1] keys,
    int shift,
    int bits,
    int32_t low,
    const int32_t[::1] bounds,
    int32_t[::1] labels,
    int32_t[::1] counts,
    int32_t[::1] next_bounds,
):
    """`split_level` for sorted keys, in which this level's token has `bits` bits at `shift`."""
    cdef Py_ssize_t group, i, before, children = 0
    cdef uint64_t label, last, mask = (1ULL << bits) - 1
    with nogil:
        for group in range(bounds.shape[0] - 1):
            before, last = children, mask + 1
            for i in range(bounds[group], bounds[group + 1]):
                label = keys[i] >> shift & mask
                labels[children] = low + label
                next_bounds[children] = i
                children += label != last
                last = label
            counts[group] = children - before
        next_bounds[children] = keys.shape[0]
    return children
