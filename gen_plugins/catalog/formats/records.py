"""Splits lines into cells."""

import importlib.util
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gen_plugins.catalog.batch import Account
from gen_plugins.catalog.limits import MAX_LINE_CHARS
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.source import is_comment
from gen_plugins.errors import InputError

Record = tuple[int, list[str]]  # The line where it starts, and its cells.
Records = Iterator[Record]

# The limit on a cell is a setting of the whole `csv` module, so we load a copy of our own.
_SPEC: Any = importlib.util.find_spec("_csv")
csv: Any = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(csv)
csv.field_size_limit(MAX_LINE_CHARS)


def records(
    path: Path,
    lines: Iterable[str],
    delimiter: str,
    options: Options,
    account: Account,
    top: int,
    *,
    one_column: bool = False,
) -> Records:
    """Split the lines, of which the first has the number `top`.

    Quotes follow RFC 4180, or Spark's backslashes from the first line that needs them.
    Between tabs or a delimiter such as `::`, many programs never quote, and a title may well begin
    with a quotation mark. So there, a line that breaks the rules is taken as it stands.
    With `one_column`, a line that does not start with a quote is one cell.
    """
    mark = delimiter if len(delimiter) == 1 else "\0"  # `csv` takes one character. No text has NUL.
    source, number = iter(lines), top
    pending: deque[str] = deque()
    taken: list[str] = []
    backslashes = _Backslashes(mark, options.escape)

    def feed() -> Iterator[str]:
        while (line := pending.popleft() if pending else next(source, None)) is not None:
            taken.append(line)
            line = line if mark is delimiter else line.replace(delimiter, mark)
            if "\\" in line:
                line = backslashes.translated(line, f"{path}, line {number}", len(taken) > 1)
            yield line + "\n"

    dialect = {"delimiter": mark, "strict": True, "skipinitialspace": mark != " "}
    parser = csv.reader(feed(), **dialect)
    while (line := pending.popleft() if pending else next(source, None)) is not None:
        if options.comment and is_comment(line, options.comment):
            account.leave_out([line], "as comments")
            number += 1
            continue
        is_one_cell = one_column and not line.lstrip().startswith('"')
        if is_one_cell or '"' not in line:
            yield number, [line.rstrip(delimiter)] if is_one_cell else line.split(delimiter)
            number += 1
            continue
        pending.appendleft(line)
        taken.clear()
        try:
            cells = next(parser)
            if len(taken) > 1 and mark in "\t\0" and any(mark in cell for cell in cells):
                raise csv.Error("two stray quotes enclose whole rows")
            cells = cells if mark is delimiter else [c.replace(mark, delimiter) for c in cells]
        except csv.Error as error:
            if mark not in "\t\0":
                raise InputError(
                    f"{path}, line {number}: the quotes of {line!r:.80} do not pair up ({error}). "
                    "Double each quote inside a quoted cell, pass --escape if a backslash stands "
                    "before it, or take whole lines as the items with --format text"
                ) from None
            pending.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells, parser = line.split(delimiter), csv.reader(feed(), **dialect)
        yield number, cells
        number += len(taken)


class _Backslashes:
    """Turns Spark's `"9\\" nail"` into the `"9"" nail"` of RFC 4180."""

    _QUOTED = re.compile(r'"(?:[^"\\]|\\.)*+"?')
    _ESCAPED = re.compile(r'\\["\\]')

    def __init__(self, delimiter: str, escape: bool | None) -> None:
        self._escape, self._were_plain = escape, False
        line = r'(?:(?: *+{0}|[^"{1}]*+)(?:{1}|\Z))*+'  # Cells that are quoted as in {0}.
        self._spark = re.compile(line.format(r'"(?:[^"\\]|\\.)*+"', re.escape(delimiter)))
        self._rfc = re.compile(line.format(r'"(?:[^"]|"")*+"', re.escape(delimiter)))

    def translated(self, line: str, where: str, is_inside: bool) -> str:
        """Rewrite a line. With `is_inside`, it starts in a quoted cell from the line before."""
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
