from libc.stdint cimport int32_t, int64_t, uint16_t


cdef class Walker:
    cdef const int32_t[::1] tokens
    cdef const int32_t[::1] offsets
    cdef const uint16_t[::1] reach
    cdef const int32_t[::1] changed
    cdef const int32_t[::1] changed_reach

    cdef int reach_of(self, Py_ssize_t node) noexcept nogil
    cdef int reach_below(self, Py_ssize_t node) noexcept nogil
    cdef Py_ssize_t child_of(self, Py_ssize_t node, int64_t token) noexcept nogil
    cdef bint may_end(self, Py_ssize_t node) noexcept nogil
    cdef Py_ssize_t open_tokens(self, Py_ssize_t node, int32_t* out, int64_t below) noexcept nogil
    cdef Py_ssize_t fan_out(self, Py_ssize_t node) noexcept nogil
    cdef int check(self, Py_ssize_t node) except -1
