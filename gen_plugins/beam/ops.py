"""The few array operations that NumPy and torch spell differently.

The search is written once against these, so that it runs on a GPU without knowing torch.
"""

from typing import Any

import numpy as np

from gen_plugins.trie.arrays import Array
from gen_plugins.trie.nodes import Nodes

Vector = Any  # A one-dimensional array of the kind that the `Ops` at hand makes.


class Ops:
    """NumPy's."""

    xp: Any = np
    device: Any = "cpu"

    def arrays(self, nodes: Nodes) -> Any:
        """An object with the arrays of `nodes`, as vectors."""
        return nodes

    def to_host(self, values: Vector) -> Array:
        return values

    def repeat(self, values: Vector, counts: Vector) -> Vector:
        return np.repeat(values, counts)

    def kth_largest(self, values: Vector, k: int) -> Vector:
        return np.partition(values, -k)[-k]

    def row_max(self, values: Vector, rows: Vector, count: int) -> Vector:
        """The largest of the values in each of `count` rows, and -inf in a row with none."""
        result = self.full(count, -np.inf)
        np.maximum.at(result, rows, values)
        return result

    def row_sum(self, values: Vector, rows: Vector, count: int) -> Vector:
        return np.bincount(rows, values, count)

    # What follows serves both libraries.

    def integers(self, values: Any) -> Vector:
        return self.xp.asarray(values, dtype=self.xp.int64, device=self.device)

    def floats(self, values: Any) -> Vector:
        return self.xp.asarray(values, dtype=self.xp.float64, device=self.device)

    def full(self, count: int, value: float) -> Vector:
        dtype = self.xp.int64 if isinstance(value, int) else self.xp.float64
        return self.xp.full((count,), value, dtype=dtype, device=self.device)

    def arange(self, count: int) -> Vector:
        return self.xp.arange(count, device=self.device)

    def indices(self, mask: Vector) -> Vector:
        return self.xp.where(mask)[0]

    def best(self, keys: Vector, count: int) -> Vector:
        """The places of the `count` largest keys, in order of place. The earlier wins a tie."""
        if len(keys) <= count:
            return self.arange(len(keys))
        cut = self.kth_largest(keys, count)
        above, tied = keys > cut, keys == cut
        return self.indices(above | (tied & (self.xp.cumsum(tied, 0) <= count - above.sum())))

    def reach(self, arrays: Any, nodes: Vector) -> Vector:
        """The fewest further tokens that complete an item, with any filter applied."""
        xp, inner = self.xp, len(arrays.reach)
        stored = self.integers(arrays.reach[nodes.clip(max=inner - 1)]) & 0xFFFF
        reach = xp.where(nodes < inner, stored, 0)
        if len(arrays.changed):
            at = xp.searchsorted(arrays.changed, nodes).clip(max=len(arrays.changed) - 1)
            reach = xp.where(arrays.changed[at] == nodes, arrays.changed_reach[at], reach)
        return reach

    def children(self, arrays: Any, nodes: Vector) -> tuple[Vector, Vector]:
        """The first child of each node, and the number of its children: none for node -1."""
        at = nodes.clip(0, len(arrays.reach) - 1)
        first = self.integers(arrays.offsets[at])
        return first, self.xp.where(at == nodes, arrays.offsets[at + 1] - first, 0)


HOST = Ops()
