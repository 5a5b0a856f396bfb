"""Parses a large request in pieces. One call would hold the GIL, and so stop every stream."""

import re
from typing import Any

import msgspec
from pydantic_core import from_json

PIECE_BYTES = 1 << 16  # About a millisecond of parsing.
_FIRST_ENTRY = re.compile(rb"\[\s*(.)")


def parse_object(text: bytes) -> dict[str, Any]:
    """The fields of a JSON object. Call it in a thread.

    Raises:
        ValueError, RecursionError: If the text is no object, or not strictly JSON.
    """
    fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    return {name: _parse(bytes(value)) for name, value in fields.items()}


def _parse(text: bytes) -> Any:
    if len(text) <= PIECE_BYTES or not (first := _FIRST_ENTRY.match(text)):
        return from_json(text, cache_strings=False)
    if first[1] in b"[{n":  # It has an entry for each prompt.
        return [_parse(bytes(each)) for each in msgspec.json.decode(text, type=list[msgspec.Raw])]
    comma = re.compile(rb'"\s*,(?=\s*")' if first[1] == b'"' else rb",")
    entries, start, size = [], 1, PIECE_BYTES
    while start < len(text):
        end = found.end() if (found := comma.search(text, start + size)) else len(text)
        try:
            entries += from_json(b"[%b]" % text[start : end - 1], cache_strings=False)
            start, size = end, PIECE_BYTES
        except ValueError:  # The comma lies inside an entry, so cut further on.
            if not found:
                raise
            size *= 2
    return entries
