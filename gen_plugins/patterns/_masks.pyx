# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Allows more tokens in a row of a bitmask. With `clear`, the row is emptied first."""

from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.string cimport memcpy, memset


cdef uint32_t* row_of(int32_t[:, ::1] bitmask, Py_ssize_t row, bint clear) except NULL:
    if not 0 <= row < bitmask.shape[0]:
        raise IndexError(f"no bitmask row {row}")
    if clear:
        memset(&bitmask[row, 0], 0, 4 * bitmask.shape[1])
    return <uint32_t*>&bitmask[row, 0]


def fill_tokens(int32_t[:, ::1] bitmask not None, Py_ssize_t row, tuple tokens, bint clear):
    cdef uint32_t* out = row_of(bitmask, row, clear)
    cdef int64_t token
    for token in tokens:
        if 0 <= token < 32 * bitmask.shape[1]:
            out[token >> 5] |= 1U << (token & 31)


cdef class TokenMask:
    """A set of tokens, as one row of a bitmask. It holds the buffer, which is slow to get anew."""

    cdef const int32_t[::1] words

    def __cinit__(self, words not None):
        self.words = words

    def any(self):
        cdef Py_ssize_t at
        for at in range(self.words.shape[0]):
            if self.words[at]:
                return True
        return False

    def fill(self, int32_t[:, ::1] bitmask not None, Py_ssize_t row, tuple but, bint clear):
        """Allow these tokens in a row of `bitmask`, and then ban those in `but`."""
        cdef uint32_t* out = row_of(bitmask, row, False)
        cdef const int32_t* given = &self.words[0]
        cdef Py_ssize_t at, count = min(self.words.shape[0], bitmask.shape[1])
        cdef int64_t token
        if clear:
            memcpy(out, given, 4 * count)
            memset(out + count, 0, 4 * (bitmask.shape[1] - count))
        for at in range(0 if clear else count):
            out[at] |= given[at]
        for token in but:
            if 0 <= token < 32 * bitmask.shape[1]:
                out[token >> 5] &= ~(1U << (token & 31))
