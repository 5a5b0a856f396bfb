# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The loops of boosting. `bonuses.py` says what the arrays hold."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t

from gen_plugins.trie._walk cimport GOES_ON, MoveList, Walker, lower_bound

cdef enum:
    CLOSED = 0xFFFF


cdef Layer layer_of(const int32_t[::1] nodes, const double[::1] own, const double[::1] below):
    cdef const int32_t* listed = &nodes[0] if nodes.shape[0] else NULL
    return Layer(listed, &own[0], &below[0], own.shape[0], below.shape[0], -2, 0)


cdef inline bint read(Layer* layer, Py_ssize_t node, double* own, double* below) noexcept nogil:
    """If the layer has the node, set its two bonuses."""
    cdef Py_ssize_t row = node
    if layer.nodes != NULL:
        if node != layer.last + 1:  # Siblings follow each other, and need no search.
            layer.at = lower_bound(layer.nodes, 0, layer.count, node)
        elif layer.at < layer.count and layer.nodes[layer.at] < node:
            layer.at += 1
        layer.last, row = node, layer.at
    if row >= layer.count or (layer.nodes != NULL and layer.nodes[row] != node):
        return False
    own[0], below[0] = layer.own[row], layer.below[row] if row < layer.count_below else -INFINITY
    return True


@cython.final
@cython.auto_pickle(False)
cdef class BonusTable:
    """Reads the two layers of a `Bonuses`."""

    def __cinit__(self, Walker walker not None, top, shared):
        self.walker, self.arrays = walker, (top, shared)
        self.top = layer_of(top[0], top[1], top[2])
        self.shared = layer_of(shared[0], shared[1], shared[2])

    def fill_below(self, double[::1] below, const int64_t[::1] levels, Py_ssize_t limit):
        """Work out `below`, which is the top layer's own. Only items of up to `limit` tokens count."""
        cdef Layer top = self.top, shared = self.shared
        cdef Py_ssize_t level = levels.shape[0] - 2, row, node, first, child
        cdef double best, at_child, under_child
        cdef int reach
        with nogil:
            for row in range(below.shape[0] - 1, -1, -1):
                node, best = row if top.nodes == NULL else top.nodes[row], -INFINITY
                while levels[level] > node:
                    level -= 1
                first = self.walker.offsets[node] if self.walker.fan_out(node) else 0
                for child in range(first, first + self.walker.fan_out(node)):
                    at_child = under_child = 0
                    if not read(&top, child, &at_child, &under_child):
                        read(&shared, child, &at_child, &under_child)
                    if at_child <= best and under_child <= best:
                        continue
                    reach = self.walker.reach_of(child)
                    if reach != CLOSED and level + 1 + reach <= limit:
                        best = max(best, under_child, at_child if reach == 0 else -INFINITY)
                below[row] = best

    cdef void look_up(self, MoveList moves, Py_ssize_t count, bint scores_eos,
                      double* bonuses) noexcept nogil:
        """The bonus of each move: its item's if the move ends one, else the largest beneath it."""
        cdef Layer top = self.top, shared = self.shared
        cdef Py_ssize_t move, target
        cdef double at_target, under_target
        for move in range(count):
            target, at_target, under_target = moves.targets[move], 0, 0
            if not read(&top, target, &at_target, &under_target):
                read(&shared, target, &at_target, &under_target)
            if moves.kinds[move] != GOES_ON:
                bonuses[move] = at_target
            elif scores_eos and at_target > under_target and self.walker.reach_of(target) == 0:
                bonuses[move] = at_target
            else:
                bonuses[move] = under_target
