from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t

# The kinds of move. `walk.py` says what they mean.
cdef enum:
    GOES_ON, FINISHES, FINISHES_TWIN, IS_EOS, IS_TOO_LONG

# Where `list_moves` writes: three arrays with room for `most_moves` each.
cdef struct MoveList:
    int32_t* tokens
    int32_t* targets
    uint8_t* kinds

# Lets `list_moves` pass over each child whose logit is below `lowest`, at the cost of one load.
cdef struct Cutoff:
    const float* logits  # NULL to list every child.
    const int32_t* columns  # The column of each token, or NULL if that is the token itself.
    float lowest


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
    cdef const int32_t[::1] barred_nodes
    cdef const int32_t[::1] barred_marks
    cdef Py_ssize_t inner
    cdef bint is_filtered

    cdef int reach_of(self, Py_ssize_t node) noexcept nogil
    cdef int reach_below(self, Py_ssize_t node) noexcept nogil
    cdef Py_ssize_t child_of(self, Py_ssize_t node, int64_t token) noexcept nogil
    cdef Py_ssize_t any_child(self, Py_ssize_t node, int64_t token) noexcept nogil
    cdef bint is_barred(self, Py_ssize_t node, int32_t mark) noexcept nogil
    cdef bint may_end(self, Py_ssize_t node) noexcept nogil
    cdef Py_ssize_t open_tokens(self, Py_ssize_t node, int32_t* out, int64_t below) noexcept nogil
    cdef Py_ssize_t fan_out(self, Py_ssize_t node) noexcept nogil
    cdef Py_ssize_t most_moves(self, Py_ssize_t node, Py_ssize_t eos_count) noexcept nogil
    cdef Py_ssize_t list_moves(
        self, Py_ssize_t node, int64_t tokens_left, const int32_t[::1] eos, bint with_too_long,
        Cutoff cutoff, MoveList out,
    ) noexcept nogil
    cdef int check(self, Py_ssize_t node) except -1
