"""What a cell holds: text, whole tokens or numbers."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from gen_plugins.catalog import printed
from gen_plugins.catalog.options import Kind, Options
from gen_plugins.errors import InputError
from gen_plugins.rows.sequences import Place

# Every repeat is possessive, so that a long cell that nearly matches costs one pass.
TOKEN = re.compile(r"<[^<>\s]++>")
_TOKENS = re.compile(rf"""[\s\[('"]*+(?:{TOKEN.pattern}[\s,;'"]*+)++[\])]?\s*+""")
_JOINED_TOKENS = re.compile(rf"(?:(?:[^\w<]|_)*+{TOKEN.pattern}){{2,}}+\W*+")
_NEXT_ITEM = re.compile(r""">\s*+[,;'"][\s,;'"]*+<""")
_QUOTED_ENTRY = re.compile(r"""\[.*?(?<=[\[,\s])['"]|\(.*?['"],""", re.DOTALL)

_GAPS = printed.NULL_WORDS | {"..."}

_QUESTIONS = {
    "words": "is a list of strings. If each is one whole token, pass --kind tokens; an item "
    "of text is one string in one --column, or with --kind text all of the cell",
    "joined tokens": "could be whole tokens, or a text with marks between them. Pass --kind tokens "
    "to leave the marks out, or --kind text",
}


def shape_of(cell: Any) -> str:
    """One of "text", "tokens" and "ids", or of the shapes that can be read in two ways.

    A list that only nearly holds tokens or ids counts as such, so that it is refused as such.
    """
    if isinstance(cell, list | tuple) and cell and isinstance(cell[0], str):
        return {"tokens": "tokens", "digits": "ids"}.get(shape_of(cell[0]), "words")
    if not isinstance(cell, str):
        return "integer" if type(cell) in (int, float) else "ids"
    if _TOKENS.fullmatch(text := printed.unwrapped(cell)):
        return "tokens"
    parts = printed.numerals(text)
    if all(printed.whole_number(part) is not None for part in parts):
        if len(parts) > 1:
            return "ids" if printed.is_list(text) else "numbers"
        if parts[0][0] not in "-+":
            return "numbers" if printed.is_list(text) else "digits"  # "(1)" is a likely label.
    left = [part.strip("[]()") for part in parts if part not in _GAPS]
    is_numeric = len(parts) > 1 and left and all(map(printed.is_numeral, left))
    if is_numeric and not printed.is_list(text) and (len(left) < len(parts) or "e+" in text):
        return "numbers"
    if printed.is_list(text):
        if is_numeric:
            return "ids"
        if TOKEN.match(text.lstrip("[( '\"")):
            return "tokens"
        if _QUOTED_ENTRY.match(text):
            return "words"
    return "joined tokens" if _JOINED_TOKENS.fullmatch(text) else "text"


def is_null(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip() in printed.NULL_WORDS


def kind_of(sample: list[Any], rows: list[int], place: Place, *, can_encode: bool) -> Kind:
    """How to read a column, going by most of the cells at `rows`."""
    shapes = [shape_of(sample[row]) for row in rows]
    counts = Counter(shapes)
    shape = max(counts, key=lambda shape: (counts[shape], shape == "tokens", shape == "text"))
    row = rows[shapes.index(shape)]
    found = f"{place(row)}: {sample[row]!r:.60}"
    if shape == "tokens":
        return "tokens"
    if shape == "ids" or (shape == "numbers" and not can_encode):
        return "ids"
    if shape in _QUESTIONS:
        raise InputError(f"{found} {_QUESTIONS[shape]}")
    texts = [at for at, own in enumerate(shapes) if own == "text"]
    # Among rows of numbers, a few texts may be a header or other strays.
    are_strays = shape == "numbers" and (texts == [0] or len(texts) < len(rows) / 20)
    if (texts and not are_strays) or (shape == "digits" and can_encode):
        return "text"
    raise InputError(
        f"{found} could be text, token ids or codes. Pass --kind text with --tokenizer, "
        "--kind ids, or for codes --template or --offsets"
    )


class TokenCells:
    """Reads `<a_3><b_200>` as two tokens, and so `a3 b200`.

    Almost any word is some token. So where most rows of the sample have only tokens in angle
    brackets, or some, every row must.
    """

    def __init__(self, sample: list[Any], options: Options) -> None:
        self._padding = options.padding
        rows = [row for cell in sample if (row := self._split(cell))]

        def most(holds: Iterable[bool]) -> bool:
            return 2 * sum(holds) >= len(rows)

        self._rule: Callable[[Iterable[Any]], bool] | None = None
        if most(all(map(TOKEN.fullmatch, row)) for row in rows):
            self._rule = all
        elif most(any(map(TOKEN.fullmatch, row)) for row in rows):
            self._rule = any
        self._has_nulls = self._rule is not None or most(len(row) > 1 for row in rows)
        self._bracketed: set[str] = set()

    def read(self, cells: list[Any], place: Place) -> list[list[str]]:
        """A null gives an empty row."""
        rows = []
        for row, cell in enumerate(cells):
            if (tokens := self._split(cell)) is None:
                raise InputError(f"{place(row)}: {cell!r:.60} is not a list of tokens")
            if isinstance(cell, str) and "><" in cell and _NEXT_ITEM.search(cell):
                raise InputError(
                    f"{place(row)}: {cell!r:.60} holds several items. Give each a row; if the "
                    "file is one JSON list, pass --format json"
                )
            if self._has_nulls and len(tokens) == 1 and is_null(tokens[0]):
                tokens = []
            elif self._rule and not self._bracketed.issuperset(tokens):
                if not self._rule(map(TOKEN.fullmatch, tokens)):
                    raise InputError(
                        f"{place(row)}: {cell!r:.60} is not made of tokens in angle brackets, as "
                        "the other items are. If this is a header, pass --header; if it ends in "
                        "padding, --padding"
                    )
                self._bracketed.update(filter(TOKEN.fullmatch, tokens))
            rows.append(tokens)
        return rows

    def _split(self, cell: Any) -> list[str] | None:
        tokens: list[Any]
        if not isinstance(cell, str):
            tokens = list(cell) if isinstance(cell, list | tuple) else [None]
        elif _TOKENS.fullmatch(cell):
            tokens = TOKEN.findall(cell)
        elif _TOKENS.fullmatch(text := printed.unwrapped(cell)) or _JOINED_TOKENS.fullmatch(text):
            tokens = TOKEN.findall(text)
        else:
            tokens = printed.entries(text) if _is_printed_list(text) else cell.split()
        while self._padding is not None and tokens and self._is_padding(tokens[-1]):
            tokens.pop()
        return tokens if set(map(type, tokens)) <= {str} else None

    def _is_padding(self, token: Any) -> bool:
        if is_null(self._padding):
            return token is None or token != token or is_null(token)
        return str(token) == str(self._padding)


def _is_printed_list(text: str) -> bool:
    """`[CLS]` and `[a] [b]` are tokens as they stand."""
    return printed.is_list(text) and ("," in text or bool(_QUOTED_ENTRY.match(text)))
