"""Attributes: a value for each item, in flat arrays."""

import datetime
import decimal
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, Literal

import numpy as np

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.rows._words import parse_instants, search_words
from gen_plugins.rows.arrays import Array, Ragged, spans, starts_of
from gen_plugins.rows.limits import MAX_ATTRIBUTE_NAME, MAX_ATTRIBUTES

Kind = Literal["null", "boolean", "integer", "number", "string", "strings"]
DTYPES: dict[str, Any] = {"null": bool, "boolean": bool, "integer": np.int64, "number": np.float64}
DTYPES |= {"string": np.int32, "strings": np.int32}
DESCRIPTIONS = {"boolean": "true or false", "integer": "numbers", "number": "numbers"}
DESCRIPTIONS |= {"string": "strings", "strings": "strings", "null": "nulls"}
_KINDS: dict[Any, Kind] = {
    bool | np.bool_: "boolean",
    int | np.integer: "integer",
    float | np.floating | decimal.Decimal: "number",
    str | datetime.date: "string",  # Dates and times are kept in ISO 8601.
    list | tuple | set | frozenset | np.ndarray: "strings",
}
_EXACT_IN_A_FLOAT = 2**53


def remainder(number: Any) -> float:
    """What a whole number loses by becoming a float. It is 0 for any other number."""
    is_large = _EXACT_IN_A_FLOAT < abs(number) < 2**1023
    return float(int(number) - int(float(number))) if is_large and number == int(number) else 0.0


@dataclass(frozen=True, eq=False)
class Words:
    """Distinct strings in UTF-8, sorted. A string is stored as its place here."""

    text: Ragged

    def __len__(self) -> int:
        return len(self.text)

    def tolist(self) -> list[bytes]:
        text = self.text.values.tobytes()
        return [text[start:end] for start, end in pairwise(self.text.starts.tolist())]

    def search(self, wanted: "Words") -> tuple[Array, Array]:
        """How many words sort before each of `wanted` (int64 [n]), and whether it is here (bool).

        `wanted` need not be sorted or distinct.
        """
        own, other = self.text, wanted.text
        return search_words(own.values, own.starts, other.values, other.starts)

    @cached_property
    def instants(self) -> Array:
        """complex128 [words]: the moment that each names in ISO 8601, or NaN if it names none.

        Without an offset, a time is in UTC. The real part is the whole seconds since 1970, and the
        imaginary part their fraction. NumPy orders complex numbers by one part and then the other,
        so nanoseconds are not rounded away.
        """
        return parse_instants(self.text.values, self.text.starts)

    @property
    def starts_with_a_date(self) -> bool:
        """Whether the first word is in ISO 8601. Unlike `instants`, it parses no other."""
        return bool((~np.isnan(parse_instants(self.text.values, self.text.starts[:2]))).any())

    @staticmethod
    def of(words: Sequence[bytes]) -> "Words":
        starts = starts_of(np.fromiter(map(len, words), np.int64, len(words)))
        return Words(Ragged(np.frombuffer(b"".join(words), np.uint8), starts))


@dataclass(frozen=True, eq=False)
class Attribute:
    """One column. For an item that is null, `values` holds 0, or for lists nothing."""

    kind: Kind
    values: Array  # [items], of the kind's dtype; for lists, [entries of all items].
    nulls: Array | None = None  # bool [items]
    words: Words | None = None  # For strings and lists of them.
    starts: Array | None = None  # For lists: int64 [items + 1], into `values`.
    # For numbers, if a float rounds some integers: float64 [items], the `remainder` of each.
    remainders: Array | None = None

    def __len__(self) -> int:
        return len(self.values) if self.starts is None else len(self.starts) - 1

    @property
    def holds_dates(self) -> bool:
        """Whether every value is an ISO 8601 string."""
        words = self.words if self.kind == "string" else None
        return bool(words and words.starts_with_a_date and not np.isnan(words.instants).any())

    def with_few_words(self) -> "Attribute":
        """The same column, without the words that none of its items has."""
        if not self.words:
            return self
        used, values = np.unique(self.values, return_inverse=True)
        words = Words(self.words.text.take(used))
        return replace(self, values=values.astype(np.int32), words=words)

    def select(self, items: Array) -> "Attribute":
        """The column for some items, given as numbers (int [n]) or as a mask (bool [items])."""
        nulls = None if self.nulls is None else self.nulls[items]
        if self.starts is None:
            remainders = None if self.remainders is None else self.remainders[items]
            return replace(self, values=self.values[items], nulls=nulls, remainders=remainders)
        lists = Ragged(self.values, self.starts)
        lists = lists.keep(items) if items.dtype == bool else lists.take(items)
        return replace(self, values=lists.values, starts=lists.starts, nulls=nulls)

    def differs(self, items: Array, others: Array) -> Array:
        """bool [n]: whether each of `items` has another value than its counterpart in `others`."""
        one, other = self.select(items), self.select(others)
        differs = one._nulls() != other._nulls()
        if one.starts is None or other.starts is None:
            return differs | (one.exact() != other.exact())
        lengths = np.diff(one.starts)
        differs |= lengths != np.diff(other.starts)
        lengths[differs] = 0
        entries = one.values[spans(one.starts[:-1], lengths)]
        unequal = entries != other.values[spans(other.starts[:-1], lengths)]
        differs[np.repeat(np.arange(len(items)), lengths)[unequal]] = True
        return differs

    def exact(self) -> Array:
        """The values. Any remainders become their imaginary parts, by which NumPy breaks ties."""
        return self.values if self.remainders is None else self.values + 1j * self.remainders

    def _nulls(self) -> Array:
        return np.zeros(len(self), bool) if self.nulls is None else self.nulls

    def widened(self, kind: Kind) -> "Attribute":
        """Widens the column: nulls to any kind, integers to numbers, or strings to lists of one."""
        if kind == self.kind:
            return self
        words = self.words or (Words.of([]) if kind in ("string", "strings") else None)
        is_null = self.kind == "null"
        values = np.zeros(len(self), DTYPES[kind]) if is_null else self.values.astype(DTYPES[kind])
        if self.kind == "integer":
            return Attribute(kind, values, self.nulls, remainders=_remainders(self.values, values))
        if kind != "strings":
            return Attribute(kind, values, self.nulls, words)
        filled = ~self._nulls()
        return Attribute(kind, values[filled], self.nulls, words, starts_of(filled))

    @staticmethod
    def of_nulls(count: int) -> "Attribute":
        return Attribute("null", np.zeros(count, bool), np.ones(count, bool))

    @staticmethod
    def join(name: str, parts: Sequence["Attribute"]) -> "Attribute":
        """Concatenates columns in their widest kind."""
        kind = common_kind(name, {part.kind for part in parts})
        parts = [part.widened(kind) for part in parts]
        nulls = None
        if any(part.nulls is not None for part in parts):
            nulls = np.concatenate([part._nulls() for part in parts])
        if parts[0].words is None:
            exact = np.concatenate([part.exact() for part in parts])
            if exact.dtype == complex:
                return Attribute(kind, exact.real.copy(), nulls, remainders=exact.imag.copy())
            return Attribute(kind, exact, nulls)
        listed = [part.words.tolist() if part.words else [] for part in parts]
        places = {word: at for at, word in enumerate(sorted(set(chain.from_iterable(listed))))}
        tables = [np.array([places[word] for word in own], np.int32) for own in listed]
        values = [t[p.values] if len(t) else p.values for t, p in zip(tables, parts, strict=True)]
        lengths = [np.diff(part.starts) for part in parts if part.starts is not None]
        starts = starts_of(np.concatenate(lengths)) if lengths else None
        joined = np.concatenate(values)
        if nulls is not None and starts is None:
            joined[nulls] = 0
        return Attribute(kind, joined, nulls, Words.of(list(places)), starts)


Attributes = Mapping[str, Attribute]


def common_kind(name: str, kinds: set[Kind]) -> Kind:
    """The kind that holds all of these. `name` is the attribute's, for the error if none does."""
    kinds = kinds - {"null"}
    for narrow, wide in ("integer", "number"), ("string", "strings"):
        kinds -= {narrow} if wide in kinds else set()
    if len(kinds) > 1:
        held = " and ".join(sorted(DESCRIPTIONS[kind] for kind in kinds))
        raise InputTypeError(f"the attribute {name!r} mixes {held}")
    return kinds.pop() if kinds else "null"


def check_names(names: Iterable[Any]) -> None:
    names = list(names)
    if len(names) > MAX_ATTRIBUTES:
        raise InputError(f"{len(names):,} attributes are over the limit of {MAX_ATTRIBUTES}")
    for name in names:
        if not isinstance(name, str):
            raise InputTypeError(f"an attribute's name is a string, not {name!r:.60}")
        if not 0 < len(name) <= MAX_ATTRIBUTE_NAME or name[0] == "$" or not name.isprintable():
            raise InputError(
                f"{name!r:.60} cannot name an attribute: it takes 1 to {MAX_ATTRIBUTE_NAME} "
                "printable characters, and no $ first"
            )


def as_attributes(given: Any, rows: int) -> dict[str, Attribute]:
    """Checks and packs a mapping of columns, or a data frame, with `rows` values in each."""
    if given is None:
        return {}
    if not hasattr(given, "keys"):
        raise InputTypeError(f"attributes must map names to columns, not {given!r:.60}")
    check_names(given.keys())
    columns = {name: as_attribute(name, given[name]) for name in given.keys()}  # noqa: SIM118
    for name, column in columns.items():
        if len(column) != rows:
            raise InputError(
                f"the attribute {name!r} has {len(column):,} values for {rows:,} items"
            )
    return columns


def as_attribute(name: str, given: Any, place: Callable[[int], str] = "row {}".format) -> Attribute:
    """Checks and packs one column. None and NaN are null."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InputTypeError(f"the attribute {name!r} must be a list of values, not {given!r:.60}")
    if hasattr(given, "to_pylist"):  # Arrow
        given = given.to_pylist()
    elif hasattr(given, "to_list") and _would_round(given):
        given = given.to_list()
    elif hasattr(given, "__array__"):
        array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
        if array.ndim == 1 and array.dtype.kind in "biuf" and not np.ma.is_masked(given):
            return _of_numbers(name, array)
        if array.dtype.kind == "M":
            given = array.astype("M8[us]" if array.dtype != "M8[D]" else "M8[D]").tolist()
        else:
            given = np.ma.asarray(given, object).tolist()
    values = [None if _is_missing(value) else value for value in given]
    kinds = {kind: _kind_of(kind) for kind in set(map(type, values)) - {type(None)}}
    for row, value in enumerate(values if None in kinds.values() else ()):
        if value is not None and kinds[type(value)] is None:
            raise _wrong(name, place(row), value)
    try:
        kind = common_kind(name, {each for each in kinds.values() if each})
    except InputTypeError as error:
        first, *rest = (n for n, value in enumerate(values) if value is not None)
        family = DESCRIPTIONS[kinds[type(values[first])] or "null"]
        row = next(n for n in rest if DESCRIPTIONS[kinds[type(values[n])] or "null"] != family)
        raise InputTypeError(f"{place(row)}: {error}, such as {values[row]!r:.60}") from None
    flags = np.fromiter((value is None for value in values), bool, len(values))
    nulls = flags if flags.any() else None
    if kind in ("string", "strings"):
        return _of_strings(name, kind, values, nulls, place)
    try:
        packed = np.array([value or 0 for value in values], DTYPES[kind])
    except OverflowError:
        raise _too_large(name) from None
    remainders = _remainders(values, packed) if kind == "number" else None
    return Attribute(kind, packed, nulls, remainders=remainders)


def _remainders(given: Any, rounded: Array) -> Array | None:
    """float64 [items]: what each number lost in `rounded`. None if nothing was lost."""
    lost = np.zeros(len(rounded))
    for row in np.flatnonzero(abs(rounded) >= _EXACT_IN_A_FLOAT).tolist():
        value = given[row]
        lost[row] = remainder(value.item() if isinstance(value, np.generic) else value)
    return lost if lost.any() else None


def _would_round(series: Any) -> bool:
    """Whether NumPy could round a data frame's column: it makes floats of integers with nulls."""
    array = np.asarray(series)
    return array.dtype == np.float64 and bool((abs(array) >= _EXACT_IN_A_FLOAT).any())


def _is_missing(value: Any) -> bool:
    if isinstance(value, float | np.floating | decimal.Decimal):
        return value != value
    return type(value).__name__ in ("NAType", "NaTType")  # The nulls of pandas.


def _kind_of(kind: type) -> Kind | None:
    return next((name for types, name in _KINDS.items() if issubclass(kind, types)), None)


def _of_numbers(name: str, array: Array) -> Attribute:
    """Packs a flat array of booleans, integers or floats. NaN is null."""
    if array.dtype.kind != "f":
        if array.dtype == np.uint64 and len(array) and array.max() >= 2**63:
            raise _too_large(name)
        kind: Kind = "boolean" if array.dtype == bool else "integer"
        return Attribute(kind, array.astype(DTYPES[kind]))
    values = array.astype(np.float64)
    if array.dtype.itemsize < 8:  # So that a float32 of 19.99 equals 19.99.
        distinct, places = np.unique(array, return_inverse=True)
        values = distinct.astype(str).astype(np.float64)[places]
    if not (nulls := np.isnan(values)).any():
        return Attribute("number", values)
    values[nulls] = 0
    return Attribute("number", values, nulls)


def _of_strings(
    name: str, kind: Kind, values: list[Any], nulls: Array | None, place: Callable[[int], str]
) -> Attribute:
    starts, flat = None, values
    if kind == "strings":
        lists = [() if v is None else (v,) if _kind_of(type(v)) == "string" else v for v in values]
        starts = starts_of(np.fromiter(map(len, lists), np.int64, len(lists)))
        flat = [entry for own in lists for entry in own]
        for at, entry in enumerate(flat):
            if not isinstance(entry, str | datetime.date):
                row = int(np.searchsorted(starts, at, "right")) - 1
                raise _wrong(name, place(row), values[row])
    try:
        used = set(flat) - {None}
        texts = {v: (v if isinstance(v, str) else v.isoformat()).encode() for v in used}
    except UnicodeEncodeError as error:
        raise InputError(
            f"the attribute {name!r}: {error.object!r:.60} is not valid Unicode"
        ) from None
    words = sorted(set(texts.values()))
    places = {word: at for at, word in enumerate(words)}
    codes = {None: 0} | {value: places[text] for value, text in texts.items()}
    packed = np.fromiter(map(codes.__getitem__, flat), np.int32, len(flat))
    return Attribute(kind, packed, nulls, Words.of(words), starts)


def _wrong(name: str, place: str, value: Any) -> InputTypeError:
    return InputTypeError(
        f"{place}: the attribute {name!r} is {value!r:.60}, not a string, a number, a boolean, "
        "a list of strings or null"
    )


def _too_large(name: str) -> InputError:
    return InputError(f"the attribute {name!r} has an integer of over 63 bits; give it as a string")
