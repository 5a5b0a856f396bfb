"""Makes thousands of `Hit`s at once. A frozen dataclass's own `__init__` is five times slower."""

from cpython.object cimport PyObject_GenericSetAttr as set_field
from libc.stdint cimport int64_t, uint8_t

cdef extern from "Python.h":
    int PyGC_Disable()
    int PyGC_Enable()
    void PyObject_GC_UnTrack(void*)


cdef inline untracked(container):
    """Hits hold only numbers and strings. Tracked, they would set off full collections."""
    PyObject_GC_UnTrack(<void*>container)
    return container


def make_hits(type kind, list ids, const int64_t[::1] starts, found):
    """A `kind` for each row of `found`. Hit `n` has the item ids from `starts[n]` up to the next."""
    cdef const double[:] logprobs = found.logprobs, scores = found.scores
    cdef const uint8_t[:] proven = found.proven, has_eos = found.has_eos
    cdef const int64_t[:] lengths = found.lengths
    cdef const int64_t[:, :] tokens = found.tokens
    cdef const double[:, :] token_logprobs = found.token_logprobs
    cdef list hits = []
    cdef Py_ssize_t row, at
    new = object.__new__
    # No hit is garbage yet, and each few hundred would set off a collection. No other thread runs
    # meanwhile, since this holds the GIL throughout.
    cdef bint was_collecting = PyGC_Disable()
    try:
        for row in range(lengths.shape[0]):
            hit = untracked(new(kind))
            own_tokens = [tokens[row, at] for at in range(lengths[row] - has_eos[row])]
            own_logprobs = [token_logprobs[row, at] for at in range(lengths[row])]
            set_field(hit, "items", untracked(ids[starts[row] : starts[row + 1]]))
            set_field(hit, "token_ids", untracked(own_tokens))
            set_field(hit, "logprob", logprobs[row])
            set_field(hit, "score", scores[row])
            set_field(hit, "proven", proven[row] != 0)
            set_field(hit, "token_logprobs", untracked(own_logprobs))
            hits.append(hit)
    finally:
        if was_collecting:
            PyGC_Enable()
    return hits
