"""The array operations that ranking needs, which NumPy and torch spell differently.

Ranking is written once against these, so that it can run on a GPU without knowing torch. No result
has a shape that depends on values, so only `fetch` waits for a device.
"""

from typing import Any

import numpy as np

from gen_plugins.beam import _best
from gen_plugins.rows.arrays import Array

Vector = Any  # A one-dimensional array of the kind that the `Ops` at hand makes.


class Ops:
    """NumPy's."""

    xp: Any = np

    def send(self, values: Array) -> Vector:
        return values

    def fetch(self, *vectors: Vector) -> list[Array]:
        """Copy vectors to the host, all at once. They may come back as float64."""
        return list(vectors)

    def floats(self, values: Vector) -> Vector:
        return values.astype(np.float64)

    def integers(self, values: Vector) -> Vector:
        return values.astype(np.int64)

    def rows(self, counts: Array) -> Vector:
        """Each row's number, as many times as its count."""
        return np.repeat(np.arange(len(counts)), counts)

    def row_max(self, values: Vector, rows: Vector, count: int) -> Vector:
        """The largest of the values in each of `count` rows, and -inf in a row with none."""
        result = np.full(count, -np.inf)
        np.maximum.at(result, rows, values)
        return result

    def row_sum(self, values: Vector, rows: Vector, count: int) -> Vector:
        return np.bincount(rows, values, count)

    def best(self, keys: Vector, owners: Vector, wanted: Vector, limits: Array) -> Vector:
        """The places of each owner's largest `wanted` keys, up to its limit. It may add some -1.

        `owners` is sorted, and each that wants any has a limit above 0. Keys may be -inf but not
        NaN, and the earlier wins a tie.
        """
        return _best.best(keys, owners, wanted.view(np.uint8), limits)


HOST = Ops()
