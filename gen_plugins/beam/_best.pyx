# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Picks the best keys of each owner in one pass, with a heap of its best so far."""

from libc.stdint cimport int64_t, uint8_t

import numpy as np


cdef inline bint is_worse(const double* keys, int64_t one, int64_t other) noexcept nogil:
    return keys[one] < keys[other] or (keys[one] == keys[other] and one > other)


cdef inline void sink(const double* keys, int64_t* heap, Py_ssize_t size, Py_ssize_t at) noexcept nogil:
    """The worst stands first."""
    cdef int64_t moving = heap[at]
    cdef Py_ssize_t child
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += child + 1 < size and is_worse(keys, heap[child + 1], heap[child])
        if not is_worse(keys, heap[child], moving):
            break
        heap[at], at = heap[child], child
    heap[at] = moving


def best(const double[::1] keys, const int64_t[::1] owners, const uint8_t[::1] wanted,
         const int64_t[::1] limits):
    """`Ops.best`, for NumPy's arrays."""
    cdef Py_ssize_t count = keys.shape[0], place, found = 0, size = 0, limit = 0, at
    cdef int64_t owner = -1
    if not count == owners.shape[0] == wanted.shape[0]:
        raise ValueError("each key needs its owner and its flag")
    if count and not 0 <= owners[0] <= owners[count - 1] < limits.shape[0]:
        raise ValueError("each owner needs its limit")
    result = np.empty(count + 1, np.int64)
    cdef int64_t[::1] chosen = result
    with nogil:
        for place in range(count):
            if not wanted[place]:
                continue
            if owners[place] != owner:
                owner, found, size = owners[place], found + size, 0
                limit = limits[owner]
            if size < limit:
                chosen[found + size] = place
                size += 1
                for at in range(size // 2 - 1 if size == limit else -1, -1, -1):
                    sink(&keys[0], &chosen[found], size, at)
            elif keys[place] > keys[chosen[found]]:
                chosen[found] = place
                sink(&keys[0], &chosen[found], size, 0)
    return result[: found + size]
