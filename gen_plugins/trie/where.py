"""`where`: the subset of MongoDB's filters that vector stores use, over a trie's attributes."""

import json
import math
import re
from collections.abc import Mapping
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from gen_plugins.catalog.dates import looks_like_a_date
from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.rows.arrays import Array, Ragged, starts_of
from gen_plugins.rows.attributes import DESCRIPTIONS, Attribute, Attributes, Words, remainder

MAX_DEPTH, MAX_CONDITIONS, MAX_VALUES = 16, 256, 100_000

_ORDERINGS = {"$lt": np.less, "$lte": np.less_equal, "$gt": np.greater, "$gte": np.greater_equal}
_MEMBERSHIPS = {"$eq": "$in", "$ne": "$nin", "$in": "$in", "$nin": "$nin"}
_FEW = 8  # Up to here, comparing with each value beats a search.
_FAMILIES = {bool: "boolean", int: "number", float: "number", str: "string"}
_DATE_LENGTH = len("2020-01-01")
_ISO_START = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_SLOT_BITS = 22  # With `MAX_VALUES` in this many slots, 2% of other values share a slot with one.
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio.


class Condition(NamedTuple):
    operator: str  # $in, $nin, or an ordering.
    name: str
    values: tuple[Any, ...]


class Junction(NamedTuple):
    operator: str  # $and or $or
    parts: tuple["Condition | Junction", ...]


Where = Condition | Junction  # Checked and hashable.


def parse(where: Any, attributes: Attributes) -> Where | None:
    """Checks a filter against the attributes and the limits. None for one that asks nothing."""
    is_empty = isinstance(where, Mapping) and not where
    return None if is_empty else _Parser(attributes).all_of(where, 1)


def from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"where is nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise InputError(f"where is not valid JSON: {error!s:.200}") from None


class _Parser:
    def __init__(self, attributes: Attributes) -> None:
        self._attributes, self._conditions, self._values = attributes, 0, 0

    def all_of(self, where: Any, depth: int) -> Where:
        if not isinstance(where, Mapping):
            raise InputTypeError(f"where must map attributes to values, not {_shown(where)}")
        if not where:
            raise InputError("where holds an empty filter")
        if depth > MAX_DEPTH:
            raise InputError(f"where is nested more than {MAX_DEPTH} deep")
        parts = [part for key, value in where.items() for part in self._entry(key, value, depth)]
        return parts[0] if len(parts) == 1 else Junction("$and", tuple(parts))

    def _entry(self, key: Any, value: Any, depth: int) -> list[Where]:
        if key in ("$and", "$or"):
            if not isinstance(value, list | tuple) or not value:
                raise InputTypeError(f"where: {key} takes a list of filters, not {_shown(value)}")
            return [Junction(key, tuple(self.all_of(part, depth + 1) for part in value))]
        if key not in self._attributes:
            if str(key).startswith("$"):
                raise InputError(f"where: {_shown(key)} cannot stand here; only $and and $or can")
            known = ", ".join(self._attributes) or "none. Build it with --attribute"
            raise InputError(f"where: unknown attribute {_shown(key)}. This trie has: {known:.500}")
        if isinstance(value, Mapping) and not value:
            raise InputError(f"where: {key} has no operator")
        tests = value if isinstance(value, Mapping) else {"$eq": value}
        return [self._condition(key, *test) for test in tests.items()]

    def _condition(self, name: str, operator: Any, given: Any) -> Condition:
        if operator not in _ORDERINGS and operator not in _MEMBERSHIPS:
            known = " ".join([*_MEMBERSHIPS, *_ORDERINGS])
            raise InputError(
                f"where: unknown operator {_shown(operator)} for {name}. There are {known}"
            )
        given = given.tolist() if hasattr(given, "tolist") else given
        values = given if operator in ("$in", "$nin") else [given]
        if not isinstance(values, list | tuple | set | frozenset | range):
            raise InputTypeError(f"where: {operator} for {name} takes a list, not {_shown(given)}")
        self._conditions, self._values = self._conditions + 1, self._values + len(values)
        if self._conditions > MAX_CONDITIONS or self._values > MAX_VALUES:
            raise InputError(f"where has over {MAX_CONDITIONS} conditions or {MAX_VALUES:,} values")
        kind = self._attributes[name].kind
        if operator in _ORDERINGS and (given is None or isinstance(given, bool)):
            raise InputTypeError(f"where: {operator} for {name} cannot compare with {given}")
        # Plain strings all pass or all fail, so the first stands for a long list.
        are_strings = set(map(type, values)) == {str}
        checked = [_checked(name, kind, v) for v in islice(values, 1 if are_strings else None)]
        kept = tuple(values if are_strings else checked)
        return Condition(_MEMBERSHIPS.get(operator, operator), name, kept)


def _checked(name: str, kind: str, value: Any) -> Any:
    """A filter's value as one of Python's own, once it is known to suit the column's kind."""
    value = value.item() if isinstance(value, np.generic) else value
    family = _FAMILIES.get(type(value)) or next(
        (each for base, each in _FAMILIES.items() if isinstance(value, base)), None
    )
    if value is None or (family and kind == "null"):
        return value
    if family is None or DESCRIPTIONS[family] != DESCRIPTIONS[kind]:
        hint = ". Use $in for any of several" if isinstance(value, list | tuple | set) else ""
        raise InputTypeError(f"where: {name} holds {DESCRIPTIONS[kind]}, not {_shown(value)}{hint}")
    if family == "number" and (2**1023 <= abs(value) < math.inf or value != value):
        raise InputError(f"where: {name} cannot be compared with {_shown(value)}")
    return value


def _shown(value: Any) -> str:
    """A value as a message shows it: only its type, if it could be huge."""
    is_small = isinstance(value, int) and abs(value) < 10**50
    is_plain = is_small or isinstance(value, str | float | None)
    return f"{value!r:.60}" if is_plain else f"a {type(value).__name__}"


def evaluate(where: Where, attributes: Attributes) -> Array:
    """bool [items]: which items match. As in MongoDB, a null matches only null, $ne and $nin."""
    if isinstance(where, Junction):
        join = np.logical_and if where.operator == "$and" else np.logical_or
        parts = (evaluate(part, attributes) for part in where.parts)
        return reduce(lambda held, part: join(held, part, out=held), parts)
    column = attributes[where.name]
    matches = _matches(column, where, [v for v in where.values if v is not None])
    if column.starts is not None:  # A list matches if any entry does.
        matches = np.diff(starts_of(matches)[column.starts]) > 0
    if column.nulls is not None:
        matches = matches | column.nulls if None in where.values else matches > column.nulls
    return ~matches if where.operator == "$nin" else matches


def _matches(column: Attribute, condition: Condition, values: list[Any]) -> Array:
    """bool [stored values]: whether each is among `values`, or for an ordering, satisfies it."""
    stored, operator = column.values, condition.operator
    if column.kind == "null" or not values:
        return np.zeros(len(stored), bool)
    if column.words is not None:
        return _strings_match(stored, column.words, condition, values)
    if column.kind == "integer":
        return _integers_match(stored, operator, values)
    if column.remainders is None and not any(map(remainder, values)):
        return _compared(stored, operator, values)
    return _compared(column.exact() + 0j, operator, [complex(v, remainder(v)) for v in values])


def _integers_match(stored: Array, operator: str, values: list[Any]) -> Array:
    """Floats are made integers first, since NumPy would round the column to compare with one."""
    if operator not in _ORDERINGS:
        whole = [int(value) for value in values if -(2**63) <= value < 2**63 and value % 1 == 0]
        return _compared(stored, operator, whole)
    rounded = math.ceil if operator in ("$lt", "$gte") else math.floor
    return _compared(stored, operator, [rounded(min(max(values[0], -(2**64)), 2**64))])


def _strings_match(places: Array, words: Words, condition: Condition, values: list[str]) -> Array:
    """Strings compare as their places among the sorted words do, and times as moments do.

    A date alone stands for every word that starts with it, so for each time's own calendar day.
    """
    operator, wanted = condition.operator, _as_words(values)
    below, found = words.search(wanted)
    is_dated, side = ~np.isnan(wanted.instants), "$lt" if operator in ("$lt", "$lte") else "$gte"
    if len(words):
        _check_dates(words, condition, values, is_dated)
    if not len(words) or not is_dated.any():
        if operator not in _ORDERINGS:
            return _compared(places, operator, below[found].astype(np.int32))
        bound = below[:1] + (found[0] and operator in ("$lte", "$gt"))
        return _compared(places, side, bound.astype(np.int32))
    is_day = is_dated & (wanted.text.lengths == _DATE_LENGTH)
    after, _ = words.search(_as_words([values[at] + "~" for at in np.flatnonzero(is_day)]))
    if operator in _ORDERINGS and is_day[0]:
        bound = after if operator in ("$lte", "$gt") else below
        return _compared(places, side, bound.astype(np.int32))
    with np.errstate(invalid="ignore"):
        times = wanted.instants[is_dated & ~is_day].tolist()
        matches = _compared(words.instants, operator, times)
    if operator not in _ORDERINGS:
        for first, end in set(zip(below[is_day].tolist(), after.tolist(), strict=True)):
            matches[first:end] |= ~np.isnan(words.instants[first:end])
        matches[below[found]] = True
    return matches[places]


def _as_words(values: list[str]) -> Words:
    text, lengths = "".join(values), np.fromiter(map(len, values), np.int64, len(values))
    data = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
    firsts = np.flatnonzero(np.append(data & 0xC0, 0) != 0x80)  # Where each character starts.
    return Words(Ragged(data, firsts[starts_of(lengths)]))


def _check_dates(words: Words, condition: Condition, values: list[str], is_dated: Array) -> None:
    """Refuse to compare dates as text, unless both sides are in ISO 8601."""
    is_ordering, name = condition.operator in _ORDERINGS, condition.name
    if is_dated.any() and len(undated := np.flatnonzero(np.isnan(words.instants))):
        some = Words(words.text.take(undated[:_FEW])).tolist()
        for word in (each.decode(errors="replace") for each in some):
            if is_ordering or looks_like_a_date(word):
                raise InputError(
                    f"where: {name} holds {word!r:.60}, which is not an ISO 8601 date, so it "
                    "cannot be compared with one. Build the trie again: --date-format names the "
                    "spelling of a catalog's dates"
                )
    if is_ordering or words.starts_with_a_date:
        for value in (values[at] for at in np.flatnonzero(~is_dated)):
            if looks_like_a_date(value) and not _ISO_START.match(value):
                raise InputError(
                    f"where: write {value!r:.60} for {name} in ISO 8601, as 2024-06-30"
                )


def _compared(stored: Array, operator: str, values: Any) -> Array:
    if operator in _ORDERINGS:
        return _ORDERINGS[operator](stored, values[0])
    if len(values) > _FEW:
        return _among(stored, np.array(values, stored.dtype))
    matches = np.zeros(len(stored), bool) if not len(values) else stored == values[0]
    for value in values[1:]:
        matches |= stored == value
    return matches


def _among(stored: Array, wanted: Array) -> Array:
    """`np.isin`, without the sort of the whole column that it would often take."""
    if stored.dtype == np.int32:  # Places among the words.
        table = np.zeros(max(int(stored.max(initial=0)), int(wanted.max())) + 1, bool)
        table[wanted] = True
        return table[stored]
    if stored.dtype.kind in "bi" and int(wanted.max()) - int(wanted.min()) < 1 << _SLOT_BITS:
        return np.isin(stored, wanted, kind="table")
    # A table of hashes rules out nearly every other value, and the few that are left are searched.
    table, wanted = np.zeros(1 << _SLOT_BITS, bool), np.sort(wanted)
    table[_slots(wanted)] = True
    matches = table[_slots(stored)]
    likely = stored[matches]
    matches[matches.copy()] = wanted.take(np.searchsorted(wanted, likely), mode="clip") == likely
    return matches


def _slots(numbers: Array) -> Array:
    """int64 [n]: a hash of each int64, float64 or complex128."""
    bits = (numbers.real + 0).view(np.uint64)  # Adding 0 makes a copy, and turns -0.0 into 0.0.
    bits *= _SCRAMBLE
    bits >>= 64 - _SLOT_BITS
    return bits.view(np.int64)
