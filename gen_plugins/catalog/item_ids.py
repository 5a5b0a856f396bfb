"""Checks and packs the ids of the items."""

import re
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from uuid import UUID

import numpy as np

from gen_plugins.catalog.batch import Cells, as_list, empty_rows
from gen_plugins.catalog.codes import as_integers
from gen_plugins.catalog.options import IdType
from gen_plugins.catalog.printed import NULL_WORDS
from gen_plugins.errors import GenPluginsError, InputError
from gen_plugins.rows.ids import INTEGER, Ids, as_ids
from gen_plugins.rows.sequences import Place

_WHOLE = re.compile(r"[0-9]{1,15}\.0")  # pandas writes 17 so, in a column that once had a gap.
# What a spreadsheet or a float leaves of a long number, or of a formula that failed.
_SPOILED = re.compile(
    r"[0-9][.,][0-9]+[Ee]\+[0-9]{2}|[0-9]{16,}\.0"
    r"|#N/A|#NAME\?|#(DIV/0|NULL|NUM|REF|VALUE)!"
)


class IdColumn:
    """Gathers ids a batch at a time, and decides their type from all of them.

    In an *untyped* format, 17 and "17" are written alike. Such ids become integers if every one
    is written as 17, or every one as 17.0. Otherwise each stays as it was written.
    """

    def __init__(self, id_type: IdType | None) -> None:
        self.parts: list[Ids] = []
        self._type, self._untyped = id_type, False
        self._trimmed: list[int] = []  # The parts whose ids have all lost a ".0".
        self._has_numbers = self._has_words = False  # Apart from words such as NULL.
        self._null = ""  # The error about the first NULL, should it turn out to be among numbers.

    def add(self, cells: Cells, place: Place, *, untyped: bool = False) -> None:
        self._untyped = untyped
        ids = self._from_text(as_list(cells), place) if untyped else _packed(cells, place)
        self.parts.append(self._as_type(ids, place))

    def take(self) -> Ids | None:
        parts, self.parts = self.parts, []
        if self._null and self._has_numbers and not self._has_words:
            raise InputError(self._null)
        for at in self._trimmed if len(self._trimmed) < len(parts) else ():
            parts[at] = as_ids([f"{id}.0" for id in parts[at].tolist(np.arange(len(parts[at])))])
        ids = Ids.join(parts) if parts else None
        return replace(ids, integers=None) if ids is not None and self._untyped else ids

    def _from_text(self, values: list[str], place: Place) -> Ids:
        if self._type == "int":
            values = [value[:-2] if _WHOLE.fullmatch(value) else value for value in values]
        elif self._type is None and all(map(_WHOLE.fullmatch, values)):
            values = [value[:-2] for value in values]
            self._trimmed.append(len(self.parts))
        with suppress(ValueError):
            integers = list(map(int, values))
            if list(map(str, integers)) == values:
                self._has_numbers = True
                return as_ids(integers)
        if spoiled := next(filter(_SPOILED.fullmatch, values), None):
            raise InputError(
                f"{place(values.index(spoiled))}: the item id {spoiled} was spoiled by a "
                "spreadsheet, or by being a float. Export the column again as text"
            )
        if not self._has_words and self._type != "text":
            filled = [value.removesuffix(".0") for value in values if value not in NULL_WORDS]
            self._has_numbers |= bool(filled)
            self._has_words = not all(map(INTEGER.fullmatch, filled))
            if not self._null and (null := next(filter(NULL_WORDS.__contains__, values), None)):
                where = place(values.index(null))
                self._null = f"{where}: the item has no id. If {null} is one, pass --id-type text"
        return _packed(values, place)

    def _as_type(self, ids: Ids, place: Place) -> Ids:
        """Make all ids text, or all integers, as `--id-type` asks."""
        if self._type == "text":
            return replace(ids.as_text(), integers=None)
        if self._type is None or ids.text is None:
            return ids
        texts = list(map(str, ids.tolist(np.arange(len(ids)))))
        for row, text in enumerate(texts):
            if not INTEGER.fullmatch(text) or not -(2**63) <= int(text) < 2**64:
                raise InputError(
                    f"{place(row)}: the ids are integers, and {text!r:.60} is not one. "
                    "Name their column with --id-column, or make them all text with --id-type text"
                )
        return as_ids(list(map(int, texts)))


def _packed(cells: Cells, place: Place) -> Ids:
    if empty := empty_rows(cells, strip=False):
        raise InputError(f"{place(empty[0])}: the item has no id. --skip-empty leaves it out")
    if isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "iuf":
        return as_ids(as_integers(cells, place))
    values = as_list(cells)
    if {float, Decimal, UUID} & set(map(type, values)):
        values = list(map(_as_id, values))
    with suppress(GenPluginsError):
        return as_ids(values)
    with suppress(GenPluginsError):  # Stop at the first value that is no id.
        for row in range(len(values)):
            as_ids([values[row]])
    problem = f"an item id is a string or an integer of up to 64 bits, not {values[row]!r:.60}"
    raise InputError(f"{place(row)}: {problem}")


def _as_id(value: object) -> object:
    """A whole float or decimal becomes an integer, and a UUID its text. The rest is unchanged."""
    if isinstance(value, float) and _WHOLE.fullmatch(str(value)):
        return int(value)
    if isinstance(value, Decimal) and value.is_finite() and value == int(value):
        return int(value) if -(2**63) <= value < 2**64 else str(int(value))
    return str(value) if isinstance(value, UUID) else value
