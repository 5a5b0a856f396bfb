# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The loops of boosting. `bonuses.py` says what the arrays hold."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t

from gen_plugins.trie._walk cimport GOES_ON, MoveList, Walker, lower_bound

cdef enum:
    CLOSED = 0xFFFF


def fill_below(Walker walker not None, const int32_t[::1] nodes, const int64_t[::1] levels,
               Py_ssize_t limit, const double[::1] own, double[::1] below,
               const double[::1] wide_own, const double[::1] wide_below):
    """Work out the largest bonus under each of the sorted `nodes`, or if that is None, of all.

    A child that is not among them has the wide arrays' values, or 0 if those are empty. Only items
    of up to `limit` tokens count.
    """
    cdef bint is_wide = nodes is None
    cdef Py_ssize_t count = below.shape[0], level = levels.shape[0] - 2, row, node, child, at
    cdef double best, at_child, under_child
    cdef int reach
    with nogil:
        for row in range(count - 1, -1, -1):
            node, best = row if is_wide else nodes[row], -INFINITY
            while levels[level] > node:
                level -= 1
            child = walker.offsets[node] if walker.fan_out(node) else 0
            at = 0 if is_wide else lower_bound(&nodes[0], row, count, child)
            for child in range(child, child + walker.fan_out(node)):
                at_child = under_child = 0
                if is_wide:
                    at_child, under_child = own[child], below[child] if child < count else -INFINITY
                elif at < count and nodes[at] == child:
                    at_child, under_child = own[at], below[at]
                    at += 1
                elif wide_own.shape[0]:
                    at_child = wide_own[child]
                    under_child = wide_below[child] if child < wide_below.shape[0] else -INFINITY
                if at_child <= best and under_child <= best:
                    continue
                reach = walker.reach_of(child)
                if reach != CLOSED and level + 1 + reach <= limit:
                    best = max(best, under_child, at_child if reach == 0 else -INFINITY)
            below[row] = best


@cython.final
@cython.auto_pickle(False)
cdef class BonusTable:
    """Looks up the bonuses of moves in the arrays of `Bonuses`."""

    def __cinit__(self, Walker walker not None, nodes, own, below, wide_own, wide_below):
        self.walker, self.nodes, self.own, self.below = walker, nodes, own, below
        self.wide_own, self.wide_below = wide_own, wide_below

    cdef void look_up(self, MoveList moves, Py_ssize_t count, bint scores_eos,
                      double* bonuses) noexcept nogil:
        """The bonus of each move: its item's if the move ends one, else the largest beneath it."""
        cdef Py_ssize_t known = self.nodes.shape[0], move, target, at = 0, last = -2
        cdef double at_target, under_target
        for move in range(count):
            target, at_target, under_target = moves.targets[move], 0, 0
            if known and target != last + 1:  # Siblings follow each other, and need no search.
                at = lower_bound(&self.nodes[0], 0, known, target)
            elif at < known and self.nodes[at] < target:
                at += 1
            last = target
            if at < known and self.nodes[at] == target:
                at_target, under_target = self.own[at], self.below[at]
            elif self.wide_own.shape[0]:
                at_target, under_target = self.wide_own[target], -INFINITY
                if target < self.wide_below.shape[0]:
                    under_target = self.wide_below[target]
            if moves.kinds[move] != GOES_ON:
                bonuses[move] = at_target
            elif scores_eos and at_target > under_target and self.walker.reach_of(target) == 0:
                bonuses[move] = at_target
            else:
                bonuses[move] = under_target
