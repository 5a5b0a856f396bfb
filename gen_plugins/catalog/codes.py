"""Turns raw codes into token ids, by a template or by an offset for each level."""

import re
from collections.abc import Callable, Sequence
from string import Formatter

import numpy as np

from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array, Ragged, distinct_tokens, spans
from gen_plugins.rows.limits import MAX_TOKEN_ID
from gen_plugins.rows.sequences import Place, as_sequences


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
