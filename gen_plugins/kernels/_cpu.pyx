# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Masks a whole batch in one call, without the GIL. The compiler vectorises the fills."""

from libc.stdint cimport int16_t, int32_t, int64_t, uint32_t

import numpy as np

from gen_plugins.trie._walk cimport Walker

ctypedef fused bits_t:
    int16_t
    int32_t

cdef uint32_t BIT[32]
for _place in range(32):
    BIT[_place] = 1 << _place


cdef inline void fill(bits_t* values, Py_ssize_t count, bits_t value) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        values[i] = value


cdef inline void blend(bits_t* values, Py_ssize_t count, uint32_t word, bits_t value) noexcept nogil:
    cdef Py_ssize_t i
    cdef bits_t banned
    for i in range(count):
        banned = -<bits_t>((word & BIT[i]) == 0)
        values[i] = (values[i] & ~banned) | (value & banned)


def apply_bitmask(bits_t[:, :] logits, const int32_t[:, ::1] bitmask, const int64_t[::1] rows,
                  int32_t minus_infinity):
    cdef Py_ssize_t columns = logits.shape[1], row, i, at
    cdef Py_ssize_t words = min(bitmask.shape[1], columns // 32), run
    cdef bits_t* values
    cdef bits_t banned = minus_infinity
    with nogil:
        for i in range(rows.shape[0]):
            row = rows[i]
            if not 0 <= row < min(logits.shape[0], bitmask.shape[0]):
                continue
            values, run = &logits[row, 0], 0  # `run` is where the current run of zero words began.
            for at in range(words):
                if bitmask[row, at]:
                    fill(values + 32 * run, 32 * (at - run), banned)
                    run = at + 1
                    if bitmask[row, at] != -1:
                        blend(values + 32 * at, 32, bitmask[row, at], banned)
            if words < bitmask.shape[1]:
                fill(values + 32 * run, 32 * (words - run), banned)
                blend(values + 32 * words, columns - 32 * words, bitmask[row, words], banned)
            else:
                fill(values + 32 * run, columns - 32 * run, banned)


def mask_rows(bits_t[:, :] logits, Walker walker not None, const int64_t[:, :] tokens,
              const int64_t[:] lengths, const int64_t[::1] eos, const int64_t[::1] rows,
              int32_t minus_infinity):
    """Set the allowed logits aside, fill the row, and put them back."""
    cdef Py_ssize_t columns = logits.shape[1], i, at, node, count, overruled = 0
    cdef int32_t[:, ::1] scratch = np.empty((2, columns + eos.shape[0]), np.int32)
    cdef int32_t* allowed = &scratch[0, 0]
    cdef int32_t* saved = &scratch[1, 0]
    cdef bits_t* values
    cdef bint stuck
    with nogil:
        for i in range(rows.shape[0]):
            if not 0 <= rows[i] < logits.shape[0]:
                continue
            node = 0 if 0 <= lengths[i] <= tokens.shape[1] else -1
            for at in range(lengths[i] if node == 0 else 0):
                node = walker.child_of(node, tokens[i, at])
            count = walker.open_tokens(node, allowed, columns)
            for at in range(eos.shape[0] if walker.may_end(node) else 0):
                allowed[count] = eos[at]
                count += 0 <= eos[at] < columns
            values, stuck = &logits[rows[i], 0], True
            for at in range(count):
                saved[at] = values[allowed[at]]
                stuck &= saved[at] == minus_infinity
            fill(values, columns, <bits_t>minus_infinity)
            for at in range(count):
                values[allowed[at]] = 0 if stuck else saved[at]
            overruled += stuck
    return overruled
