# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The loops of `splice.py`. A run is a stretch `firsts[i]:ends[i]` that moves to `targets[i]`."""

cimport cython
from libc.stdint cimport INT32_MIN, int32_t, int64_t, uint8_t, uint32_t
from libc.string cimport memcpy

import numpy as np

from gen_plugins.errors import InputError

ctypedef fused start_t:
    int32_t
    int64_t

cdef enum:
    BLOCKS_A_RUN = 32  # So about one number in 32 lies in a block that a change has cut.

BROKEN = "the trie has a broken structure: its arrays disagree"


def find_runs(int64_t size, const int64_t[::1] removed, const int64_t[::1] before):
    """The firsts, ends and targets of the runs that stay, and the place of each new entry."""
    runs = np.empty((3, removed.shape[0] + before.shape[0] + 1), np.int64)
    result = np.empty(before.shape[0], np.int64)
    cdef int64_t[::1] firsts = runs[0], ends = runs[1], targets = runs[2], places = result
    cdef Py_ssize_t gone = 0, added = 0, count = 0
    cdef int64_t at = 0, target = 0, stop
    with nogil:
        while True:
            stop = min(removed[gone], size) if gone < removed.shape[0] else size
            stop = min(before[added], stop) if added < before.shape[0] else stop
            if stop < at:
                break
            if stop > at:
                firsts[count], ends[count], targets[count] = at, stop, target
                count, target, at = count + 1, target + stop - at, stop
            if added < before.shape[0] and before[added] == stop:
                places[added] = target
                added, target = added + 1, target + 1
            elif gone < removed.shape[0]:
                gone, at = gone + 1, at + 1
            else:
                break
    if at != size or gone < removed.shape[0] or added < before.shape[0]:
        raise InputError(BROKEN)
    return (*runs[:, :count], result)


def copy_runs(source, out, const int64_t[::1] firsts, const int64_t[::1] ends,
              const int64_t[::1] targets):
    """Copies runs between two flat arrays of one type, as far as both reach."""
    cdef const uint8_t[::1] old = source.view(np.uint8)
    cdef uint8_t[::1] new = out.view(np.uint8)
    cdef int64_t width = out.itemsize, first, target, size
    cdef Py_ssize_t run
    with nogil:
        for run in range(firsts.shape[0]):
            first, target = firsts[run] * width, targets[run] * width
            size = min(min(ends[run] * width, old.shape[0]) - first, new.shape[0] - target)
            if size > 0:
                memcpy(&new[target], &old[first], size)


def copy_lengths(const start_t[::1] starts, start_t[::1] out, const int64_t[::1] firsts,
                 const int64_t[::1] ends, const int64_t[::1] targets):
    """`copy_runs` of `np.diff(starts)`, without making that array."""
    cdef Py_ssize_t run, i, first, target
    with nogil:
        for run in range(firsts.shape[0]):
            first, target = firsts[run], targets[run]
            for i in range(min(min(ends[run], starts.shape[0] - 1) - first, out.shape[0] - target)):
                out[target + i] = starts[first + i + 1] - starts[first + i]


def copy_numbers(int64_t[::1] out, const int64_t[::1] firsts, const int64_t[::1] ends,
                 const int64_t[::1] targets):
    """`copy_runs` of 0, 1, 2 and so on, without making that array."""
    cdef Py_ssize_t run, i, first, target
    with nogil:
        for run in range(firsts.shape[0]):
            first, target = firsts[run], targets[run]
            for i in range(min(ends[run] - first, out.shape[0] - target)):
                out[target + i] = first + i


def accumulate(start_t[::1] values):
    """`np.cumsum` in place. NumPy's own would first copy the array."""
    cdef Py_ssize_t i
    cdef start_t total = 0
    with nogil:
        for i in range(values.shape[0]):
            total += values[i]
            values[i] = total


@cython.final
@cython.auto_pickle(False)
cdef class Renumbering:
    """Maps each old place to its new one, or to -1 if it is in no run.

    The numbers come in no order, so a table with an entry for each would miss the cache every
    time. This one has an entry for each block of numbers, and its size follows that of the change.
    """

    cdef const int64_t[::1] firsts, ends, targets
    cdef int32_t[::1] shifts  # What a block's numbers gain. INT32_MIN unless one run covers it.
    cdef int32_t[::1] runs  # The first run that ends after the block's start.
    cdef uint32_t size
    cdef int bits

    def __cinit__(self, uint32_t size, firsts not None, ends not None, targets not None):
        self.size, self.firsts, self.ends, self.targets = size, firsts, ends, targets
        self.bits = int(size // (BLOCKS_A_RUN * (len(firsts) + 8))).bit_length()
        self.shifts, self.runs = np.empty((2, (size >> self.bits) + 1), np.int32)
        cdef Py_ssize_t block, run = 0, count = self.firsts.shape[0]
        cdef int64_t first, width = 1LL << self.bits
        with nogil:
            for block in range(self.shifts.shape[0]):
                first = block * width
                while run < count and self.ends[run] <= first:
                    run += 1
                self.runs[block], self.shifts[block] = run, INT32_MIN
                if run < count and self.firsts[run] <= first <= self.ends[run] - width:
                    self.shifts[block] = self.targets[run] - self.firsts[run]

    cdef int32_t searched(self, uint32_t number) noexcept nogil:
        cdef Py_ssize_t run
        if number < self.size:
            for run in range(self.runs[number >> self.bits], self.firsts.shape[0]):
                if number < self.firsts[run]:
                    break
                if number < self.ends[run]:
                    return number - self.firsts[run] + self.targets[run]
        return -1

    def apply(self, int32_t[::1] numbers not None):
        """Renumbers in place, and returns how many of the numbers have no new place."""
        cdef const int32_t* shifts = &self.shifts[0]
        cdef uint32_t size = self.size, number
        cdef int bits = self.bits
        cdef Py_ssize_t i, lost = 0
        with nogil:
            for i in range(numbers.shape[0]):
                number = numbers[i]
                if number < size and shifts[number >> bits] != INT32_MIN:
                    numbers[i] = number + shifts[number >> bits]
                else:
                    numbers[i] = self.searched(number)
                    lost += numbers[i] < 0
        return lost

    def reorder(self, const int32_t[::1] order, const int64_t[::1] before not None,
                const int32_t[::1] new not None):
        """Renumbers `order`, drops what has no new place, and puts `new[i]` before `before[i]`.

        An `order` of None stands for 0, 1, 2 and so on.
        """
        cdef const int32_t* old = NULL
        cdef Py_ssize_t length = self.size
        if order is not None:
            old = &order[0]
            length = order.shape[0]
        result = np.empty(length + before.shape[0], np.int32)
        cdef int32_t[::1] out = result
        cdef const int32_t* shifts = &self.shifts[0]
        cdef uint32_t size = self.size, number
        cdef int bits = self.bits
        cdef Py_ssize_t i, added, first = 0, end, count = 0
        if new.shape[0] != before.shape[0]:
            raise ValueError("each new entry needs its place")
        with nogil:
            for added in range(new.shape[0] + 1):
                end = max(min(before[added], length), first) if added < new.shape[0] else length
                for i in range(first, end):
                    number = old[i] if old else i
                    if number < size and shifts[number >> bits] != INT32_MIN:
                        out[count] = number + shifts[number >> bits]
                        count += 1
                    else:
                        out[count] = self.searched(number)
                        count += out[count] >= 0
                if added < new.shape[0]:
                    out[count] = new[added]
                    count += 1
                first = end
        return result[:count]
