"""Reads attributes whose cells are text: booleans, numbers, dates and lists.

A column's type is decided from all of its cells, so one odd cell never changes some of the others.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import numpy as np

from gen_plugins.catalog.dates import by_format, iso_dates, looks_like_a_date
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.printed import NULL_WORDS
from gen_plugins.errors import InputError
from gen_plugins.rows.attributes import Attribute, as_attribute

# These are null among numbers, dates, booleans or lists. In a column of text, "NA" is text.
_NULLS = {*map(str.lower, NULL_WORDS), "-", "", "nat"}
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


@dataclass
class AttributeTypes:
    """Gives each column of strings its type.

    Attributes:
        before: For an update: each attribute's kind in the trie, or "date".
        notations: Each column's decimal mark, or its order of day and month. What a file shows is
            added, and what an earlier build saw settles a file that shows nothing.
    """

    options: Options
    before: Mapping[str, str] | None = None
    notations: dict[str, str] = field(default_factory=dict)
    has_dates: bool = False

    def typed(self, name: str, column: Attribute, delimiter: str | None) -> Attribute:
        """`delimiter` is set for a table, in which booleans, numbers and lists are text too."""
        if column.words is None or column.kind != "string":
            return column
        words = [word.decode() for word in column.words.tolist()]
        filled = [word for word in words if word.lower() not in _NULLS]
        was, separator = (self.before or {}).get(name), self.options.list_separator
        is_joined = separator is not None and any(separator in word for word in filled)
        values: list[Any] | None = None
        if not filled and was not in (None, "string"):
            values = []
        elif filled and was in (None, "null", "date"):
            values = self._dates(name, column, filled, was)
            if values is filled and filled == words:
                return column
        if values is None and delimiter and filled and was != "string":
            values = lists_in(filled) or (None if was == "strings" else _booleans(filled))
            # With --list-separator , the cell "1,2" is a list, unless --decimal is given too.
            if was != "strings" and (self.options.decimal or not is_joined):
                values = values or self._numbers(name, filled, delimiter)
        if values is None and is_joined:
            filled, values = words, [_split(word, separator) for word in words]
        if values is None and was in ("boolean", "integer", "number"):
            odd = min(filled, key=lambda cell: bool(_booleans([cell]) or _AMOUNT.fullmatch(cell)))
            raise InputError(f"the attribute {name!r} holds {was}s, and {odd!r:.60} is text")
        if values is None:
            return column
        known = dict(zip(filled, values, strict=True))
        by_word = as_attribute(name, [*map(known.get, words), None])
        nulls = False if column.nulls is None else column.nulls
        result = by_word.select(np.where(nulls, len(words), column.values))
        has_nulls = result.nulls is not None and result.nulls.any()
        return result if has_nulls else replace(result, nulls=None)

    def _dates(self, name: str, column: Attribute, cells: list[str], was: Any) -> list[str] | None:
        """The cells in ISO 8601, or None if the column is not one of dates."""
        format = self.options.date_format
        if format == "" or not (format or was == "date" or looks_like_a_date(cells[0])):
            return None
        fitting = {cell for cell in cells if by_format(cell, format)} if format else ()
        is_iso = column.words and np.count_nonzero(~np.isnan(column.words.instants)) == len(cells)
        if is_iso and not fitting:
            self.has_dates = True
            return cells
        if found := iso_dates(name, cells, format or "", self.notations.get(name, "")):
            self.notations |= {name: found[1]} if found[1] else {}
            self.has_dates = True
            return found[0]
        if was == "date" or 2 * len(fitting) >= len(cells):
            odd = next((c for c in cells if not iso_dates(name, [c], format or "", "m/d")), "")
            raise InputError(
                f"the attribute {name!r} holds dates, and {odd!r:.60} is none. Leave the cell "
                "empty, or name its spelling with --date-format"
            )
        return None

    def _numbers(self, name: str, cells: list[str], delimiter: str) -> list[Any] | None:
        """Read the column with each decimal mark, and take the reading that fits all its cells."""
        marks = self.options.decimal or ".,"
        readings = {mark: _read_all(cells, _number_reader(mark)) for mark in marks}
        point, comma = readings.get("."), readings.get(",")
        units = set(re.findall(_UNIT, " ".join(cells))) if point or comma else set()
        if len(units) > 1 or any(unit.isalpha() and unit not in _CODES for unit in units):
            return None  # Amounts in different currencies do not compare.
        if (point is None) != (comma is None):
            self.notations[name] = "," if point is None else "."
        if point is None or comma is None or point == comma:
            return comma if point is None else point
        if self.notations.get(name) in readings:
            return readings[self.notations[name]]
        doubtful = next(cell for cell, a, b in zip(cells, point, comma, strict=True) if a != b)
        if "," not in doubtful and delimiter != ";":  # Only such tables write 1.299 for 1299.
            return point
        raise InputError(
            f"the attribute {name!r}: is the mark in {doubtful} a decimal one, or for thousands? "
            "Name the decimal mark with --decimal"
        )


def names_in_cell(cell: Any, separator: str | None) -> list[Any]:
    """The names in a cell of aliases: a list, or text with a name on each line."""
    if isinstance(cell, str):
        if cell.strip() in NULL_WORDS - {"NA"}:
            return []
        (cell,) = lists_in([cell.strip()]) or [_split(cell.replace(separator or "\n", "\n"), "\n")]
    listed = cell if isinstance(cell, list | tuple) else [cell]
    return [name for name in listed if name not in (None, "") and name == name]


def _split(text: str, separator: str | None) -> list[str]:
    return [*filter(None, map(str.strip, text.split(separator)))]


def _booleans(cells: list[str]) -> list[bool] | None:
    # PostgreSQL writes t and f. In capitals, they are more likely sizes or sexes.
    names = [cell if len(cell) == 1 else cell.lower() for cell in cells]
    return [name in _TRUE for name in names] if set(names) <= {*_TRUE, *_FALSE} else None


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


def lists_in(cells: list[str]) -> list[Any] | None:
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
