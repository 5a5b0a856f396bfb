"""What a cell holds: text, whole tokens or numbers.

A cell's *shape* is one of these:
    text, tokens, ids   It shows its kind: `nail`, `<a_3><b_200>`, `[3, 200]`.
    numbers, digits     Text or ids: `3 200`, `3`.
    integer, words      A number, or a list of strings, in a format that has types.
    list                Text that only resembles a list: `['a', 'b']`, `<a_3>-<b_200>`.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import dropwhile
from statistics import median_high
from typing import Any

from gen_plugins.catalog import printed
from gen_plugins.catalog.batch import Account
from gen_plugins.catalog.options import Kind
from gen_plugins.catalog.printed import is_null
from gen_plugins.errors import InputError
from gen_plugins.rows.sequences import Place

# Every repeat is possessive, so that a long cell that nearly matches costs one pass.
TOKEN = re.compile(r"<[^<>\s]++>")
_TOKENS = re.compile(rf"""[\s\[('"]*+(?:{TOKEN.pattern}[\s,;'"]*+)++[\])]?\s*+""")
_USUAL = re.compile(rf"(?!<NA>\Z)(?:{TOKEN.pattern})++").fullmatch
_JOINED_TOKENS = re.compile(rf"(?:(?:[^\w<]|_)*+{TOKEN.pattern}){{2,}}+\W*+")
_NEXT_ITEM = re.compile(r""">\s*+[,;'"][\s,;'"]*+<""")
_QUOTED_ENTRY = re.compile(r"""\[.*?(?<=[\[,\s])['"]|\(.*?['"],""", re.DOTALL)
_FILLERS = printed.NULL_WORDS | {"-1", "-1.", "-1.0", "-100"}  # The usual padding.
_KINDS = "Pass --kind text with --tokenizer, --kind ids, --kind tokens, --template or --offsets"


def plain_shape(cell: Any) -> str:
    """The shape of a cell, where only the plainest ways to write tokens and numbers count."""
    if isinstance(cell, list | tuple) and cell and isinstance(cell[0], str):
        return {"tokens": "tokens", "digits": "ids"}.get(shape_of(cell[0]), "words")
    if not isinstance(cell, str):
        return "integer" if type(cell) in (int, float) else "ids"
    if not printed.PLAIN_NUMBERS.fullmatch(cell):
        return "tokens" if _TOKENS.fullmatch(cell) else "text"
    if printed.is_list(cell.strip()):  # "(1)" is a likely label.
        return "ids" if len(printed.NUMBER.findall(cell)) > 1 else "numbers"
    return "digits" if cell.strip().isdigit() else "numbers"


def shape_of(cell: Any) -> str:
    """The shape of a cell, where lists count however a program has printed or padded them."""
    if (shape := plain_shape(cell)) != "text":
        return shape
    text = printed.unwrapped(cell)
    first = printed.entries(text)[:1] if _is_printed_list(text) else []
    if _TOKENS.fullmatch(text) or any(map(TOKEN.fullmatch, first)):
        return "tokens"
    parts, is_list = printed.numerals(text), printed.is_list(text)
    filled = [*dropwhile(_FILLERS.__contains__, reversed(parts))] if is_list else parts
    if all(part[:1].isdigit() and printed.whole_number(part) is not None for part in filled):
        if len(parts) > 1:
            return "ids" if is_list else "numbers"
        return "numbers" if is_list else "digits"
    parts = [part.strip("[]()") for part in parts]
    if len(parts) > 1 and all(p == "..." or is_null(p) or printed.is_numeral(p) for p in parts):
        return "numbers"
    is_words = is_list and _QUOTED_ENTRY.match(text) and '":' not in text
    return "list" if is_words or _JOINED_TOKENS.fullmatch(text) else "text"


def _shape_in_json(cell: Any) -> str:
    """In a JSON file, a string that holds more JSON is not taken for a printed list."""
    with suppress(RecursionError, TypeError, ValueError):
        if isinstance(json.loads(cell), list | dict):
            return plain_shape(cell)
    return shape_of(cell)


def kind_of(
    sample: list[Any], place: Place, account: Account, may_be_text: bool, is_json: bool
) -> Kind:
    """How to read a column, going by most of the sample. Words such as NULL have no vote."""
    shape = _shape_in_json if is_json and may_be_text else shape_of
    shapes = ["null" if is_null(cell) else shape(cell) for cell in sample]
    votes = Counter("text" if own == "list" else own for own in shapes if own != "null")
    most = max(votes, key=lambda own: (votes[own], own == "tokens", own == "text"), default="null")
    most = "list" if most == "text" and shapes.count("list") > votes[most] / 2 else most
    found = f"{place(row := shapes.index(most))}: {sample[row]!r:.60}"
    if most in ("tokens", "ids") or (most == "numbers" and not may_be_text):
        return "tokens" if most == "tokens" else "ids"
    if most == "words":
        raise InputError(
            f"{found} is a list of strings. If each is one whole token, pass --kind tokens; "
            "an item of text is one string in one --column"
        )
    if not (most == "digits" and may_be_text) and "text" not in map(plain_shape, sample):
        raise InputError(f"{found} could be text, token ids or codes. {_KINDS}")
    if most == "list" or (most == "numbers" and votes["text"] < len(sample) / 20 + 1):
        account.suspect(f"{sample[row]!r:.60} is read as text, but could be codes. {_KINDS}")
    return "text"


class TokenCells:
    """Reads `<a_3><b_200>` as two tokens, and so `a3 b200`."""

    def __init__(
        self, sample: list[Any], padding: int | str | None, is_token: Callable[[str], bool]
    ) -> None:
        self._padding, self._is_token = padding, is_token
        rows = [row for cell in sample if not is_null(cell) and (row := self._split(cell))]
        # Almost any word is a token of some tokenizer, so the usual row decides what a word means.
        shares = [len(TOKEN.findall(" ".join(row))) / len(row) for row in rows]
        self._share = median_high(shares or [0])  # How much of a usual row is in angle brackets.
        self._has_nulls = self._share or 2 * sum(len(row) > 1 for row in rows) >= len(rows)

    def read(self, cells: list[Any], place: Place, account: Account) -> list[list[str]]:
        """The tokens of each cell. A null gives an empty row."""
        if self._padding is None and {*map(type, cells)} == {str} and all(map(_USUAL, cells)):
            return list(map(TOKEN.findall, cells))
        rows = []
        for row, cell in enumerate(cells):
            if (tokens := self._split(cell)) is None:
                raise InputError(f"{place(row)}: {cell!r:.60} is not a list of tokens")
            is_word = isinstance(cell, str) and "<" not in cell and not cell.startswith("[")
            if not tokens or (self._has_nulls and len(tokens) == 1 and is_null(tokens[0])):
                tokens = []
            elif is_word and self._share > 0.5:
                raise InputError(
                    f"{place(row)}: {cell!r:.60} has no tokens in angle brackets, as the other "
                    "items do. For a header, pass --header. If it is an item, write it as a list, "
                    'such as ["other"]'
                )
            elif "".join(tokens).count("<") < (len(tokens) if self._share == 1 else self._share):
                account.suspect(
                    f"{cell!r:.60} is read as an item, though its tokens are not in angle brackets "
                    "as the others' are. For a header, pass --header; for padding, --padding"
                )
            elif isinstance(cell, str) and "><" in cell and _NEXT_ITEM.search(cell):
                raise InputError(
                    f"{place(row)}: {cell!r:.60} holds several items. Give each a row, or if the "
                    "file is one JSON list, pass --format json"
                )
            rows.append(tokens)
        return rows

    def _split(self, cell: Any) -> list[str] | None:
        tokens: list[Any]
        if not isinstance(cell, str):
            tokens = list(cell) if isinstance(cell, list | tuple) else [None]
        elif self._is_token(cell.strip()):  # A token may hold spaces and brackets.
            tokens = [cell.strip()]
        elif _TOKENS.fullmatch(cell):
            tokens = TOKEN.findall(cell)
        elif not all(map(self._is_token, tokens := cell.split())):
            text = printed.unwrapped(cell)
            if _TOKENS.fullmatch(text) or _JOINED_TOKENS.fullmatch(text):
                tokens = TOKEN.findall(text)
            elif _is_printed_list(text):
                tokens = printed.entries(text)
        while self._padding is not None and tokens and self._is_padding(tokens[-1]):
            tokens.pop()
        return tokens if set(map(type, tokens)) <= {str} else None

    def _is_padding(self, token: Any) -> bool:
        if is_null(self._padding):
            return token is None or token != token or is_null(token)
        return str(token) == str(self._padding)


def _is_printed_list(text: str) -> bool:
    """Whether the brackets enclose a list. `[CLS]` and `[a] [b]` are tokens as they stand."""
    return printed.is_list(text) and ("," in text or bool(_QUOTED_ENTRY.match(text)))
