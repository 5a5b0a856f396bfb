"""Splits lines into cells."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from gen_plugins.catalog.limits import MAX_LINE_CHARS
from gen_plugins.errors import InputError

Record = tuple[int, list[str]]  # The line where it starts, and its cells.


def records(
    path: Path, lines: Iterable[str], delimiter: str, *, first_line: int = 1
) -> Iterator[Record]:
    """Quotes follow RFC 4180.

    Between tabs, many programs never quote, and a title may well begin with a quotation mark. So
    there, a line that breaks the rules is taken as it stands.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    source, number = iter(lines), first_line
    pending: deque[str] = deque()
    taken: list[str] = []

    def onward() -> str | None:
        return pending.popleft() if pending else next(source, None)

    def feed() -> str | None:
        if (line := onward()) is None:
            return None
        taken.append(line)
        return line + "\n"

    def new_parser() -> Iterator[list[str]]:
        spaces = delimiter != " "
        return csv.reader(
            iter(feed, None), delimiter=delimiter, strict=True, skipinitialspace=spaces
        )

    parser = new_parser()
    while (line := onward()) is not None:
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
                    "Double each quote inside a quoted cell, or take whole lines as the items with "
                    "--format text"
                ) from None
            pending.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells, parser = line.split(delimiter), new_parser()
        yield number, cells
        number += len(taken)
