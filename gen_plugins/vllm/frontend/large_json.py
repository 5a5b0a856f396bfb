"""Parses a large request in pieces. One call would hold the GIL, and so stop every stream."""

import re
from collections.abc import Container, Iterator
from itertools import chain
from typing import Any

import msgspec
from pydantic_core import from_json

from gen_plugins.rows.ids import Ids, as_ids

PIECE_BYTES = 1 << 16  # About a millisecond of parsing.
_FIRST_ENTRY = re.compile(rb"\[\s*(.)")


def parse_object(text: bytes, id_lists: Container[str] = ()) -> dict[str, Any]:
    """The fields of a JSON object. Call it in a thread.

    A list of ids in one of the fields `id_lists` becomes `Ids`, since even freeing a million Python
    objects takes long.

    Raises:
        ValueError, TypeError, RecursionError: If the text is no object or not strictly JSON, or if
            such a list holds what is no id.
    """
    fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    return {name: _parse(bytes(value), 2 * (name in id_lists)) for name, value in fields.items()}


def _parse(text: bytes, id_levels: int) -> Any:
    """A list holds ids if `id_levels` is 1 or more, and its inner lists do if that is 2."""
    if not (first := _FIRST_ENTRY.match(text)) or (len(text) <= PIECE_BYTES and id_levels < 1):
        return from_json(text, cache_strings=False)
    if first[1] in b"[{n":  # It has an entry for each prompt.
        entries = msgspec.json.decode(text, type=list[msgspec.Raw])
        return [_parse(bytes(each), id_levels - 1) for each in entries]
    pieces = _pieces(text, re.compile(rb'"\s*,(?=\s*")' if first[1] == b'"' else rb","))
    return Ids.join(list(map(as_ids, pieces))) if id_levels > 0 else [*chain.from_iterable(pieces)]


def _pieces(text: bytes, comma: re.Pattern[bytes]) -> Iterator[list[Any]]:
    """The entries of a list, some at a time."""
    start, size = 1, PIECE_BYTES
    while start < len(text):
        end = found.end() if (found := comma.search(text, start + size)) else len(text)
        try:
            yield from_json(b"[%b]" % text[start : end - 1], cache_strings=False)
            start, size = end, PIECE_BYTES
        except ValueError:  # The comma lies inside an entry, so cut further on.
            if not found:
                raise
            size *= 2
