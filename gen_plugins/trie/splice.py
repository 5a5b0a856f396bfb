"""One change to the positions of an array, which any number of parallel arrays then follow."""

from functools import cached_property

import numpy as np

from gen_plugins.rows.arrays import Array, Ragged
from gen_plugins.trie._splice import (
    Renumbering,
    accumulate,
    copy_lengths,
    copy_numbers,
    copy_runs,
    find_runs,
)


class Splice:
    """Removes some positions and inserts others. What lies between is copied in whole runs.

    Args:
        size: The length before the change.
        removed: int [n], the positions that go, sorted and distinct.
        before: int [inserted], sorted: the old position before which each new entry goes.

    Example:
        >>> splice = Splice(3, removed=np.array([0]), before=np.array([2]))
        >>> splice.apply(np.array([10, 20, 30]), np.array([25])).tolist()
        [20, 25, 30]
    """

    def __init__(self, size: int, removed: Array, before: Array) -> None:
        self.size, self.removed = size, np.ascontiguousarray(removed, np.int64)
        before = np.ascontiguousarray(before, np.int64)
        self.length = size - len(removed) + len(before)  # After the change.
        # The new position of each inserted entry is in `places`.
        *self._runs, self.places = find_runs(size, self.removed, before)

    @cached_property
    def renumbering(self) -> Renumbering:
        """The map from old positions to new ones."""
        return Renumbering(self.size, *self._runs)

    def moved(self, positions: Array) -> Array:
        """int32 [n]: where each of these old positions now is, or -1 if it was removed."""
        moved = positions.astype(np.int32)
        self.renumbering.apply(moved)
        return moved

    def kept(self, old: Array, length: int) -> Array:
        """The first `length` entries after the change, with 0 wherever `old` gives none."""
        out = np.zeros(length, old.dtype)
        copy_runs(np.ascontiguousarray(old), out, *self._runs)
        return out

    def apply(self, old: Array, new: Array) -> Array:
        """[length]: `old` [size] after the change, which inserts `new` [inserted]."""
        out = self.kept(old, self.length)
        out[self.places] = new
        return out

    def apply_to_positions(self, new: Array) -> Array:
        """int64 [length]: `apply` to an array that holds 0, 1, 2 and so on."""
        out = np.empty(self.length, np.int64)
        copy_numbers(out, *self._runs)
        out[self.places] = new
        return out

    def apply_to_optional(self, old: Array | None, new: Array | None) -> Array | None:
        """`apply`, where None stands for all zeros, in the result too."""
        if (either := new if old is None else old) is None:
            return None
        out = self.kept(either[:0] if old is None else old, self.length)
        out[self.places] = 0 if new is None else new
        return out if out.any() else None

    def kept_lengths(self, starts: Array, rows: int) -> Array:
        """[rows + 1]: 0, then `kept(np.diff(starts), rows)`. Its running total gives new starts."""
        out = np.zeros(rows + 1, starts.dtype)
        copy_lengths(starts, out[1:], *self._runs)
        return out

    def apply_to_rows(self, old: Ragged, new: Ragged) -> Ragged:
        """`apply` to rows of any lengths."""
        starts = self.kept_lengths(old.starts, self.length)
        starts[1:][self.places] = new.lengths
        accumulate(starts)
        values, (firsts, ends, targets) = np.empty(starts[-1], old.values.dtype), self._runs
        copy_runs(old.values, values, old.starts[firsts], old.starts[ends], starts[targets])
        copy_runs(new.values, values, new.starts[:-1], new.starts[1:], starts[self.places])
        return Ragged(values, starts)
