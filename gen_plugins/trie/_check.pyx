# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The loops of the structure check, without branches so that they keep up with the read."""

from libc.stdint cimport int32_t, uint8_t, uint16_t, uint32_t

cdef enum:
    BLOCK = 1024


def all_within(const int32_t[::1] values, int32_t low, int32_t high):
    """Whether `low <= value <= high` throughout."""
    cdef uint32_t span = <uint32_t>high - <uint32_t>low, outside = high < low
    cdef Py_ssize_t i
    with nogil:
        for i in range(values.shape[0]):
            outside |= <uint32_t>values[i] - <uint32_t>low > span
    return not outside


def ascends(const int32_t[::1] values):
    """Whether no value is below the one before."""
    cdef uint32_t descends = 0
    cdef Py_ssize_t i
    with nogil:
        for i in range(1, values.shape[0]):
            descends |= values[i] < values[i - 1]
    return not descends


def children_are_sorted(const int32_t[::1] tokens, const int32_t[::1] offsets,
                        int32_t low, int32_t high):
    """Whether tokens lie from `low` to `high`, and fail to rise only at a first child.

    The offsets must have passed their own check.
    """
    cdef uint8_t falls[BLOCK]
    cdef uint8_t astray = 0
    cdef uint32_t outside = high < low, span = <uint32_t>high - <uint32_t>low
    cdef Py_ssize_t start = 1, node = 0, count, i
    cdef const int32_t* block
    cdef const int32_t* firsts = &offsets[0]  # The last is the number of tokens.
    with nogil:
        while start < tokens.shape[0]:
            block, count = &tokens[start], min(BLOCK, tokens.shape[0] - start)
            for i in range(count):
                falls[i] = block[i] <= block[i - 1]
                outside |= <uint32_t>block[i] - <uint32_t>low > span
            while firsts[node] < start + count:
                falls[firsts[node] - start] = 0
                node += 1
            for i in range(count):
                astray |= falls[i]
            start += count
    return not (astray | outside)


def reach_is_right(const int32_t[::1] offsets, const uint16_t[::1] reach, Py_ssize_t last_parents):
    """Whether each node is an end, or one further from an end than its nearest child.

    The nodes from `last_parents` on have only leaves for children.
    """
    cdef uint32_t wrong = reach[0] == 0, nearest
    cdef Py_ssize_t node, child
    with nogil:
        for node in range(last_parents):
            nearest = 0xFFFF
            for child in range(offsets[node], offsets[node + 1]):
                nearest = min(nearest, reach[child])
            wrong |= (reach[node] != 0) & (reach[node] != nearest + 1)
        for node in range(last_parents, reach.shape[0]):
            wrong |= reach[node] > (offsets[node] < offsets[node + 1])
    return not wrong
