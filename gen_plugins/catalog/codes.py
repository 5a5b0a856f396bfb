"""Reads a column of whole numbers, and turns raw codes into token ids."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import chain
from string import Formatter
from typing import Any

import numpy as np

from gen_plugins.catalog import printed
from gen_plugins.catalog.batch import Cells, as_list
from gen_plugins.catalog.printed import is_null
from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.rows.arrays import Array, Ragged, distinct_tokens, spans, starts_of
from gen_plugins.rows.limits import MAX_TOKEN_ID
from gen_plugins.rows.sequences import Place, as_rows, as_sequences, packed


def numbers_in(items: Cells, padding: int | str | None, place: Place) -> Ragged:
    """Rows of integers from 0 up. A null, or a row of only padding, is empty."""
    rows = _rows(items, place)
    if padding is not None:
        rows = _without_padding(rows, padding)
    values = rows.values
    if len(values) and not values.min() >= 0:
        at = int(np.argmax(~(values >= 0)))
        value = f"{values[at]:g}"
        raise InputError(
            f"{place(rows.row_at(at))}: the number {value} is "
            f"{'negative' if values[at] < 0 else 'missing'}. If it fills up shorter items, pass "
            f"--padding {value}"
        )
    return Ragged(as_integers(values, lambda at: place(rows.row_at(at))), rows.starts)


def as_integers(values: Array, place: Place) -> Array:
    """Convert floats [n] to integers. They must be whole, and too small to have been rounded."""
    if values.dtype.kind != "f":
        return values
    with np.errstate(invalid="ignore"):
        is_whole = values == np.floor(values)
    is_right = is_whole & (abs(values) < 2.0 ** min(np.finfo(values.dtype).nmant + 1, 53))
    if not is_right.all():
        at = int(is_right.argmin())
        fault = f"too large for {values.dtype} to hold exactly" if is_whole[at] else "not whole"
        raise InputTypeError(f"{place(at)}: {values[at]} is {fault}. Ids must be integers")
    return values.astype(np.int64)


def _rows(items: Cells, place: Place) -> Ragged:
    if isinstance(items, Ragged):
        return items
    if isinstance(items, np.ndarray) and items.dtype.kind in "iuf" and items.ndim <= 2:
        return Ragged(items.reshape(-1), starts_of(np.full(len(items), items[0].size)))
    cells = as_list(items)
    kinds = set(map(type, cells))
    if kinds == {list} and set(map(type, chain.from_iterable(cells))) == {int}:
        return as_rows(cells, place)
    if kinds == {str} and all(map(printed.PLAIN_NUMBERS.fullmatch, cells)):
        digits = list(map(printed.NUMBER.findall, cells))
        return packed(digits, map(int, chain.from_iterable(digits)))
    rows = [_numbers(cell, row, place) for row, cell in enumerate(cells)]
    return packed(rows, chain.from_iterable(rows), np.float64)


def _numbers(cell: Any, row: int, place: Place) -> list[float]:
    if is_null(cell):
        return []
    parts: Any
    if isinstance(cell, str):
        text = printed.unwrapped(cell)
        parts = [] if text in ("[]", "()") else printed.numerals(text)
    else:
        parts = cell if isinstance(cell, list | tuple) else [cell]
    numbers = list(map(_number, parts))
    if None in numbers:
        raise InputError(
            f"{place(row)}: {cell!r:.60} is not a list of whole numbers from 0 up. If the items "
            "are text, pass --kind text; if this is a header, --header"
        )
    return numbers  # type: ignore[return-value]


def _number(part: Any) -> float | None:
    """One entry as a number: NaN if it is missing, and None if it is no number."""
    if part is None or is_null(part):
        return np.nan
    if isinstance(part, str):
        return printed.whole_number(printed.unwrapped(part))
    is_number = type(part) in (int, float, Decimal) and not abs(part) > 2**63
    return float(part) if is_number else None


def _without_padding(rows: Ragged, padding: int | str) -> Ragged:
    if isinstance(padding, str) and not is_null(padding):
        raise InputError(f"--padding of ids or codes is an integer or nan, not {padding!r:.60}")
    is_padding = np.isnan(rows.values) if isinstance(padding, str) else rows.values == padding
    # For each place, the end of the last value before it that is not padding.
    ends = np.arange(len(is_padding) + 1)
    ends[1:][is_padding] = 0
    ends = np.maximum.accumulate(ends)
    lengths = (ends[rows.starts[1:]] - rows.starts[:-1]).clip(min=0)
    return Ragged(rows.values[spans(rows.starts[:-1], lengths)], starts_of(lengths))


def check_template(template: str) -> None:
    try:
        fields = [field[1:] for field in Formatter().parse(template) if field[1] is not None]
    except ValueError:
        fields = []
    known = all(
        name in ("level", "code") and re.fullmatch(r"(0?[0-9]d?)?", spec or "") and not conversion
        for name, spec, conversion in fields
    )
    if not known or "code" not in [field[0] for field in fields]:
        advice = "must hold {code}, and may hold {level}, as '<s_{level}_{code}>' does"
        raise InputError(f"--template {template!r:.60} {advice}")


def by_offsets(codes: Ragged, offsets: Sequence[int], place: Place) -> Ragged:
    levels = _levels(codes, len(offsets), "--offsets", place)
    added = np.array(offsets, np.int64).take(levels, mode="clip")
    return as_sequences(Ragged(codes.values + added, codes.starts), place)


def by_templates(
    codes: Ragged, templates: Sequence[str], look_up: Callable[[str, str], int], place: Place
) -> Ragged:
    """Turn codes into token ids. `look_up(token, where)` is called once for each token."""
    levels = _levels(codes, len(templates), "--template", place)
    depth = int(levels.max()) + 1
    keys = codes.values.astype(np.int64) * depth + levels
    distinct = distinct_tokens(keys.astype(np.int32) if keys.max() <= MAX_TOKEN_ID else keys)
    which = np.searchsorted(distinct, keys)
    first = np.empty(len(distinct), np.int64)
    first[which[::-1]] = np.arange(len(keys))[::-1]
    rows = np.searchsorted(codes.starts, first, "right") - 1
    ids = np.empty(len(distinct), np.int32)
    for at in np.argsort(first).tolist():  # In the file's order, so an error is its first.
        code, level = divmod(int(distinct[at]), depth)
        token = templates[min(level, len(templates) - 1)].format(level=level, code=code)
        ids[at] = look_up(token, place(int(rows[at])))
    return Ragged(ids[which], codes.starts)


def _levels(codes: Ragged, given: int, flag: str, place: Place) -> Array:
    """The level of each code, [codes]. One template or offset serves all levels."""
    lengths = codes.lengths
    if 1 < given < lengths.max():
        raise InputError(
            f"{place(int(lengths.argmax()))}: the item has {lengths.max()} codes, "
            f"but {flag} covers {given} levels"
        )
    return spans(np.zeros(len(lengths), np.int64), lengths)
