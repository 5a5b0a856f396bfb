# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""For catalogs in which an id has several sequences: tells which nodes lead to an id that is new."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t

import numpy as np

from gen_plugins.trie._walk cimport Walker, lower_bound

cdef enum:
    CLOSED = 0xFFFF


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
        """Take the ids of the first sequence, in token order, that has a new one."""
        cdef list later = [(top, top + 1, 0)]  # Runs of siblings, and how far beneath `top` they are.
        cdef Py_ssize_t node, end, depth
        cdef int reach
        while later:
            node, end, depth = later.pop()
            if node + 1 < end:
                later.append((node + 1, end, depth))
            reach = self.walker.reach_of(node)
            if reach == CLOSED or depth + reach > farthest:
                continue
            if reach == 0 and depth >= nearest and self.take_ids(node, taken):
                return True
            if depth < farthest and self.walker.fan_out(node):
                later.append((self.walker.offsets[node], self.walker.offsets[node + 1], depth + 1))
        return False


def lead_to_new_ids(list aliases not None, const int64_t[:, :] rows not None):
    """bool [rows]: whether each node leads to an id that no earlier row of its list was given.

    Args:
        aliases: For each prompt its `Aliases`, or None if each id has one sequence.
        rows: [6, rows]. They are the prompt; the list, whose rows are adjacent; the node; the fewest
            and the most tokens from it to an item; and how many new rows the list needs.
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
