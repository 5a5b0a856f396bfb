"""Checks and packs the id column of a batch."""

import re
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from uuid import UUID

import numpy as np

from gen_plugins.catalog.batch import Cells, as_list
from gen_plugins.catalog.numbers import as_integers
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


def pack_ids(cells: Cells, id_type: IdType | None, place: Place, *, untyped: bool) -> Ids:
    """With `untyped`, the ids become integers if each is written as one: 17, but not 007."""
    is_numbers = isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "iuf"
    if is_numbers and not np.isnan(numbers := np.asarray(cells)).any():
        return as_ids(as_integers(numbers, place))
    values = as_list(cells)
    if untyped:
        if all(map(_WHOLE.fullmatch, values)):
            values = [value.removesuffix(".0") for value in values]
        with suppress(ValueError):
            integers = list(map(int, values))
            if list(map(str, integers)) == values:
                return as_ids(integers)
        if spoiled := next(filter(_SPOILED.fullmatch, values), None):
            raise InputError(
                f"{place(values.index(spoiled))}: the item id {spoiled} was spoiled by a "
                "spreadsheet, or by being a float. Export the column again as text"
            )
        if id_type != "text" and not NULL_WORDS.isdisjoint(values):
            _refuse_a_null_among_numbers(values, place)
    if {float, Decimal, UUID} & set(map(type, values)):
        values = list(map(_as_id, values))
    if "" not in values:
        with suppress(GenPluginsError):
            return as_ids(values)
    row = next(row for row, value in enumerate(values) if not _is_id(value))
    if values[row] in (None, "") or values[row] != values[row]:
        raise InputError(f"{place(row)}: the item has no id")
    raise InputError(
        f"{place(row)}: an item id is a string or an integer of up to 64 bits, "
        f"not {values[row]!r:.60}"
    )


def _refuse_a_null_among_numbers(values: list[str], place: Place) -> None:
    others = [value for value in values if value not in NULL_WORDS]
    if others and all(INTEGER.fullmatch(value.removesuffix(".0")) for value in others):
        row = next(row for row, value in enumerate(values) if value in NULL_WORDS)
        raise InputError(
            f"{place(row)}: the item has no id. If {values[row]} is one, pass --id-type text"
        )


def _as_id(value: object) -> object:
    """What is no id stays as it is, for the error."""
    if isinstance(value, float) and _WHOLE.fullmatch(str(value)):
        return int(value)
    if isinstance(value, Decimal) and value.is_finite() and value == int(value):
        return int(value) if -(2**63) <= value < 2**64 else str(int(value))
    return str(value) if isinstance(value, UUID) else value


def with_type(ids: Ids, id_type: IdType | None, place: Place) -> Ids:
    """All as text, or all as integers."""
    if id_type == "text":
        return replace(ids.as_text(), integers=None)
    if id_type is None or ids.text is None:
        return ids
    texts = list(map(str, ids.tolist(np.arange(len(ids)))))
    for row, text in enumerate(texts):
        if not INTEGER.fullmatch(text) or not -(2**63) <= int(text) < 2**64:
            raise InputError(
                f"{place(row)}: the ids are integers, and {text!r:.60} is not one. "
                "--id-type text makes them all text"
            )
    return as_ids(list(map(int, texts)))


def _is_id(value: object) -> bool:
    try:
        as_ids([value])
    except GenPluginsError:
        return False
    return value != ""
