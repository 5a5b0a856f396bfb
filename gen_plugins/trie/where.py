"""`where`: the subset of MongoDB's filters that vector stores use, over a trie's attributes."""

import json
import math
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.rows.arrays import Array, starts_of
from gen_plugins.rows.attributes import (
    DESCRIPTIONS,
    Attribute,
    Attributes,
    Words,
    instant,
    is_time,
    remainder,
)

MAX_DEPTH, MAX_CONDITIONS, MAX_VALUES = 16, 256, 100_000

_ORDERINGS = {"$lt": np.less, "$lte": np.less_equal, "$gt": np.greater, "$gte": np.greater_equal}
_MEMBERSHIPS = {"$eq": "$in", "$ne": "$nin", "$in": "$in", "$nin": "$nin"}
_FEW = 8  # Up to here, comparing with each value beats a search.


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
    return (
        None if isinstance(where, Mapping) and not where else _Parser(attributes).all_of(where, 1)
    )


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
        values = [given]
        if operator in ("$in", "$nin"):
            values = given
        if not isinstance(values, list | tuple | set | frozenset | range):
            raise InputTypeError(f"where: {operator} for {name} takes a list, not {_shown(given)}")
        self._conditions, self._values = self._conditions + 1, self._values + len(values)
        if self._conditions > MAX_CONDITIONS or self._values > MAX_VALUES:
            raise InputError(f"where has over {MAX_CONDITIONS} conditions or {MAX_VALUES:,} values")
        kind = self._attributes[name].kind
        if operator in _ORDERINGS and (given is None or isinstance(given, bool)):
            raise InputTypeError(f"where: {operator} for {name} cannot compare with {given}")
        checked = tuple(_checked(name, kind, value) for value in values)
        return Condition(_MEMBERSHIPS.get(operator, operator), name, checked)


def _checked(name: str, kind: str, value: Any) -> Any:
    """A filter's value as the column stores it, once it is known to suit the column's kind."""
    value = value.item() if isinstance(value, np.generic) else value
    families = {bool: "boolean", int: "number", float: "number", str: "string"}
    family = next((each for types, each in families.items() if isinstance(value, types)), None)
    if value is None or (family and kind == "null"):
        return value
    if family is None or DESCRIPTIONS[family] != DESCRIPTIONS[kind]:
        hint = ". Use $in for any of several" if isinstance(value, list | tuple | set) else ""
        raise InputTypeError(f"where: {name} holds {DESCRIPTIONS[kind]}, not {_shown(value)}{hint}")
    if (
        family == "number"
        and (abs(value) >= 2**1023 or math.isnan(value))
        and abs(value) != math.inf
    ):
        raise InputError(f"where: {name} cannot be compared with {_shown(value)}")
    return value.encode(errors="surrogatepass") if isinstance(value, str) else value


def _shown(value: Any) -> str:
    """A value as a message shows it: only its type, if it could be huge."""
    is_plain = isinstance(value, str | float | bool | None) or (
        isinstance(value, int) and abs(value) < 10**50
    )
    return f"{value!r:.60}" if is_plain else f"a {type(value).__name__}"


def evaluate(where: Where, attributes: Attributes) -> Array:
    """bool [items]: which items match. As in MongoDB, a null matches only null, $ne and $nin."""
    if isinstance(where, Junction):
        join = np.logical_and if where.operator == "$and" else np.logical_or
        parts = (evaluate(part, attributes) for part in where.parts)
        return reduce(lambda held, part: join(held, part, out=held), parts)
    column = attributes[where.name]
    matches = _matches(column, where.operator, [v for v in where.values if v is not None])
    if column.starts is not None:  # A list matches if any entry does.
        matches = np.diff(starts_of(matches)[column.starts]) > 0
    if column.nulls is not None:
        matches = matches | column.nulls if None in where.values else matches > column.nulls
    return ~matches if where.operator == "$nin" else matches


def _matches(column: Attribute, operator: str, values: list[Any]) -> Array:
    """bool [stored values]: whether each is among `values`, or for an ordering, satisfies it."""
    stored = column.values
    if column.kind == "null" or not values:
        return np.zeros(len(stored), bool)
    if column.words is not None:
        return _strings_match(stored, column.words, operator, values)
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


def _strings_match(places: Array, words: Words, operator: str, values: list[bytes]) -> Array:
    """Strings compare as their places among the sorted words do, and times as moments do."""
    spots = list(map(words.around, values))
    if operator in _ORDERINGS:
        ((below, through),) = spots
        bound = below if operator in ("$lt", "$gte") else through
        matches = places < bound if operator in ("$lt", "$lte") else places >= bound
    else:
        matches = _compared(places, operator, [below for below, end in spots if below < end])
    if not (times := [instant(value) for value in values if is_time(value)]) or not len(words):
        return matches
    is_dated = ~np.isnan(words.instants)
    in_time = (_compared(np.nan_to_num(words.instants), operator, times) & is_dated)[places]
    return (
        np.where(is_dated[places], in_time, matches)
        if operator in _ORDERINGS
        else matches | in_time
    )


def _compared(stored: Array, operator: str, values: list[Any]) -> Array:
    if operator in _ORDERINGS:
        return _ORDERINGS[operator](stored, values[0])
    if len(values) > _FEW:
        return np.isin(stored, np.array(values, stored.dtype))
    matches = np.zeros(len(stored), bool) if not values else stored == values[0]
    for value in values[1:]:
        matches |= stored == value
    return matches
