"""Hands the entries of a JSON list or object to the `json` module one at a time.

ijson cannot do this job. It refuses the NaN that `json.dump` writes, turns half of a surrogate pair
into "?", and needs gigabytes for 100 kB of opening brackets.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from gen_plugins.catalog.limits import MAX_LINE_CHARS, TOO_LONG
from gen_plugins.catalog.source import Text
from gen_plugins.errors import InputError

_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")
_DECODER = json.JSONDecoder()
_LONGEST_LITERAL = 32  # A value or an error this near the end of the buffer may be cut in two.


class JsonStream:
    def __init__(self, text: Text) -> None:
        self._path, self._chunks = text.path, text.chunks()
        self._buffer, self._at, self._line = "", 0, 1
        self.opener = self._peek()

    def __iter__(self) -> Iterator[Any]:
        """A list's values, or an object's `(key, value)` pairs with any repeated key."""
        closer = "]" if self._take("[{") == "[" else "}"
        more = self._peek() != closer or not self._take(closer)
        while more:
            if closer == "}" and self._peek() != '"':
                raise self._error("expected a key in double quotes", self._at)
            value = self._value()
            yield (value, self._value()) if closer == "}" and self._take(":") else value
            more = self._take("," + closer) == ","
        if self._peek() not in ("", "\x1a"):
            raise self._error("more follows its end; for JSON Lines pass --format jsonl", self._at)

    def _peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._at = len(self._buffer)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _take(self, expected: str) -> str:
        if not (found := self._peek()) or found not in expected:
            raise self._error(f"expected {' or '.join(map(repr, expected))}", self._at)
        self._at += 1
        return found

    def _value(self) -> Any:
        while True:
            self._peek()
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                near_end = error.pos + _LONGEST_LITERAL > len(self._buffer)
                if not ((near_end or error.msg.startswith("Unterminated")) and self._read_more()):
                    raise self._error(error.msg.removesuffix(" at"), error.pos) from None
            except (RecursionError, ValueError):
                raise self._error("a value is too deep or a number too long", self._at) from None
            else:
                if end + _LONGEST_LITERAL < len(self._buffer) or not self._read_more():
                    self._at = end
                    return value

    def _read_more(self) -> bool:
        """Read four times what is unread, so that a long value is parsed only a few times."""
        parts = [self._buffer[self._at :]]
        if len(parts[0]) > MAX_LINE_CHARS and self.opener == "[":
            raise InputError(f"{self._path}, line {self._line_at(self._at)}: {TOO_LONG}")
        missing = 4 * len(parts[0])
        while missing >= 0 and (chunk := next(self._chunks, "")):
            parts.append(chunk)
            missing -= len(chunk)
        if len(parts) > 1:
            self._line = self._line_at(self._at)
            self._buffer, self._at = "".join(parts), 0
        return len(parts) > 1

    def _line_at(self, at: int) -> int:
        return self._line + self._buffer.count("\n", 0, at)

    def _error(self, problem: str, at: int) -> InputError:
        line, near = self._line_at(at), self._buffer[at : at + 30]
        where = f"at {near!r}" if near else "where the file ends"
        return InputError(f"{self._path}, line {line}: not valid JSON {where}: {problem}")
