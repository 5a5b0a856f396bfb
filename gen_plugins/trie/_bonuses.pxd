from libc.stdint cimport int32_t

from gen_plugins.trie._walk cimport MoveList, Walker


cdef class BonusTable:
    cdef Walker walker
    cdef const int32_t[::1] nodes
    cdef const double[::1] own
    cdef const double[::1] below
    cdef const double[::1] wide_own
    cdef const double[::1] wide_below

    cdef void look_up(self, MoveList moves, Py_ssize_t count, bint scores_eos,
                      double* bonuses) noexcept nogil
