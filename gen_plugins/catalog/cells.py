"""What a cell holds: text, whole tokens or numbers."""

import re
from collections import Counter
from itertools import chain
from typing import Any

from gen_plugins.catalog.options import Kind, Options
from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Ragged
from gen_plugins.rows.sequences import Place, packed

# Every repeat is possessive, so that a long cell that nearly matches costs one pass.
_NUMBER = r"[0-9]{1,18}+"
_NEXT = r"(?:\s*+[,;|_]\s*+|\s++|-)"  # "3-200" is two codes, and "3 -200" a mistake.
TOKEN = re.compile(r"<[^<>\s]++>")
NUMBER = re.compile(_NUMBER)
TOKENS = re.compile(rf"""[\s\[('"]*+(?:{TOKEN.pattern}[\s,;'"]*+)++[\])]?\s*+""")
BARE_NUMBERS = re.compile(rf"\s*+{_NUMBER}(?:{_NEXT}{_NUMBER})*+\s*+")
LISTED_NUMBERS = re.compile(rf"\s*+[\[(]{BARE_NUMBERS.pattern},?[\])]\s*+")
_NUMBERS = re.compile(f"{BARE_NUMBERS.pattern}|{LISTED_NUMBERS.pattern}")


def shape_of(cell: Any) -> str:
    """One of "text", "tokens" and "ids", or of the shapes that can be read in two ways."""
    if isinstance(cell, str):
        if TOKENS.fullmatch(cell):
            return "tokens"
        if LISTED_NUMBERS.fullmatch(cell):  # "(1)" is a likely label.
            return "ids" if len(NUMBER.findall(cell)) > 1 else "numbers"
        if BARE_NUMBERS.fullmatch(cell):
            return "digits" if NUMBER.fullmatch(cell.strip()) else "numbers"
        return "text"
    if isinstance(cell, list | tuple) and cell and isinstance(cell[0], str):
        return {"tokens": "tokens", "digits": "ids"}.get(shape_of(cell[0]), "words")
    return "integer" if type(cell) is int else "ids"


def kind_of(sample: list[Any], place: Place, options: Options, *, can_encode: bool) -> Kind:
    """How to read a column, going by most of its first cells."""
    if options.kind or options.has_codes:
        return options.kind or "ids"
    shapes = list(map(shape_of, sample))
    counts = Counter(shapes)
    shape = max(counts, key=lambda shape: (counts[shape], shape == "tokens", shape == "text"))
    row = shapes.index(shape)
    found = f"{place(row)}: {sample[row]!r:.60}"
    if shape == "tokens":
        return "tokens"
    if shape == "ids" or (shape == "numbers" and not can_encode):
        return "ids"
    if shape == "words":
        raise InputError(
            f"{found} is a list of strings. If each is one whole token, pass --kind tokens; "
            "an item of text is one string in one --column"
        )
    if "text" in shapes or (shape == "digits" and can_encode):
        return "text"
    raise InputError(
        f"{found} could be text, token ids or codes. Pass --kind text with --tokenizer, "
        "--kind ids, or for codes --template or --offsets"
    )


def numbers_in(cells: list[Any], place: Place) -> list[Any] | Ragged:
    """Each cell as a list of integers. `as_sequences` refuses what is left over."""
    kinds = set(map(type, cells))
    if kinds == {list} and all(type(cell[0]) is int for cell in cells):
        return cells
    if kinds == {str} and all(map(_NUMBERS.fullmatch, cells)):
        digits = list(map(NUMBER.findall, cells))
        return packed(digits, map(int, chain.from_iterable(digits)))
    rows: list[Any] = []
    for row, cell in enumerate(cells):
        if isinstance(cell, str):
            if not _NUMBERS.fullmatch(cell):
                raise _not_numbers(cell, place(row))
            cell = list(map(int, NUMBER.findall(cell)))
        elif isinstance(cell, list | tuple) and isinstance(cell[0], str):
            if not all(isinstance(part, str) and NUMBER.fullmatch(part) for part in cell):
                raise _not_numbers(cell, place(row))
            cell = list(map(int, cell))
        rows.append([cell] if type(cell) is int else cell)
    return rows


def tokens_in(cells: list[Any], place: Place) -> list[Any]:
    """Each cell as a list of tokens: `<a_3><b_200>` is two, and so is `a3 b200`."""
    rows = []
    for row, cell in enumerate(cells):
        if isinstance(cell, str):
            cell = TOKEN.findall(cell) if TOKENS.fullmatch(cell) else cell.split()
        elif not isinstance(cell, list | tuple) or set(map(type, cell)) != {str}:
            raise InputError(f"{place(row)}: {cell!r:.60} is not a list of tokens")
        rows.append(cell)
    return rows


def _not_numbers(cell: object, where: str) -> InputError:
    return InputError(
        f"{where}: {cell!r:.60} is not a list of whole numbers from 0 up. If the items are text, "
        "pass --kind text; if this is a header, --header"
    )
