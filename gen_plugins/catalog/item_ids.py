"""Checks and packs the id column of a batch."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gen_plugins.catalog.batch import Cells, as_list
from gen_plugins.catalog.options import IdType
from gen_plugins.errors import GenPluginsError, InputError
from gen_plugins.rows.ids import INTEGER, Ids, as_ids
from gen_plugins.rows.sequences import Place

_WHOLE = re.compile(r"[0-9]{1,15}\.0")  # pandas writes 17 so, in a column that once had a gap.
# What a spreadsheet leaves of a long number, or of a formula that failed.
_SPOILED = re.compile(r"[0-9][.,][0-9]+E\+[0-9]{2}|#N/A|#NAME\?|#(DIV/0|NULL|NUM|REF|VALUE)!")


def pack_ids(cells: Cells, place: Place, *, untyped: bool) -> Ids:
    """With `untyped`, the ids become integers if each is written as one: 17, but not 007."""
    if isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "iu":
        return as_ids(cells)
    values = as_list(cells)
    if untyped:
        if all(map(_WHOLE.fullmatch, values)):
            values = [value.removesuffix(".0") for value in values]
        with suppress(ValueError):
            numbers = list(map(int, values))
            if list(map(str, numbers)) == values:
                return as_ids(numbers)
        if spoiled := next(filter(_SPOILED.fullmatch, values), None):
            raise InputError(
                f"{place(values.index(spoiled))}: the item id {spoiled} was spoiled by a "
                "spreadsheet. Export the column again as text"
            )
    if float in set(map(type, values)):
        whole = (type(value) is float and _WHOLE.fullmatch(str(value)) for value in values)
        values = [int(v) if is_whole else v for v, is_whole in zip(values, whole, strict=True)]
    if "" not in values:
        with suppress(GenPluginsError):
            return as_ids(values)
    row = next(row for row, value in enumerate(values) if not _is_id(value))
    if values[row] in (None, ""):
        raise InputError(f"{place(row)}: the item has no id")
    raise InputError(
        f"{place(row)}: an item id is a string or an integer of up to 64 bits, "
        f"not {values[row]!r:.60}"
    )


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
