"""Splits lines into cells."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from gen_plugins.catalog.limits import MAX_LINE_CHARS
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.source import is_comment
from gen_plugins.errors import InputError

Record = tuple[int, list[str]]  # The line where it starts, and its cells.


def records(
    path: Path, lines: Iterable[str], delimiter: str, options: Options, *, first_line: int = 1
) -> Iterator[Record]:
    """Quotes follow RFC 4180, or Spark's backslashes from the first line that needs them.

    Between tabs, many programs never quote, and a title may well begin with a quotation mark. So
    there, a line that breaks the rules is taken as it stands.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    source, number = iter(lines), first_line
    pending: deque[str] = deque()
    taken: list[str] = []
    backslashes = _Backslashes(delimiter, options.escape)

    def onward() -> str | None:
        return pending.popleft() if pending else next(source, None)

    def feed() -> str | None:
        if (line := onward()) is None:
            return None
        taken.append(line)
        if "\\" in line:
            line = backslashes.translated(line, f"{path}, line {number}", is_inside=len(taken) > 1)
        return line + "\n"

    def new_parser() -> Iterator[list[str]]:
        spaces = delimiter != " "
        return csv.reader(
            iter(feed, None), delimiter=delimiter, strict=True, skipinitialspace=spaces
        )

    parser = new_parser()
    while (line := onward()) is not None:
        if options.comment and is_comment(line, options.comment):
            line = ""
        if '"' not in line:
            yield number, line.split(delimiter)
            number += 1
            continue
        pending.appendleft(line)
        taken.clear()
        try:
            cells = next(parser)
            if len(taken) > 1 and delimiter == "\t" and any("\t" in cell for cell in cells):
                raise csv.Error("two stray quotes enclose whole rows")
        except csv.Error as error:
            if delimiter != "\t":
                raise InputError(
                    f"{path}, line {number}: the quotes of {line!r:.80} do not pair up ({error}). "
                    "Double each quote inside a quoted cell, pass --escape if a backslash stands "
                    "before it, or take whole lines as the items with --format text"
                ) from None
            pending.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells, parser = line.split(delimiter), new_parser()
        yield number, cells
        number += len(taken)


class _Backslashes:
    """Turns Spark's `"9\\" nail"` into the `"9"" nail"` of RFC 4180."""

    _QUOTED = re.compile(r'"(?:[^"\\]|\\.)*+"?')
    _ESCAPED = re.compile(r'\\["\\]')

    def __init__(self, delimiter: str, escape: bool | None) -> None:
        self._escape, self._were_plain = escape, False
        self._spark, self._rfc = (
            re.compile(
                rf"(?:(?: *+{quoted}|[^\"{re.escape(delimiter)}]*+)(?:{re.escape(delimiter)}|\Z))*+"
            )
            for quoted in (r'"(?:[^"\\]|\\.)*+"', r'"(?:[^"]|"")*+"')
        )

    def translated(self, line: str, where: str, *, is_inside: bool) -> str:
        """`is_inside` a quoted cell that began on an earlier line."""
        opened = '"' * is_inside + line
        plain = self._QUOTED.sub(self._unescaped, opened)[is_inside:]
        if self._escape is None and plain != line:
            if not self._spark.fullmatch(opened) or self._rfc.fullmatch(opened):
                self._were_plain = True
            elif self._were_plain:
                raise InputError(
                    f"{where}: a backslash escapes a quote here, and earlier ones were read as "
                    "text. Say which holds with --escape or --no-escape"
                )
            else:
                self._escape = True
        return plain if self._escape else line

    def _unescaped(self, quoted: re.Match[str]) -> str:
        return self._ESCAPED.sub(lambda pair: '""' if pair[0][1] == '"' else "\\", quoted[0])
