# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Walking a trie's arrays. A node is its number, and -1 is off the trie."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t
from libc.string cimport memset

import numpy as np

cdef enum:
    NO_END = 0xFFFF

CLOSED = NO_END

ONWARD, FINISH, TWIN, EOS, TOO_LONG = GOES_ON, FINISHES, FINISHES_TWIN, IS_EOS, IS_TOO_LONG

ctypedef fused key_t:
    int32_t
    int64_t


@cython.final
@cython.auto_pickle(False)
cdef class Walker:
    """Reads the arrays of `Nodes`, which must have passed their structure check."""

    def __init__(self, tokens not None, offsets not None, reach not None, changed not None,
                 changed_reach not None, barred_nodes not None, barred_marks not None):
        self.tokens, self.offsets, self.reach = tokens, offsets, reach
        self.changed, self.changed_reach = changed, changed_reach
        self.barred_nodes, self.barred_marks = barred_nodes, barred_marks
        self.inner = self.offsets.shape[0] - 1
        self.is_filtered = self.changed.shape[0] > 0 or self.reach.shape[0] > self.inner

    cdef int reach_of(self, Py_ssize_t node) noexcept nogil:
        cdef Py_ssize_t count = self.changed.shape[0], at
        if count:
            at = lower_bound(&self.changed[0], 0, count, node)
            if at < count and self.changed[at] == node:
                return self.changed_reach[at]
        return self.reach[node] if node < self.reach.shape[0] else 0

    cdef int reach_below(self, Py_ssize_t node) noexcept nogil:
        """The fewest tokens from `node` to the end of a longer item."""
        cdef int nearest = NO_END
        cdef Py_ssize_t child
        if self.fan_out(node):
            for child in range(self.offsets[node], self.offsets[node + 1]):
                nearest = min(nearest, self.reach_of(child) + 1)
                # A filter never brings an end nearer, so the first child mostly settles it.
                if nearest <= max(self.reach[node], 1):
                    break
        return nearest

    cdef Py_ssize_t fan_out(self, Py_ssize_t node) noexcept nogil:
        if 0 <= node < self.inner:
            return self.offsets[node + 1] - self.offsets[node]
        return 0

    cdef Py_ssize_t any_child(self, Py_ssize_t node, int64_t token) noexcept nogil:
        """The child under `token`, even if a filter has closed it."""
        if not self.fan_out(node):
            return -1
        cdef Py_ssize_t high = self.offsets[node + 1]
        cdef Py_ssize_t child = lower_bound(&self.tokens[0], self.offsets[node], high, token)
        return -1 if child == high or self.tokens[child] != token else child

    cdef Py_ssize_t child_of(self, Py_ssize_t node, int64_t token) noexcept nogil:
        cdef Py_ssize_t child = self.any_child(node, token)
        return -1 if child >= 0 and self.is_filtered and self.reach_of(child) == NO_END else child

    cdef bint is_barred(self, Py_ssize_t node, int32_t mark) noexcept nogil:
        """Whether a longer item of the catalog, before any filter, goes on with `mark`."""
        cdef Py_ssize_t count = self.barred_nodes.shape[0]
        cdef Py_ssize_t at = lower_bound(&self.barred_nodes[0], 0, count, node) if count else 0
        while at < count and self.barred_nodes[at] == node:
            if self.barred_marks[at] == mark:
                return True
            at += 1
        return self.any_child(node, mark) >= 0

    cdef bint may_end(self, Py_ssize_t node) noexcept nogil:
        return node < 0 or self.reach_of(node) == 0

    cdef Py_ssize_t open_tokens(self, Py_ssize_t node, int32_t* out, int64_t below) noexcept nogil:
        """Write the tokens under `below` that lead on from `node`, and count them."""
        if not self.fan_out(node):
            return 0
        cdef Py_ssize_t changes = self.changed.shape[0], change = 0, count = 0, child
        if changes:
            change = lower_bound(&self.changed[0], 0, changes, self.offsets[node])
        for child in range(self.offsets[node], self.offsets[node + 1]):
            if self.tokens[child] >= below:
                break
            if change < changes and self.changed[change] == child:
                change += 1
                if self.changed_reach[change - 1] == NO_END:
                    continue
            elif self.reach.shape[0] > self.inner and self.reach[child] == NO_END:
                continue
            out[count] = self.tokens[child]
            count += 1
        return count

    cdef Py_ssize_t most_moves(self, Py_ssize_t node, Py_ssize_t eos_count) noexcept nogil:
        return eos_count + self.fan_out(node) * (1 if eos_count else 2)

    cdef Py_ssize_t list_moves(
        self, Py_ssize_t node, int64_t tokens_left, const int32_t[::1] eos, bint with_too_long,
        Cutoff cutoff, MoveList out,
    ) noexcept nogil:
        """Write the moves that are open at `node`, and count them."""
        cdef Py_ssize_t first = self.offsets[node] if self.fan_out(node) else 0, child, at
        cdef Py_ssize_t count = eos.shape[0] if node >= 0 and self.may_end(node) else 0
        cdef const int32_t* tokens = &self.tokens[0]
        cdef int32_t token
        cdef int reach
        for at in range(count):  # A barred mark repeats EOS, so every end has as many moves.
            token = eos[0] if at and self.is_barred(node, eos[at]) else eos[at]
            out.tokens[at], out.targets[at], out.kinds[at] = token, node, IS_EOS
        for child in range(first, first + self.fan_out(node)):
            token = tokens[child]
            if cutoff.logits and (
                cutoff.logits[cutoff.columns[token] if cutoff.columns else token] < cutoff.lowest
            ):
                continue
            reach = self.reach_of(child)
            if reach == NO_END or (reach >= tokens_left and not with_too_long):
                continue
            out.tokens[count], out.targets[count], out.kinds[count] = token, child, GOES_ON
            if reach >= tokens_left:
                out.kinds[count] = IS_TOO_LONG
            elif tokens_left == 1:
                out.kinds[count] = FINISHES
            elif reach == 0 and not eos.shape[0]:
                out.kinds[count] = FINISHES
                if self.reach_below(child) < min(tokens_left, <int64_t>NO_END):
                    out.kinds[count] = FINISHES_TWIN
                    count += 1
                    out.tokens[count], out.targets[count], out.kinds[count] = token, child, GOES_ON
            count += 1
        return count

    cdef int check(self, Py_ssize_t node) except -1:
        if node >= self.tokens.shape[0]:
            raise IndexError(f"no node {node}")
        return 0

    def step(self, Py_ssize_t node, int64_t token):
        """The child of `node` under `token`."""
        return self.child_of(node, token)

    def walk(self, tokens):
        """The node that `tokens` lead to from the root."""
        cdef Py_ssize_t node = 0
        try:
            for token in tokens:
                node = self.child_of(node, token.__index__())
        except OverflowError:
            return -1
        return node

    def is_end(self, Py_ssize_t node):
        """Whether an item ends at `node`."""
        self.check(node)
        return node >= 0 and self.reach_of(node) == 0

    def next_tokens(self, Py_ssize_t node):
        """The tokens that lead on from `node`, sorted."""
        result = np.empty(self.fan_out(node) + 1, np.int32)
        cdef int32_t[::1] out = result
        return result[: self.open_tokens(node, &out[0], 1LL << 32)]

    def barred(self, const int32_t[::1] nodes not None, tuple marks not None):
        """bool [nodes, marks]: whether a longer item goes on from each node with each mark."""
        cdef uint8_t[:, ::1] found = np.empty((nodes.shape[0], len(marks)), np.uint8)
        cdef Py_ssize_t row, at
        for row in range(nodes.shape[0]):
            for at in range(len(marks)):
                found[row, at] = self.is_barred(nodes[row], marks[at])
        return np.asarray(found).view(bool)

    def closing(self, const int64_t[::1] ends not None, Py_ssize_t depth):
        """`changed` and `changed_reach` as they would be if no item ended at `ends`, sorted.

        Nodes are visited from the highest number down, so children come before their parent. The
        overrides are written from the back, and `later` reads those that are there so far.
        """
        cdef Py_ssize_t old = self.changed.shape[0], end = ends.shape[0], waiting = 0, done = 0
        cdef Py_ssize_t size = old + end + min(end * depth, self.inner), at = size, node, parent
        table = np.empty((3, size), np.int32)
        cdef int32_t[:, ::1] rows = table
        # `parents` is a queue, from `done` to `waiting`.
        cdef int32_t[::1] nodes = rows[0], reaches = rows[1], parents = rows[2]
        cdef Walker later = Walker.__new__(Walker)
        later.tokens, later.offsets, later.reach = self.tokens, self.offsets, self.reach
        later.inner = self.inner
        cdef int reach
        while True:
            node = max(ends[end - 1] if end else -1, parents[done] if done < waiting else -1)
            while old and self.changed[old - 1] > node:
                old, at = old - 1, at - 1
                nodes[at], reaches[at] = self.changed[old], self.changed_reach[old]
            if node < 0:
                return table[0, at:].copy(), table[1, at:].copy()
            self.check(node)
            while end and ends[end - 1] == node:
                end -= 1
            done += done < waiting and parents[done] == node
            later.changed, later.changed_reach = nodes[at:], reaches[at:]
            reach = later.reach_below(node)
            if reach == self.reach_of(node):
                continue
            old, at = old - (old and self.changed[old - 1] == node), at - 1
            nodes[at], reaches[at] = node, reach
            parent = lower_bound(&self.offsets[0], 0, self.inner + 1, node + 1) - 1
            is_queued = waiting and parents[waiting - 1] == parent
            if node and not is_queued and self.reach_of(parent):  # An end that stays keeps reach 0.
                parents[waiting], waiting = parent, waiting + 1

    @property
    def shortest(self):
        """The number of tokens in the shortest item."""
        return self.reach_below(0)

    def fill_bitmask(self, int32_t[:, ::1] bitmask not None, Py_ssize_t row, Py_ssize_t node,
                     tuple eos_token_ids not None):
        """Overwrite one row of a bitmask with what `node` allows."""
        self.check(node)
        if not 0 <= row < bitmask.shape[0]:
            raise IndexError(f"no bitmask row {row}")
        cdef uint32_t* words = <uint32_t*>&bitmask[row, 0]
        cdef int64_t columns = 32 * bitmask.shape[1], token
        cdef Py_ssize_t child
        memset(words, 0, 4 * bitmask.shape[1])
        if self.fan_out(node):
            for child in range(self.offsets[node], self.offsets[node + 1]):
                token = self.tokens[child]
                if token < columns and not (self.is_filtered and self.reach_of(child) == NO_END):
                    words[token >> 5] |= 1U << (token & 31)
        if self.may_end(node):
            for token in eos_token_ids:
                if 0 <= token < columns:
                    words[token >> 5] |= 1U << (token & 31)

    def fill_spelled(self, int32_t[:, ::1] bitmask not None, Py_ssize_t row, Py_ssize_t node,
                     const int32_t[::1] spelled not None, bint clear):
        """Allow `spelled[token]` for each token that leads on from `node`."""
        self.check(node)
        if not 0 <= row < bitmask.shape[0]:
            raise IndexError(f"no bitmask row {row}")
        cdef uint32_t* words = <uint32_t*>&bitmask[row, 0]
        cdef Py_ssize_t child = self.offsets[node] if self.fan_out(node) else 0
        cdef int64_t token
        if clear:
            memset(words, 0, 4 * bitmask.shape[1])
        for child in range(child, child + self.fan_out(node)):
            token = spelled[self.tokens[child]] if self.tokens[child] < spelled.shape[0] else -1
            if 0 <= token < 32 * bitmask.shape[1]:
                if not (self.is_filtered and self.reach_of(child) == NO_END):
                    words[token >> 5] |= 1U << (token & 31)

    def goes_on(self, Py_ssize_t node):
        """Whether a longer item lies below `node`."""
        self.check(node)
        return self.reach_below(node) != NO_END

    def reach_at(self, const int64_t[::1] nodes not None):
        """The reach of each node, with any filter applied."""
        result = np.empty(nodes.shape[0], np.int32)
        cdef int32_t[::1] reach = result
        cdef Py_ssize_t i
        for i in range(nodes.shape[0]):
            self.check(nodes[i])
            reach[i] = self.reach_of(nodes[i]) if nodes[i] >= 0 else NO_END
        return result

    def all_reach(self):
        """The same for every node."""
        reach = np.zeros(self.tokens.shape[0], np.uint16)
        reach[: self.reach.shape[0]] = self.reach
        reach[np.asarray(self.changed)] = self.changed_reach
        return reach

    def reach_by_children(self, const int64_t[::1] nodes not None):
        """The reach that each node would have if no item ended on it."""
        result = np.empty(nodes.shape[0], np.int32)
        cdef int32_t[::1] nearest = result
        cdef Py_ssize_t i
        for i in range(nodes.shape[0]):
            nearest[i] = self.reach_below(nodes[i])
        return result


def fan_outs_of(list walkers not None, const int64_t[::1] owners not None,
                const int64_t[::1] nodes not None):
    """int64 [nodes]: how many children each node has in its owner's trie, before any filter."""
    cdef int64_t[::1] counts = np.empty(nodes.shape[0], np.int64)
    cdef Py_ssize_t row
    cdef Walker walker
    for row in range(nodes.shape[0]):
        walker = walkers[owners[row]]
        walker.check(nodes[row])
        counts[row] = walker.fan_out(nodes[row])
    return np.asarray(counts)


def moves_of(list walkers not None, list ends not None, const uint8_t[::1] with_too_long not None,
             const int64_t[::1] owners not None, const int64_t[::1] nodes not None,
             const int64_t[::1] tokens_left not None):
    """The fields of `Moves`. The first three arguments have an entry for each owner."""
    if not owners.shape[0] == nodes.shape[0] == tokens_left.shape[0]:
        raise ValueError("each node needs its owner and its number of tokens left")
    cdef Py_ssize_t row, at = 0, most = 1 + nodes.shape[0] * max(map(len, ends))
    most += 2 * fan_outs_of(walkers, owners, nodes).sum()
    columns = np.empty(most, np.int32), np.empty(most, np.int32), np.empty(most, np.uint8)
    cdef int64_t[::1] counts = np.empty(nodes.shape[0], np.int64)
    cdef int32_t[::1] tokens = columns[0], targets = columns[1]
    cdef uint8_t[::1] kinds = columns[2]
    cdef const int32_t[::1] eos
    cdef Walker walker
    for row in range(nodes.shape[0]):
        if row == 0 or owners[row] != owners[row - 1]:
            walker, eos = walkers[owners[row]], ends[owners[row]]
        counts[row] = walker.list_moves(
            nodes[row], tokens_left[row], eos, with_too_long[owners[row]], Cutoff(NULL, NULL, 0),
            MoveList(&tokens[at], &targets[at], &kinds[at]),
        )
        at += counts[row]
    return (np.asarray(counts), *[column[:at] for column in columns])


def search_sorted(const key_t[::1] keys not None, const int32_t[::1] order,
                  const int64_t[::1] wanted not None, bint right):
    """`np.searchsorted` over `keys[order]`, or over `keys` when `order` is None."""
    firsts = np.zeros(wanted.shape[0], np.int64)
    cdef int64_t[::1] found = firsts
    cdef Py_ssize_t length = keys.shape[0] if order is None else order.shape[0]
    with nogil:
        bisect_together(keys, order, wanted, right, found, length)
    return firsts


def equal_ranges(const key_t[::1] keys not None, const int32_t[::1] order not None,
                 const int64_t[::1] wanted not None, int64_t[::1] firsts not None,
                 Py_ssize_t length):
    """Find the run of each of `wanted` in `keys[order]`, and return the lengths of the runs.

    Each run must begin within `length` places from its entry of `firsts`, which is moved there.
    """
    result = np.zeros(wanted.shape[0], np.int64)
    cdef int64_t[::1] counts = result
    cdef Py_ssize_t i, at
    for i in range(wanted.shape[0]):
        if i >= firsts.shape[0] or not 0 <= firsts[i] <= order.shape[0] - length:
            raise IndexError("a range lies outside the keys")
    with nogil:
        bisect_together(keys, order, wanted, False, firsts, length)
        for i in range(wanted.shape[0]):
            at = firsts[i]
            while at < order.shape[0] and keys[order[at]] == wanted[i]:
                at += 1
            counts[i] = at - firsts[i]
    return result


cdef void bisect_together(const key_t[::1] keys, const int32_t[::1] order,
                          const int64_t[::1] wanted, bint right, int64_t[::1] found,
                          Py_ssize_t length) noexcept nogil:
    """All searches advance together, so that their cache misses overlap.

    One after another, they would make a filter's cost depend on the size of the catalog.
    """
    cdef Py_ssize_t half, i, at
    cdef bint direct = order is None
    cdef int64_t key
    while length > 0:
        half = (length + 1) >> 1
        for i in range(wanted.shape[0]):
            at = found[i] + half - 1
            key = keys[at if direct else order[at]]
            found[i] += half * ((key < wanted[i]) | (right & (key == wanted[i])))
        length -= half
