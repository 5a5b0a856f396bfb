from libc.stdint cimport int32_t, int64_t, uint16_t


cdef inline Py_ssize_t lower_bound(
    const int32_t* values, Py_ssize_t low, Py_ssize_t high, int64_t wanted
) noexcept nogil:
    cdef Py_ssize_t middle
    while low < high:
        middle = (low + high) >> 1
        if values[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return low


cdef class Walker:
    cdef const int32_t[::1] tokens
    cdef const int32_t[::1] offsets
    cdef const uint16_t[::1] reach
    cdef const int32_t[::1] changed
    cdef const int32_t[::1] changed_reach
    cdef Py_ssize_t inner
    cdef bint is_filtered

    cdef int reach_of(self, Py_ssize_t node) noexcept nogil
    cdef int reach_below(self, Py_ssize_t node) noexcept nogil
    cdef Py_ssize_t child_of(self, Py_ssize_t node, int64_t token) noexcept nogil
    cdef bint may_end(self, Py_ssize_t node) noexcept nogil
    cdef Py_ssize_t open_tokens(self, Py_ssize_t node, int32_t* out, int64_t below) noexcept nogil
    cdef Py_ssize_t fan_out(self, Py_ssize_t node) noexcept nogil
    cdef int check(self, Py_ssize_t node) except -1
