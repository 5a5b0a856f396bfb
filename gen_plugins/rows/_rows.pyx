# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The loops over rows that NumPy has no fast way for."""

from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint64_t
from libc.stdio cimport sprintf
from libc.string cimport memcmp

import numpy as np


def pack_lists(list rows not None):
    """The values and starts of plain lists of plain ints, or None if there is anything else."""
    starts_array = np.zeros(len(rows) + 1, np.int64)
    cdef int64_t[::1] starts = starts_array
    cdef Py_ssize_t at = 0, number = 0
    for row in rows[: starts.shape[0] - 1]:
        if type(row) is not list:
            return None
        number += 1
        starts[number] = starts[number - 1] + len(<list>row)
    values_array = np.empty(starts[number], np.int64)
    cdef int64_t[::1] values = values_array
    cdef int overflow = 0
    for row in rows:
        # Making the array may have let another thread change the lists.
        if type(row) is not list or at + len(<list>row) > values.shape[0]:
            return None
        for token in <list>row:
            if type(token) is not int:
                return None
            values[at] = PyLong_AsLongLongAndOverflow(token, &overflow)
            at += 1
            if overflow:
                return None
    is_whole = at == values.shape[0] and number == starts.shape[0] - 1
    return (values_array, starts_array) if is_whole else None


def length_range(const int64_t[::1] starts):
    """The lengths of the shortest and the longest row, without an array of them all."""
    cdef int64_t shortest = INT64_MAX, longest = 0
    cdef Py_ssize_t i
    for i in range(1, starts.shape[0]):
        shortest = min(shortest, starts[i] - starts[i - 1])
        longest = max(longest, starts[i] - starts[i - 1])
    return shortest, longest


def hash_texts(const uint8_t[::1] text, const int64_t[::1] starts):
    """The 64-bit FNV-1a hash of each `text[starts[i]:starts[i + 1]]`."""
    result = np.empty(starts.shape[0] - 1, np.int64)
    cdef int64_t[::1] hashes = result
    cdef Py_ssize_t i, at
    cdef uint64_t value
    with nogil:
        for i in range(hashes.shape[0]):
            value = 0xCBF29CE484222325ULL
            for at in range(starts[i], starts[i + 1]):
                value = (value ^ text[at]) * 0x100000001B3ULL
            hashes[i] = <int64_t>value
    return result


def same_texts(one, const int64_t[::1] rows, other, const int64_t[::1] other_rows):
    """bool [rows]: whether each of these rows of one `Ragged` of bytes equals that of the other."""
    cdef const uint8_t[::1] text = one.values, other_text = other.values
    cdef const int64_t[::1] starts = one.starts, other_starts = other.starts
    cdef uint8_t[::1] same = np.empty(rows.shape[0], np.uint8)
    cdef Py_ssize_t i, at, other_at, length
    with nogil:
        for i in range(rows.shape[0]):
            at, other_at = starts[rows[i]], other_starts[other_rows[i]]
            length = starts[rows[i] + 1] - at
            same[i] = length == other_starts[other_rows[i] + 1] - other_at and not memcmp(
                &text[at], &other_text[other_at], length
            )
    return np.asarray(same).view(bool)


def spell_integers(const int64_t[::1] numbers, bint is_unsigned):
    """The bytes and the starts of each number in decimal."""
    cdef uint8_t[::1] text = np.empty(20 * numbers.shape[0] + 1, np.uint8)
    cdef int64_t[::1] starts = np.zeros(numbers.shape[0] + 1, np.int64)
    cdef const char* form = b"%llu" if is_unsigned else b"%lld"
    cdef Py_ssize_t i
    with nogil:
        for i in range(numbers.shape[0]):
            starts[i + 1] = starts[i] + sprintf(<char*>&text[starts[i]], form, <long long>numbers[i])
    return np.asarray(text)[: starts[numbers.shape[0]]].copy(), np.asarray(starts)


def read_integers(const uint8_t[::1] text, const int64_t[::1] starts):
    """int64 [rows]: the low 64 bits of each row, read in decimal. Other text gives any number."""
    cdef uint64_t[::1] numbers = np.zeros(starts.shape[0] - 1, np.uint64)
    cdef Py_ssize_t i, at
    cdef bint is_negative
    with nogil:
        for i in range(numbers.shape[0]):
            is_negative = starts[i] < starts[i + 1] and text[starts[i]] == c"-"
            for at in range(starts[i] + is_negative, starts[i + 1]):
                numbers[i] = 10 * numbers[i] + text[at] - c"0"
            numbers[i] = -numbers[i] if is_negative else numbers[i]
    return np.asarray(numbers).view(np.int64)


def mark_tokens(const int32_t[::1] tokens, uint8_t[::1] seen):
    """`seen[tokens] = 1`, without the 64-bit copy of `tokens` that NumPy would make."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(tokens.shape[0]):
            seen[tokens[i]] = 1
