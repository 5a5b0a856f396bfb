"""Gives each node that is run a slot, where every layer keeps its state."""

import numpy as np

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.rows.arrays import Array


class Slots:
    """A slot is used again once no node of a batch descends from its holder.

    Args:
        keeps: bool [prompts], whose nodes all keep their slots. An exact search needs that, since
            it comes back to nodes of earlier passes.
    """

    def __init__(self, keeps: Array | None = None) -> None:
        self.count = 0  # How many slots the engine must have.
        self._keeps = keeps if keeps is not None and keeps.any() else None
        # The nodes that may be parents in the next batch: their sorted keys, and their paths.
        self._keys: Array = np.empty(0, np.int64)
        self._paths: Array = np.empty((0, 0), np.int32)
        self._held: Array = self._keys

    def hold(self, keys: Array) -> None:
        """Let the nodes with these keys, of the last batch or the next, be parents at any time."""
        self._held = np.union1d(self._held, keys) if len(keys) else self._held

    def assign(self, nodes: NodeBatch) -> Array:
        """int32 [nodes, greatest depth]: the slots from the root's child down to each node.

        A shorter path repeats the node's own slot. Each node's parent must be the root, be in this
        batch or the one before, be held, or belong to a prompt that keeps its slots.
        """
        keys, parent_keys, depths = nodes.keys(), nodes.parent_keys(), nodes.depths
        parents = keys.searchsorted(parent_keys).clip(max=nodes.size - 1)
        is_nested = keys[parents] == parent_keys
        continuing = np.flatnonzero(~is_nested & (depths > 1))
        inherited = self._paths[self._keys.searchsorted(parent_keys[continuing])]
        kept = (
            continuing[:0] if self._keeps is None else np.flatnonzero(self._keeps[self._keys >> 32])
        )
        if len(self._held):
            kept = np.union1d(kept, np.flatnonzero(np.isin(self._keys, self._held)))

        in_use = np.zeros(self.count + nodes.size, bool)
        in_use[inherited] = in_use[self._paths[kept]] = True
        slots = np.flatnonzero(~in_use)[: nodes.size]
        self.count = max(self.count, int(slots[-1]) + 1)

        deepest = int(depths.max())
        paths = np.empty((nodes.size, max(deepest, self._paths.shape[1])), np.int32)
        paths[continuing, : inherited.shape[1]] = inherited
        is_own = np.arange(paths.shape[1]) >= depths[:, None] - 1
        np.copyto(paths, slots[:, None], "unsafe", where=is_own)
        for depth in np.unique(depths[is_nested]).tolist() if is_nested.any() else ():
            rows = np.flatnonzero(is_nested & (depths == depth))
            paths[rows, : depth - 1] = paths[parents[rows], : depth - 1]
        self._remember(keys, paths, kept)
        return np.ascontiguousarray(paths[:, :deepest])

    def _remember(self, keys: Array, paths: Array, kept: Array) -> None:
        if len(kept):
            older = np.pad(
                self._paths[kept], [(0, 0), (0, paths.shape[1] - self._paths.shape[1])], "edge"
            )
            keys, paths = np.concatenate([self._keys[kept], keys]), np.concatenate([older, paths])
            order = np.argsort(keys)
            keys, paths = keys[order], paths[order]
        self._keys, self._paths = keys, paths
