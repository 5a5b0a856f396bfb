cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint8_t, uint16_t, uint32_t


cdef extern from "_table.h":
    Py_ssize_t small_id(PyObject* item) noexcept


cdef struct Entry:
    uint32_t start
    uint16_t length
    uint8_t flags


cdef Py_ssize_t unusual_id(object token_id) except -2
cdef list as_list(object ids)
cpdef list as_ids(object ids)


cdef inline Py_ssize_t as_id(object token_id) except -2:
    """An integer as an id, where -1 stands for all that no vocabulary holds."""
    cdef Py_ssize_t value = small_id(<PyObject*>token_id)
    return value if value >= 0 else unusual_id(token_id)


cdef class Reader:
    cpdef str read(self, Py_ssize_t token_id)
    cpdef str read_all(self, list ids)
    cpdef str flush(self)
    cpdef bint mid_character(self)
    cpdef bytes piece(self, Py_ssize_t token_id)


@cython.final
cdef class Table:
    cdef bytes blob
    cdef Entry* entries
    cdef Entry* openers
    cdef list texts
    cdef Py_ssize_t size
    cdef bint opens_until_text

    cdef Py_ssize_t row(self, Py_ssize_t token_id) noexcept
    cdef bytes bytes_of(self, Entry entry)
    cdef str text_of(self, Py_ssize_t row)


@cython.final
cdef class TableReader(Reader):
    cdef Table table
    cdef uint8_t hidden
    cdef bint started
    cdef Py_ssize_t carried
    cdef char carry[3]

    cdef int prime(self, list prompt_ids) except -1
    cdef Py_ssize_t look_up(self, list ids, Py_ssize_t start, Entry* block) noexcept
    cdef Entry take(self, Py_ssize_t row) noexcept
    cdef str feed(self, Entry entry)
    cdef str settle(self, const char* data, Py_ssize_t size)
    cdef str settle_long(self, const char* data, Py_ssize_t size)
