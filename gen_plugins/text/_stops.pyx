# cython: binding=False, boundscheck=False, wraparound=False, auto_pickle=False
"""Finds stop strings in text that arrives in pieces, reading each character once."""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.unicode cimport PyUnicode_AsUCS4Copy


@cython.final
cdef class StopMatcher:
    """One Knuth-Morris-Pratt automaton for each non-empty stop string.

    `partial` is how many of the last characters may yet turn out to begin a stop string.
    """

    def __cinit__(self, strings):
        cdef Stop* stop
        cdef Py_ssize_t i
        self.strings = tuple([str(string) for string in strings if string])
        self.stops = <Stop*>PyMem_Calloc(len(self.strings), sizeof(Stop))
        if self.stops == NULL:
            raise MemoryError
        for string in self.strings:
            stop = &self.stops[self.count]
            self.count += 1
            stop.length = len(string)
            stop.chars = PyUnicode_AsUCS4Copy(string)
            stop.borders = <Py_ssize_t*>PyMem_Calloc(stop.length + 1, sizeof(Py_ssize_t))
            if stop.borders == NULL:
                raise MemoryError
            for i in range(1, stop.length):
                stop.borders[i + 1] = advance(stop, stop.borders[i], stop.chars[i])
            self.begins[<uint8_t>stop.chars[0]] = True

    def __dealloc__(self):
        for i in range(self.count):
            PyMem_Free(self.stops[i].chars)
            PyMem_Free(self.stops[i].borders)
        PyMem_Free(self.stops)

    cdef Py_ssize_t scan(self, str text, bint armed) noexcept:
        """Where in `text` the first stop string ends, or 0. Unarmed, it lets them pass.

        The string is left in `found`: of several that end together, the first listed.
        """
        cdef Py_ssize_t i, end = 0
        cdef Py_UCS4 character
        cdef Stop* stop
        for character in text:
            end += 1
            if not self.partial and not self.begins[<uint8_t>character]:
                continue
            self.partial = 0
            for i in range(self.count):
                stop = &self.stops[i]
                stop.matched = advance(stop, stop.matched, character)
                if stop.matched == stop.length:
                    if armed:
                        self.found = self.strings[i]
                        self.partial = 0
                        for i in range(self.count):
                            self.stops[i].matched = 0
                        return end
                    stop.matched = stop.borders[stop.length]
                self.partial = max(self.partial, stop.matched)
        return 0


cdef inline Py_ssize_t advance(Stop* stop, Py_ssize_t matched, Py_UCS4 character) noexcept:
    while matched and stop.chars[matched] != character:
        matched = stop.borders[matched]
    return matched + (stop.chars[matched] == character)
