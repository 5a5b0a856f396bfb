"""Rows of any lengths, held in two flat arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gen_plugins.rows._rows import mark_tokens

Array = NDArray[Any]

_DENSE_VOCABULARY = 2**24  # Up to this id, a table of flags finds the distinct tokens.
_AT_ONCE = 16_384  # A call over this many Python values holds the GIL for about a millisecond.


def pieces(values: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """A long list in pieces, between which other threads may run. An empty list is one piece."""
    return (values[at : at + _AT_ONCE] for at in range(0, len(values) or 1, _AT_ONCE))


def starts_of(lengths: Array) -> Array:
    """Turn row lengths [rows] into offsets [rows + 1]: each row's start, and the last's end."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=starts[1:])
    return starts


def distinct(*arrays: Array) -> Array:
    """The sorted distinct values of 1-D arrays. `np.unique` takes ten times as long."""
    values = np.concatenate(arrays)
    values.sort()
    is_new = values[1:] != values[:-1]
    return values if is_new.all() else np.concatenate([values[:1], values[1:][is_new]])


def distinct_tokens(tokens: Array) -> Array:
    """The sorted distinct ids among `tokens` [n]."""
    highest = int(tokens.max())
    if highest > _DENSE_VOCABULARY:
        return distinct(tokens)
    seen = np.zeros(highest + 1, np.uint8)
    mark_tokens(tokens, seen)
    return np.flatnonzero(seen.view(bool)).astype(np.int32)


def spans(firsts: Array, lengths: Array) -> Array:
    """The ranges `firsts[i]` to `firsts[i] + lengths[i]`, joined."""
    starts = starts_of(lengths)
    return np.repeat(firsts - starts[:-1], lengths) + np.arange(starts[-1])


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row `i` is `values[starts[i]:starts[i + 1]]`."""

    values: Array  # [values]
    starts: Array  # int64 [rows + 1]

    def __len__(self) -> int:
        return len(self.starts) - 1

    def row_at(self, position: int) -> int:
        """The row that holds `values[position]`."""
        return int(np.searchsorted(self.starts, position, "right")) - 1

    @property
    def lengths(self) -> Array:
        return np.diff(self.starts)

    def take(self, rows: Array) -> "Ragged":
        lengths = self.starts[rows + 1] - self.starts[rows]
        return Ragged(self.values[spans(self.starts[rows], lengths)], starts_of(lengths))

    def keep(self, mask: Array) -> "Ragged":
        """The rows where `mask` [rows] is set. It needs far less memory than `take`."""
        lengths = self.lengths
        return Ragged(self.values[np.repeat(mask, lengths)], starts_of(lengths[mask]))

    def where(self, mask: Array) -> "Ragged":
        """The same rows, with only the values where `mask` [values] is set."""
        return Ragged(self.values[mask], starts_of(mask)[self.starts])

    def tolist(self) -> list[list[int]]:
        values, starts = self.values.tolist(), self.starts.tolist()
        return [values[starts[i] : starts[i + 1]] for i in range(len(self))]

    @staticmethod
    def join(parts: Sequence["Ragged"]) -> "Ragged":
        if len(parts) == 1:
            return parts[0]
        lengths = np.concatenate([part.lengths for part in parts])
        return Ragged(np.concatenate([part.values for part in parts]), starts_of(lengths))

    @staticmethod
    def interleave(parts: Sequence["Ragged"]) -> "Ragged":
        """The first row of each part, then the second of each, and so on."""
        if len(parts) == 1:
            return parts[0]
        order = np.arange(len(parts) * len(parts[0])).reshape(len(parts), -1).T.ravel()
        return Ragged.join(parts).take(order)
