"""Reads the entries of a JSON list or object one by one, which `json.load` cannot."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gen_plugins.catalog.source import Text
from gen_plugins.errors import InputError

_SPACE = re.compile(r"[ \t\n\ufeff]*")
_DECODER = json.JSONDecoder()
_LONGEST_LITERAL = 32  # An error this near the end of the buffer may be a value cut in two.


class JsonStream:
    def __init__(self, text: Text) -> None:
        self._path, self._chunks = text.path, text.chunks()
        self._buffer, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def entries(self) -> Iterator[Any]:
        """A list's values, or an object's `(key, value)` pairs with any repeated key."""
        closer = "]" if self._take("[{") == "[" else "}"
        more = self.peek() != closer or not self._take(closer)
        while more:
            if closer == "]":
                yield self._value()
            else:
                if self.peek() != '"':
                    raise self._error("expected a key in double quotes", self._at)
                key = self._value()
                self._take(":")
                yield key, self._value()
            more = self._take("," + closer) == ","
        if self.peek() not in ("", "\x1a"):
            raise self._error("more follows its end; for JSON Lines pass --format jsonl", self._at)

    def _take(self, expected: str) -> str:
        found = self.peek()
        if not found or found not in expected:
            raise self._error(f"expected {' or '.join(map(repr, expected))}", self._at)
        self._at += 1
        return found

    def _value(self) -> Any:
        self.peek()
        while True:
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
        """At least doubles what is unread, so that a long value is parsed a few times only."""
        parts, missing = [self._buffer[self._at :]], len(self._buffer) - self._at
        for chunk in self._chunks:
            parts.append(chunk)
            if (missing := missing - len(chunk)) < 0:
                break
        if len(parts) == 1:
            return False
        self._line += self._buffer.count("\n", 0, self._at)
        self._buffer, self._at = "".join(parts), 0
        return True

    def _error(self, problem: str, at: int) -> InputError:
        line, near = self._line + self._buffer.count("\n", 0, at), self._buffer[at : at + 30]
        where = f"at {near!r}" if near else "where the file ends"
        return InputError(f"{self._path}, line {line}: not valid JSON {where}: {problem}")
