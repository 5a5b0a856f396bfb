cimport cython
from libc.stdint cimport uint8_t


cdef struct Stop:
    Py_UCS4* chars
    Py_ssize_t* borders
    Py_ssize_t length
    Py_ssize_t matched


@cython.final
cdef class StopMatcher:
    cdef tuple strings
    cdef Stop* stops
    cdef Py_ssize_t count
    cdef uint8_t begins[256]
    cdef Py_ssize_t partial
    cdef str found

    cdef Py_ssize_t scan(self, str text, bint armed) noexcept
