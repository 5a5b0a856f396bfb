"""Reads the entries of a JSON list or object one by one, which `json.load` cannot."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from gen_plugins.catalog.limits import MAX_LINE_CHARS
from gen_plugins.catalog.source import Text
from gen_plugins.errors import InputError

_SPACE = re.compile(r"[ \t\n\ufeff]*")
_DECODER = json.JSONDecoder()
_LONGEST_LITERAL = 32  # An error this near the end of the buffer may be a value cut in two.


class _TooLong(InputError):
    """A value is over the limit. The stream still stands at its start."""


class JsonStream:
    def __init__(self, text: Text, is_table: Callable[[str, Any], bool] = lambda *_: False) -> None:
        """A value of the outer object may be over the limit if `is_table(key, its first entry)`."""
        self._path, self._chunks, self._is_table = text.path, text.chunks(), is_table
        self._buffer, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def entries(self) -> Iterator[Any]:
        """A list's values, or an object's `(key, value)` pairs with any repeated key."""
        yield from self._entries(self._member)
        if self.peek() not in ("", "\x1a"):
            raise self._error("more follows its end; for JSON Lines pass --format jsonl", self._at)

    def _entries(self, member: Callable[[str], Any]) -> Iterator[Any]:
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
                yield key, member(key)
            more = self._take("," + closer) == ","

    def _member(self, key: str) -> Any:
        try:
            return self._value()
        except _TooLong:
            if (opener := self.peek()) not in "[{":
                raise
            entries = self._entries(lambda _: self._value())
            if not (first := list(islice(entries, 1))) or not self._is_table(key, first[0]):
                raise
        return [*first, *entries] if opener == "[" else dict([*first, *entries])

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
                if not ((near_end or error.msg.startswith("Unterminated")) and self._read_on()):
                    raise self._error(error.msg.removesuffix(" at"), error.pos) from None
            except (RecursionError, ValueError):
                raise self._error("a value is too deep or a number too long", self._at) from None
            else:
                if end + _LONGEST_LITERAL < len(self._buffer) or not self._read_more():
                    self._at = end
                    return value

    def _read_on(self) -> bool:
        """Reads more, and then until the value might end, since until then parsing is in vain."""
        closer = {"[": "]", "{": "}"}.get(self._buffer[self._at : self._at + 1], "")
        has_more = self._read_more()
        while closer not in self._buffer and self._read_more():
            pass
        return has_more

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a long value is parsed a few times only."""
        if (unread := len(self._buffer) - self._at) > MAX_LINE_CHARS + _LONGEST_LITERAL:
            raise _TooLong(
                f"{self._path}, line {self._line_at(self._at)}: a value is over the limit of "
                f"{MAX_LINE_CHARS:,} characters"
            )
        parts, missing = [self._buffer[self._at :]], min(unread, MAX_LINE_CHARS - unread)
        for chunk in self._chunks:
            parts.append(chunk)
            if (missing := missing - len(chunk)) < 0:
                break
        if len(parts) == 1:
            return False
        self._line = self._line_at(self._at)
        self._buffer, self._at = "".join(parts), 0
        return True

    def _line_at(self, at: int) -> int:
        return self._line + self._buffer.count("\n", 0, at)

    def _error(self, problem: str, at: int) -> InputError:
        line, near = self._line_at(at), self._buffer[at : at + 30]
        where = f"at {near!r}" if near else "where the file ends"
        return InputError(f"{self._path}, line {line}: not valid JSON {where}: {problem}")
