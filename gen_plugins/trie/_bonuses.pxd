from libc.stdint cimport int32_t

from gen_plugins.trie._walk cimport MoveList, Walker


cdef struct Layer:
    const int32_t* nodes  # NULL if the layer has every node.
    const double* own
    const double* below
    Py_ssize_t count, count_below
    Py_ssize_t last, at  # The node that was read last, and the first row that is not before it.


cdef class BonusTable:
    cdef Walker walker
    cdef object arrays  # What the layers point into.
    cdef Layer top, shared

    cdef void look_up(self, MoveList moves, Py_ssize_t count, bint scores_eos,
                      double* bonuses) noexcept nogil
