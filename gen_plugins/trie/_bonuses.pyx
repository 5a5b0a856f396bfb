# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The loops of boosting. `bonuses.py` says what the arrays hold."""

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t

import numpy as np

from gen_plugins.trie._walk cimport Walker, lower_bound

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


def of_moves(const int32_t[::1] targets, const uint8_t[::1] onward, bint may_end_there,
             const int32_t[::1] nodes, const double[::1] own, const double[::1] below,
             const double[::1] wide_own, const double[::1] wide_below, Walker walker not None):
    """The bonus of each move: of the item that it ends, or the largest that it can lead to."""
    result = np.zeros(targets.shape[0])
    cdef double[::1] bonuses = result
    cdef Py_ssize_t count = nodes.shape[0], move, target, at = 0, last = -1
    cdef double at_target, under_target
    with nogil:
        for move in range(targets.shape[0]):
            target = targets[move]
            if count and target != last + 1:  # Siblings follow each other, and need no search.
                at = lower_bound(&nodes[0], 0, count, target)
            elif at < count and nodes[at] < target:
                at += 1
            last = target
            if at < count and nodes[at] == target:
                at_target, under_target = own[at], below[at]
            elif wide_own.shape[0]:
                at_target = wide_own[target]
                under_target = wide_below[target] if target < wide_below.shape[0] else -INFINITY
            else:
                continue
            if not onward[move]:
                bonuses[move] = at_target
            elif may_end_there and walker.reach_of(target) == 0:
                bonuses[move] = max(at_target, under_target)
            else:
                bonuses[move] = under_target
    return result
