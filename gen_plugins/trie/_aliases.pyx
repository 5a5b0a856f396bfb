# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Where an id has several sequences, tells which nodes lead to an id that no better one has."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t

import numpy as np

from gen_plugins.trie._walk cimport Walker, lower_bound

cdef enum:
    CLOSED = 0xFFFF  # The reach of a node where the filter leaves no item.


@cython.final
@cython.auto_pickle(False)
cdef class Aliases:
    """The ids at the nodes of one filtered trie. `Items` and `Selection` describe the arrays."""

    cdef Walker walker
    cdef const int32_t[::1] item_nodes, by_node, excluded
    cdef const int64_t[::1] keys
    cdef const uint8_t[::1] kept

    def __cinit__(self, Walker walker not None, items, selection):
        self.walker, self.item_nodes, self.by_node = walker, items.nodes, items.by_node
        self.keys, self.excluded = items.ids.keys, selection.excluded.astype(np.int32)
        self.kept = None if selection.kept is None else selection.kept.view(np.uint8)

    cdef bint shows(self, int32_t item) noexcept:
        """Whether the filter allows this item."""
        cdef Py_ssize_t count = self.excluded.shape[0]
        cdef Py_ssize_t at = lower_bound(&self.excluded[0], 0, count, item) if count else 0
        return (self.kept is None or self.kept[item]) and (at == count or self.excluded[at] != item)

    cdef bint take_ids(self, Py_ssize_t node, set taken) except -1:
        """Add the ids of the items that end at `node` to `taken`. True if one was new."""
        cdef Py_ssize_t at = 0, high = self.by_node.shape[0], middle, before = len(taken)
        while at < high:
            middle = (at + high) >> 1
            if self.item_nodes[self.by_node[middle]] < node:
                at = middle + 1
            else:
                high = middle
        while at < self.by_node.shape[0] and self.item_nodes[self.by_node[at]] == node:
            if self.shows(self.by_node[at]):
                taken.add(self.keys[self.by_node[at]])
            at += 1
        return len(taken) > before

    cdef bint take_first_new(self, Py_ssize_t top, int64_t nearest, int64_t farthest,
                             set taken) except -1:
        """Find the first sequence at or beneath `top` with an id that is not taken, and take its ids.

        Only sequences that end from `nearest` to `farthest` tokens beneath `top` count.
        """
        # Each entry is a range of siblings that are still to visit, and their depth beneath `top`.
        cdef list stack = [(top, top + 1, 0)]
        cdef Py_ssize_t node, end, depth
        cdef int reach
        while stack:
            node, end, depth = stack.pop()
            if node + 1 < end:
                stack.append((node + 1, end, depth))
            reach = self.walker.reach_of(node)
            if reach == CLOSED or depth + reach > farthest:
                continue
            if reach == 0 and depth >= nearest and self.take_ids(node, taken):
                return True
            if depth < farthest and self.walker.fan_out(node):
                stack.append((self.walker.offsets[node], self.walker.offsets[node + 1], depth + 1))
        return False


def lead_to_new_ids(list aliases not None, const int64_t[:, :] rows not None):
    """bool [rows]: whether each node leads to an id that no earlier row of its group has taken.

    Once a group has as many such rows as it needs, its other rows are false without being checked.

    Args:
        aliases: For each prompt its `Aliases`, or None, which makes all of its rows true.
        rows: int64 [6, rows]. Each candidate has:
            0. Its prompt.
            1. Its group. A group's candidates are adjacent, with the best first.
            2. Its node.
            3, 4. The fewest and the most tokens that an item may have beyond that node.
            5. How many candidates with a new id the group needs.
    """
    cdef uint8_t[::1] is_new = np.zeros(rows.shape[1], np.uint8)
    cdef Py_ssize_t row, count = 0
    cdef set taken = set()
    cdef Aliases own
    for row in range(rows.shape[1]):
        if row and rows[1, row] != rows[1, row - 1]:
            taken, count = set(), 0
        own = aliases[rows[0, row]]
        if own is None:
            is_new[row] = True
        elif count < rows[5, row]:
            own.walker.check(rows[2, row])
            is_new[row] = own.take_first_new(rows[2, row], rows[3, row], rows[4, row], taken)
            count += is_new[row]
    return np.asarray(is_new).view(bool)
