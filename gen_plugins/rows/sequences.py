"""Checks token sequences as users give them, and packs them flat."""

from array import array
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import numpy as np

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.rows._rows import length_range, pack_lists
from gen_plugins.rows.arrays import Array, Ragged, starts_of
from gen_plugins.rows.limits import MAX_ITEM_TOKENS, MAX_TOKEN_ID, check_item_count

Place = Callable[[int], str]  # What an error calls a row, such as "row 3" or "a.csv, line 5".


def row_number(row: int) -> str:
    return f"row {row}"


def as_sequences(given: Any, place: Place = row_number) -> Ragged:
    """Check and pack lists of token ids, an array [items, tokens] or a `Ragged`, as int32."""
    rows = as_rows(given, place)
    _check_ranges(rows, place)
    return Ragged(np.ascontiguousarray(rows.values, np.int32), rows.starts)


def as_rows(given: Any, place: Place) -> Ragged:
    """Pack the rows without checking the range of their integers."""
    if hasattr(given, "__array__"):
        given = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    if isinstance(given, Ragged):
        return given
    is_matrix = isinstance(given, np.ndarray) and given.dtype != object
    return _from_matrix(given, place) if is_matrix else _from_lists(given, place)


def packed(rows: Sequence[Sized], numbers: Iterable[float], dtype: Any = np.int64) -> Ragged:
    """Pack a flat run of `numbers` into rows that have the lengths of `rows`."""
    starts = starts_of(np.fromiter(map(len, rows), np.int64, len(rows)))
    return Ragged(np.fromiter(numbers, dtype, starts[-1]), starts)


def _from_matrix(matrix: Array, place: Place) -> Ragged:
    if matrix.shape[:1] == (0,):
        return Ragged(np.empty(0, np.int32), np.zeros(1, np.int64))
    if matrix.ndim != 2:
        raise InputError(f"an array of sequences is items x tokens, not of shape {matrix.shape}")
    check_item_count(len(matrix))  # These two come before anything is copied.
    if matrix.shape[1] > MAX_ITEM_TOKENS:
        raise _too_long(place(0), matrix.shape[1])
    if matrix.size and matrix.dtype.kind not in "iu":
        row = int(np.argmax((matrix != np.floor(matrix)).any(1))) if matrix.dtype.kind == "f" else 0
        raise InputTypeError(
            f"{place(row)}: token ids must be integers, but the array holds {matrix.dtype}"
        )
    starts = np.arange(len(matrix) + 1, dtype=np.int64)
    starts *= matrix.shape[1]
    return Ragged(matrix.reshape(-1), starts)


def _from_lists(lists: Any, place: Place) -> Ragged:
    if isinstance(lists, str | bytes) or not isinstance(lists, Iterable):
        raise InputTypeError(f"sequences must be lists of token ids, not {lists!r:.60}")
    if type(lists) is list and (arrays := pack_lists(lists)):
        return Ragged(*arrays)  # The loop below takes all else, and names a bad row.
    values, starts = array("q"), array("q", [0])
    for row, tokens in enumerate(lists):
        if isinstance(tokens, str | bytes):
            raise InputTypeError(f"{place(row)} is text, not token ids; use Trie.from_strings")
        try:
            tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
            if not isinstance(tokens, list):
                if isinstance(tokens, set | frozenset | dict):
                    raise TypeError("it has no order")
                tokens = list(tokens)
            if bool in map(type, tokens):
                raise TypeError("it holds a boolean")
            values.fromlist(tokens)
        except TypeError as error:
            raise InputTypeError(
                f"{place(row)}: {tokens!r:.60} is not a list of integer token ids: {error}"
            ) from None
        except OverflowError:
            raise InputError(f"{place(row)}: a token id is outside 0 to {MAX_TOKEN_ID}") from None
        starts.append(len(values))
    return Ragged(np.frombuffer(values, np.int64), np.frombuffer(starts, np.int64))


def _too_long(where: str, length: int) -> InputError:
    limit = f"the limit is {MAX_ITEM_TOKENS:,}"
    return InputError(f"{where}: the item has {length:,} tokens, and {limit}")


def _check_ranges(rows: Ragged, place: Place) -> None:
    if not len(rows):
        return
    values, (shortest, longest) = rows.values, length_range(rows.starts)
    if shortest <= 0:
        raise InputError(f"{place(int(rows.lengths.argmin()))}: the item is empty")
    if longest > MAX_ITEM_TOKENS:
        raise _too_long(place(int(rows.lengths.argmax())), longest)
    if values.min() < 0 or (values.itemsize >= 4 and values.max() > MAX_TOKEN_ID):
        at = int(np.argmax((values < 0) | (values > MAX_TOKEN_ID)))
        problem = "negative" if values[at] < 0 else f"above the limit of {MAX_TOKEN_ID}"
        raise InputError(f"{place(rows.row_at(at))}: token id {values[at]} is {problem}")
