"""Item ids: integers or text, in flat arrays, where 17 and "17" are the same id."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.rows._rows import hash_texts, pack_lists, read_integers, same_texts, spell_integers
from gen_plugins.rows.arrays import Array, Ragged, pieces, starts_of

ItemId = int | str

INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")  # An integer as Python prints it, so not "007".


@dataclass(frozen=True, eq=False)
class Ids:
    """One id per item."""

    keys: Array  # int64 [items]: an integer id's bits, or the hash of a text id
    unsigned: bool = False
    text: Ragged | None = None  # UTF-8, with a row for each item
    integers: Array | None = None  # uint8 [items]: 1 for a text id that was given as an integer

    def __len__(self) -> int:
        return len(self.keys)

    def tolist(self, items: Array) -> list[ItemId]:
        if self.text is None:
            return self.keys[items].view(np.uint64 if self.unsigned else np.int64).tolist()
        data, starts = self.text.values.data, self.text.starts
        spans = zip(starts[items].tolist(), starts[items + 1].tolist(), strict=True)
        texts = [str(data[start:end], errors="replace") for start, end in spans]
        if self.integers is None:
            return list(texts)
        return [
            int(text) if integer and INTEGER.fullmatch(text) else text
            for text, integer in zip(texts, self.integers[items], strict=True)
        ]

    def select(self, items: Array) -> "Ids":
        """The ids of some items, given as their numbers or as a mask."""
        text = self.text
        if text is not None:
            text = text.keep(items) if items.dtype == bool else text.take(items)
        integers = None if self.integers is None else self.integers[items]
        keys = self.keys[items]
        return Ids(keys, self.unsigned and bool((keys < 0).any()), text, integers)

    def are_row_numbers(self) -> bool:
        """Whether the ids are 0, 1, 2 and so on, which a trie need not store."""
        keys = self.keys
        has_the_ends = self.text is None and keys[0] == 0 and keys[-1] == len(keys) - 1
        return bool(has_the_ends and (keys[:-1] < keys[1:]).all())

    def like(self, other: "Ids") -> "Ids | None":
        """These ids in the form that `other` has, or None if that cannot hold them."""
        if other.text is not None:
            return self.as_text()
        fits = self.text is None and (self.unsigned == other.unsigned or (self.keys >= 0).all())
        return Ids(self.keys, other.unsigned) if fits else None

    def as_text(self) -> "Ids":
        if self.text is not None:
            return self
        text = Ragged(*spell_integers(np.ascontiguousarray(self.keys), self.unsigned))
        return Ids.from_utf8(text, np.ones(len(self), np.uint8) if len(self) else None)

    def as_integers(self, *, unsigned: bool) -> tuple[Array, Array]:
        """Each id's key in an integer column of this signedness, and whether that can hold it."""
        if self.text is None:
            return self.keys, (self.keys >= 0) | (unsigned == self.unsigned)
        keys, rows = read_integers(self.text.values, self.text.starts), np.arange(len(self))
        return keys, same_texts(self.text, rows, Ragged(*spell_integers(keys, unsigned)), rows)

    def equals(self, rows: Array, other: "Ids", other_rows: Array) -> Array:
        """bool [rows]: whether each of these ids is that of `other`, which has the same form."""
        same = self.keys[rows] == other.keys[other_rows]
        if self.text is not None:  # Hashes can collide.
            rows, other_rows = (each[same].astype(np.int64) for each in (rows, other_rows))
            same[same.copy()] = same_texts(self.text, rows, other.text, other_rows)
        return same

    @staticmethod
    def from_utf8(text: Ragged, integers: Array | None = None) -> "Ids":
        return Ids(hash_texts(text.values, text.starts), text=text, integers=integers)

    @staticmethod
    def join(parts: Sequence["Ids"]) -> "Ids":
        if all(part.text is None for part in parts):
            unsigned = any(part.unsigned for part in parts)
            if not unsigned or all(part.unsigned or (part.keys >= 0).all() for part in parts):
                return Ids(np.concatenate([part.keys for part in parts]), unsigned)
        parts = [part.as_text() for part in parts]
        flags = None
        if any(part.integers is not None for part in parts):
            flags = np.concatenate(
                [np.zeros(len(p), np.uint8) if p.integers is None else p.integers for p in parts]
            )
        text = Ragged.join([part.text for part in parts if part.text is not None])
        return Ids(np.concatenate([part.keys for part in parts]), False, text, flags)


def as_ids(given: Any, name: str = "item_ids") -> Ids:
    """Check and pack a list or array of ids. `name` is what errors call it."""
    if isinstance(given, Ids):
        return given
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise InputTypeError(f"{name} must be a list of ints or strings, not {given!r:.60}")
    if hasattr(given, "__array__"):
        array = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
        if array.ndim != 1:
            raise InputError(f"{name} must have one dimension, but has shape {array.shape}")
        if array.dtype.kind in "iu":
            keys = array.astype(np.int64)
            return Ids(keys, unsigned=array.dtype == np.uint64 and bool((keys < 0).any()))
        given = array.tolist()
    values = given if type(given) is list else list(given)
    if (plain := pack_lists([values])) is not None:
        return Ids(plain[0])
    kinds = {kind for piece in pieces(values) for kind in set(map(type, piece))}
    for kind in kinds:
        if kind is bool or not issubclass(kind, int | str | np.integer):
            row = next(row for row, value in enumerate(values) if type(value) is kind)
            raise InputTypeError(
                f"{name}, row {row}: an item id is an int or a string, not {values[row]!r:.60}"
            )
    if not any(issubclass(kind, str) for kind in kinds):
        values = list(map(int, values))
        with suppress(OverflowError):
            return Ids(np.array(values, np.int64))
        if (low := min(values)) < -(2**63) or max(values) >= 2**64:
            raise InputError(f"{name} holds an integer of over 64 bits; give it as a string")
        if low >= 0:
            return Ids(np.array(values, np.uint64).view(np.int64), unsigned=True)
    try:
        return Ids.join(list(map(_text_ids, pieces(values))))
    except UnicodeEncodeError as error:
        raise InputError(f"{name}: {error.object!r:.60} is not valid Unicode") from None


def _text_ids(values: Sequence[ItemId]) -> Ids:
    integers = np.zeros(len(values), np.uint8)
    if set(map(type, values)) != {str}:
        integers[:] = [not isinstance(value, str) for value in values]
        values = list(map(str, values))
    encoded = list(map(str.encode, values))  # type: ignore[arg-type]
    starts = starts_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    text = Ragged(np.frombuffer(b"".join(encoded), np.uint8), starts)
    return Ids.from_utf8(text, integers if integers.any() else None)
