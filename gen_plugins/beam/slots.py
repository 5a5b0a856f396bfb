"""Gives each node that is run a slot for its keys and values, and lists its ancestors' slots."""

import numpy as np

from gen_plugins.beam.state import Places
from gen_plugins.rows.arrays import Array


class Slots:
    """A slot is used again once no node of a pass descends from its holder."""

    def __init__(self) -> None:
        self.count = 0  # How many the engine must have.
        self._names: Array = np.empty(0, np.int64)
        self._paths: Array = np.empty((0, 0), np.int32)

    def assign(self, places: Places) -> Array:
        """int32 [nodes, greatest depth]: the slots from the root's child down to each node.

        A shorter path repeats the node's own slot. Each node's parent must be the root, or be in
        this pass or the one before.
        """
        names = np.concatenate([self._names, places.names()])
        order, earlier = np.argsort(names), len(self._names)
        found = np.searchsorted(names, places.parent_names(), sorter=order)
        parents = order[found.clip(max=len(names) - 1)]
        in_use = np.zeros(self.count + len(places.nodes), bool)
        in_use[self._paths[parents[(parents < earlier) & (places.depths > 1)]]] = True
        slots = np.flatnonzero(~in_use)[: len(places.nodes)]
        self.count = max(self.count, int(slots[-1]) + 1)

        deepest = int(places.depths.max())
        paths = np.empty((len(names), max(deepest, self._paths.shape[1])), np.int32)
        paths[:earlier, : self._paths.shape[1]] = self._paths
        paths[earlier:] = slots[:, None]
        for depth in range(max(int(places.depths.min()), 2), deepest + 1):
            rows = np.flatnonzero(places.depths == depth)
            paths[earlier + rows, : depth - 1] = paths[parents[rows], : depth - 1]
        self._names, self._paths = names[earlier:], paths[earlier:, :deepest].copy()
        return self._paths
