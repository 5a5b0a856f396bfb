"""Reads attributes whose cells are text: booleans, numbers and lists.

A column's type is decided from all of its cells, so one odd cell never changes some of the others.
"""

import ast
import json
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from gen_plugins.catalog.options import Options
from gen_plugins.catalog.printed import NULL_WORDS
from gen_plugins.errors import InputError
from gen_plugins.rows.attributes import Attribute, as_attribute

# These are null among numbers, booleans or lists. In a column of text, "NA" is text.
_NULLS = {*map(str.lower, NULL_WORDS), "-"}
_NULLS |= {"#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"}  # Formulas that failed.
_TRUE = "true t wahr vrai verdadero verdadeiro vero waar".split()
_FALSE = "false f falsch faux falso onwaar".split()
_SPACES = "' \u00a0\u202f"
# ISO 4217. Any three capitals would also take in "12 PCS" and "500 GSM".
_CODES = """AED ARS AUD BDT BGN BHD BOB BRL CAD CHF CLP CNY COP CRC CZK DKK DOP DZD EGP ETB EUR GBP
GEL GHS GTQ HKD HRK HUF IDR ILS INR IQD ISK JOD JPY KES KHR KRW KWD KZT LBP LKR MAD MMK MUR MXN MYR
NGN NIO NOK NPR NZD OMR PAB PEN PHP PKR PLN PYG QAR RON RSD RUB SAR SEK SGD THB TND TRY TWD TZS UAH
UGX USD UYU UZS VES VND XAF XOF ZAR ZMW""".split()
_UNIT = "[$€£¥₹]|[A-Z]{3}"
_AMOUNT = re.compile(
    rf"([-+\u2212]?)({_UNIT})?\s?([-+\u2212]?)"
    rf"([0-9.,{_SPACES}]+?(?:[eE][-+]?[0-9]+)?|inf)\s?(%|{_UNIT})?"
)


def typed(name: str, column: Attribute, options: Options, delimiter: str | None) -> Attribute:
    """Give a column of strings its type. Without a table's `delimiter`, it can only be split."""
    if column.words is None or column.kind != "string":
        return column
    words = [word.decode() for word in column.words.tolist()]
    filled = [word for word in words if word.lower() not in _NULLS]
    separator, values = options.list_separator, None
    is_joined = separator is not None and any(separator in word for word in filled)
    if delimiter and filled:
        values = _booleans(filled) or _lists(filled)
        if options.decimal or not is_joined:  # Otherwise "1,2" is two entries.
            values = values or _numbers(name, filled, options.decimal, delimiter)
    if values is None and is_joined:
        filled = words
        values = [[*filter(None, map(str.strip, word.split(separator)))] for word in words]
    if values is None:
        return column
    known = dict(zip(filled, values, strict=True))
    by_word = as_attribute(name, [*map(known.get, words), None])
    nulls = False if column.nulls is None else column.nulls
    result = by_word.select(np.where(nulls, len(words), column.values))
    has_nulls = result.nulls is not None and result.nulls.any()
    return result if has_nulls else replace(result, nulls=None)


def _booleans(cells: list[str]) -> list[bool] | None:
    # PostgreSQL writes t and f. In capitals, they are more likely sizes or sexes.
    names = [cell if len(cell) == 1 else cell.lower() for cell in cells]
    return [name in _TRUE for name in names] if set(names) <= {*_TRUE, *_FALSE} else None


def _numbers(name: str, cells: list[str], decimal: str | None, delimiter: str) -> list[Any] | None:
    readings = {mark: _read_all(cells, _number_reader(mark)) for mark in decimal or ".,"}
    point, comma = readings.get("."), readings.get(",")
    units = set(re.findall(_UNIT, " ".join(cells))) if point or comma else set()
    if len(units) > 1 or any(unit.isalpha() and unit not in _CODES for unit in units):
        return None  # Amounts in different currencies do not compare.
    if point is None or comma is None or point == comma:
        return comma if point is None else point
    doubtful = next(cell for cell, a, b in zip(cells, point, comma, strict=True) if a != b)
    if "," not in doubtful and delimiter != ";":  # Only there does a point part thousands.
        return point
    raise InputError(
        f"the attribute {name!r}: is the mark in {doubtful} a decimal one, or for thousands? "
        "Name the decimal mark with --decimal"
    )


def _number_reader(decimal: str) -> Callable[[str], Any]:
    group = f"[{',' if decimal == '.' else '.'}{_SPACES}]"
    whole = rf"0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+"  # "007" is text.
    number = re.compile(rf"({whole}|(?=\{decimal}[0-9]))(?:\{decimal}([0-9]*))?([eE][-+]?[0-9]+)?")

    def read(cell: str) -> Any:
        is_debit = cell[0] + cell[-1] == "()"  # As accountants write a minus.
        if not (parts := _AMOUNT.fullmatch(cell[1:-1] if is_debit else cell)):
            return None
        signs, digits, unit = parts[1] + parts[3], parts[4].strip(), parts[5]
        if len(signs) + is_debit > 1:
            return None
        sign = -1 if is_debit or signs not in ("", "+") else 1
        if digits == "inf":
            return sign * np.inf
        if not (found := number.fullmatch(digits)):
            return None
        integer = re.sub("[^0-9]", "", found[1])
        if found[2] is None and not found[3] and unit != "%":
            return sign * int(integer) if len(integer) < 19 else None  # A longer one is a code.
        value = sign * float(f"{integer}.{found[2] or 0}{found[3] or ''}")
        return float(f"{value / 100:.15g}") if unit == "%" else value

    return read


def _lists(cells: list[str]) -> list[Any] | None:
    """Read lists as JSON and pandas write them: `["a", "b"]`, `['a', 'b']` or `['a' 'b']`."""
    quoted = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
    whole = re.compile(rf"\[\s*+(?:(?:{quoted})\s*+,?\s*+)*+\]")

    def read(cell: str) -> Any:
        if not whole.fullmatch(cell):
            return None
        try:
            entries = re.findall(quoted, cell)
            return [json.loads(e) if e[0] == '"' else ast.literal_eval(e) for e in entries]
        except (SyntaxError, ValueError):
            return None

    return _read_all(cells, read)


def _read_all(cells: list[str], read: Callable[[str], Any]) -> list[Any] | None:
    """What `read` gives for every cell, or None as soon as it gives None for one."""
    values = list(takewhile(lambda value: value is not None, map(read, cells)))
    return values if len(values) == len(cells) else None
