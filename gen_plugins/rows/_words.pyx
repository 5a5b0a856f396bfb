# cython: boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""The loops over an attribute's strings. String `i` is `text[starts[i]:starts[i + 1]]`."""

from libc.math cimport NAN
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcmp

import numpy as np

cdef enum:
    DAYS_TO_1970 = 719468  # From 1 March of the year 0.


cdef inline int64_t compare(const uint8_t* one, int64_t length, const uint8_t* other,
                            int64_t other_length) noexcept nogil:
    cdef int order = memcmp(one, other, min(length, other_length)) if length and other_length else 0
    return order if order else length - other_length


def search_words(const uint8_t[::1] text, const int64_t[::1] starts,
                 const uint8_t[::1] wanted, const int64_t[::1] wanted_starts):
    """For each wanted string: how many of the sorted strings precede it, and whether it is one."""
    arrays = np.zeros(wanted_starts.shape[0] - 1, np.int64), np.zeros(len(wanted_starts) - 1, bool)
    cdef int64_t[::1] below = arrays[0]
    cdef uint8_t[::1] found = arrays[1].view(np.uint8)
    cdef Py_ssize_t length = starts.shape[0] - 1, half, i, at
    cdef int64_t order
    with nogil:
        while length > 0:  # All searches advance together, so that their cache misses overlap.
            half = (length + 1) >> 1
            for i in range(below.shape[0]):
                at = below[i] + half - 1
                order = compare(&text[starts[at]], starts[at + 1] - starts[at],
                                &wanted[wanted_starts[i]], wanted_starts[i + 1] - wanted_starts[i])
                below[i] += half * (order < 0)
                found[i] |= order == 0
            length -= half
    return arrays


cdef struct Cursor:
    const uint8_t* at
    const uint8_t* end
    bint failed


cdef inline bint skip(Cursor* text, char wanted) noexcept nogil:
    """Steps over a character, if it comes next."""
    cdef bint is_next = text.at < text.end and text.at[0] == wanted
    text.at += is_next
    return is_next


cdef inline bint has_digit(Cursor* text) noexcept nogil:
    return text.at < text.end and c'0' <= text.at[0] <= c'9'


cdef inline int field(Cursor* text, int digits, int low, int high) noexcept nogil:
    """Reads a number of so many digits, and fails unless it lies from `low` to `high`."""
    cdef int value = 0
    while digits and has_digit(text):
        value, digits = 10 * value + text.at[0] - c'0', digits - 1
        text.at += 1
    text.failed |= digits > 0 or not low <= value <= high
    return value


cdef inline int64_t read_date(Cursor* text) noexcept nogil:
    """Reads a date, and returns its days since 1970."""
    cdef int year = field(text, 4, 1, 9999), month, day
    cdef bint is_leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    text.failed |= not skip(text, c'-')
    month = field(text, 2, 1, 12)
    text.failed |= not skip(text, c'-')
    day = field(text, 2, 1, 28 + is_leap if month == 2 else 30 + (month + month // 8) % 2)
    # In a year that begins with March, the leap day is last, and any five months have 153 days.
    year, month = year - (month < 3), (month + 9) % 12
    day += 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5
    return day - 1 - DAYS_TO_1970


cdef inline int read_offset(Cursor* text) noexcept nogil:
    """Reads a zone such as Z, +09, -0500 or +05:30, if there is one, and returns its seconds."""
    cdef int sign = 1 if skip(text, c'+') else -1 if skip(text, c'-') else 0, seconds, unit = 60
    if not sign:
        if not skip(text, c'Z'):
            skip(text, c'z')
        return 0
    seconds = 3600 * field(text, 2, 0, 23)
    while unit and (skip(text, c':') or has_digit(text)):
        seconds, unit = seconds + unit * field(text, 2, 0, 59), unit // 60
    return sign * seconds


def parse_instants(const uint8_t[::1] text, const int64_t[::1] starts):
    """complex128 [strings]: the moment that each names in ISO 8601, or NaN. See `Words.instants`."""
    result = np.empty((starts.shape[0] - 1, 2))
    cdef double[:, ::1] parts = result
    cdef Cursor cursor
    cdef Py_ssize_t i
    cdef int64_t seconds
    cdef double fraction, scale
    with nogil:
        for i in range(parts.shape[0]):
            cursor.at, cursor.end, cursor.failed = &text[starts[i]], &text[starts[i + 1]], False
            seconds, fraction, scale = 86400 * read_date(&cursor), 0, 1
            if skip(&cursor, c'T') or skip(&cursor, c't') or skip(&cursor, c' '):
                seconds += 3600 * field(&cursor, 2, 0, 23)
                cursor.failed |= not skip(&cursor, c':')
                seconds += 60 * field(&cursor, 2, 0, 59)
                if skip(&cursor, c':'):
                    seconds += field(&cursor, 2, 0, 59)
                if skip(&cursor, c'.') or skip(&cursor, c','):
                    cursor.failed |= not has_digit(&cursor)
                    while has_digit(&cursor):
                        if scale < 1e15:  # A double holds no more digits exactly.
                            fraction, scale = 10 * fraction + cursor.at[0] - c'0', 10 * scale
                        cursor.at += 1
                skip(&cursor, c' ')
                seconds -= read_offset(&cursor)
            if cursor.failed or cursor.at != cursor.end:
                parts[i, 0], parts[i, 1] = NAN, 0
            else:
                parts[i, 0], parts[i, 1] = seconds, fraction / scale
    return result.view(complex)[:, 0]
