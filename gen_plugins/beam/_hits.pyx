"""Makes thousands of `Hit`s at once. A frozen dataclass's own `__init__` is five times slower."""

from cpython.object cimport PyObject_GenericSetAttr as set_field
from libc.stdint cimport int64_t, uint8_t


def make_hits(type kind, list ids, const int64_t[::1] starts, found):
    """A `kind` for each row of `found`. Hit `n` has the item ids from `starts[n]` up to the next."""
    cdef const double[:] logprobs = found.logprobs, scores = found.scores
    cdef const uint8_t[:] proven = found.proven, has_eos = found.has_eos
    cdef const int64_t[:] lengths = found.lengths
    cdef list tokens = found.tokens.tolist(), token_logprobs = found.token_logprobs.tolist()
    cdef list hits = [], own_tokens, own_logprobs
    cdef Py_ssize_t row
    new = object.__new__
    for row in range(len(tokens)):
        own_tokens, own_logprobs = tokens[row], token_logprobs[row]
        del own_tokens[lengths[row] - has_eos[row] :], own_logprobs[lengths[row] :]
        hit = new(kind)
        set_field(hit, "items", ids[starts[row] : starts[row + 1]])
        set_field(hit, "token_ids", own_tokens)
        set_field(hit, "logprob", logprobs[row])
        set_field(hit, "score", scores[row])
        set_field(hit, "proven", proven[row] != 0)
        set_field(hit, "token_logprobs", own_logprobs)
        hits.append(hit)
    return hits
