"""Finds a table's delimiter and header from its first lines, or says that it cannot."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gen_plugins.catalog.cells import shape_of
from gen_plugins.catalog.columns import named, names_in, plain
from gen_plugins.catalog.formats.records import Record, records
from gen_plugins.catalog.limits import MAX_TITLE_ROWS
from gen_plugins.catalog.options import Column, Options
from gen_plugins.errors import InputError

SAMPLE_LINES = 10 * MAX_TITLE_ROWS
NOT_IN_TEXT = "\x01\t"  # Hive's delimiter and the tab.

_DECLARED = re.compile(r'"?sep=([^"])"?\s*', re.IGNORECASE)  # Excel's way to name the delimiter.
_USUAL_NAME = re.compile(
    r"(item|product|semantic|token)?(id|sid|sku|asin|name|title|text|label|code|level)s?[0-9]?"
    r"|(item|product|token|sequence)s?"
)


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: Sequence[str | None]
    header: list[str] | None  # As it is written.
    first_line: int  # Of the rows under the header.
    rows_above: int
    width: int  # With any empty cells that end every row.
    is_full: bool  # The last column is never empty, so an empty cell after it has not been pushed.


def layout_of(path: Path, lines: list[str], options: Options, usual: str) -> Layout:
    declared = _DECLARED.fullmatch(lines[0])
    top = 2 if declared else 1
    lines = lines[top - 1 :]
    given = options.delimiter or (declared and declared[1])
    delimiter = given or _delimiter(path, lines, options, usual)
    rows = _filled_rows(path, lines, delimiter, options, top)
    at = _header_row(path, rows, options) if rows else None
    width = _commonest_width(rows)
    if at is None:
        used = max((_used(cells[:width]) for _, cells in rows), default=1)
        return Layout(delimiter, [None] * used, None, top, top - 1, width, is_full=False)
    line, header = rows[at]
    names = [cell.strip() for cell in header[: _used(header)]]
    first_line = line + 1 + sum(cell.count("\n") for cell in header)
    body = [cells for _, cells in rows[at + 1 :]]
    is_full = all(_used(cells) >= len(names) for cells in body)
    only_empty_more = all(_used(cells) <= len(names) for cells in body)
    width = max(len(header), width if only_empty_more else 0)
    return Layout(delimiter, names, header, first_line, line - 1, width, is_full)


def _filled_rows(
    path: Path, lines: list[str], delimiter: str, options: Options, top: int = 1
) -> list[Record]:
    rows: list[Record] = []
    with suppress(InputError):  # The sample may end inside quotes. A real fault is met again.
        rows.extend(
            row for row in records(path, lines, delimiter, options, first_line=top) if _used(row[1])
        )
    return rows


def _used(cells: list[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


def _commonest_width(rows: list[Record]) -> int:
    widths = Counter(len(cells) for _, cells in rows)
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _delimiter(path: Path, lines: list[str], options: Options, usual: str) -> str:
    """The one that shows the named columns, or else that splits the most rows evenly."""
    tables = {each: _filled_rows(path, lines, each, options) for each in NOT_IN_TEXT + ",;|"}
    names = names_in(options)
    widths = {
        delimiter: max((len(rows[at][1]) for at in _naming(rows, names)), default=0)
        for delimiter, rows in tables.items()
    }
    if widest := max(widths.values()):
        return usual if widths[usual] == widest else max(widths, key=widths.__getitem__)
    scores = {}
    for delimiter, rows in tables.items():
        if (width := _commonest_width(rows)) > 1:
            scores[delimiter] = sum(len(cells) == width for _, cells in rows)
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and best[0] not in NOT_IN_TEXT:
        raise InputError(
            f"{path}: both {best[0]!r} and {best[1]!r} split its rows evenly. "
            "Say which is meant with --delimiter"
        )
    return best[0] if best else usual


def _header_row(path: Path, rows: list[Record], options: Options) -> int | None:
    """Which of `rows` is the header. Those above it are a title."""
    if options.header is False:
        return None
    top = [[cell.strip() for cell in cells] for _, cells in rows[:MAX_TITLE_ROWS]]
    width = _commonest_width(rows)
    if naming := _naming(rows, names := names_in(options)):
        return next((at for at in naming if len(top[at]) >= width), naming[0])
    used = Counter(_used(cells) for _, cells in rows).most_common(1)[0][0]
    at = next((at for at, cells in enumerate(top) if _used(cells) >= used), 0)
    if width == 1 and (titled := _under_a_title(rows)) is not None:
        at = titled
    cells = top[at][: _used(top[at])]
    if options.header or names:
        return at
    verdict = _is_header(cells, [cells for _, cells in rows[at + 1 :]])
    if verdict is not None:
        return at if verdict else None
    raise InputError(
        f"{path}, line {rows[at][0]}: is {', '.join(cells)!r:.80} a header? "
        "Say with --header or --no-header, or if the header is further down, name its --column"
    )


def _is_header(cells: list[str], below: list[list[str]]) -> bool | None:
    """None where the row could be either."""
    if may_be_numbered(cells, below):
        return None
    has_name = any(map(_is_usual_name, cells))
    if any(shape_of(cell) != "text" for cell in cells):
        return None if has_name else False
    has_serial = any(re.search("[0-9]{2}", cell) for cell in cells)  # "A17" above 18, 19 and 20.
    return has_name or (len(cells) > 1 and not has_serial and _has_typed_column(below)) or None


def may_be_numbered(cells: list[str], below: list[list[str]]) -> bool:
    """pandas names its columns 0, 1, 2, which are good items and codes too."""
    filled = [*filter(None, cells)]
    if filled == list(map(str, range(len(filled)))):
        return len(cells) > 1 or (bool(below) and below[0][0].strip() != "1")
    for at in (at for at, cell in enumerate(cells) if cell == "0"):
        column = [row[at].strip() for row in below if at < len(row) and row[at].strip()]
        if column and not any(re.fullmatch(r"[-+]?[0-9.]+|[0-9]+,[0-9]{1,2}", c) for c in column):
            return True
    return False


def splits_evenly(path: Path, lines: list[str], options: Options) -> str | None:
    """A delimiter at which these lines look like a table, and not like texts that hold it."""
    for delimiter in NOT_IN_TEXT:
        if sum(delimiter in line for line in lines) > len(lines) / 2:
            return delimiter
    if len(lines) < 2 or sum(shape_of(line) == "text" for line in lines) <= len(lines) / 2:
        return None
    firsts, rests = zip(*(line.partition(" ")[::2] for line in lines), strict=True)
    if len(set(firsts)) > 1 and all(shape_of(rest) in ("tokens", "ids") for rest in rests[1:]):
        return " "
    for delimiter in ",;|":
        found = _filled_rows(path, lines, delimiter, options)
        width = _commonest_width(found)
        rows = [cells for _, cells in found if len(cells) == width]
        if width < 2 or len(rows) < max(0.9 * len(found), len(lines) / 2, 2):
            continue
        is_tight = sum(cells[1].startswith(" ") for cells in rows) < len(rows) / 2
        is_typed = _has_typed_column([cells if is_tight else cells[:1] for cells in rows[1:]])
        has_header = (any if is_tight else all)(map(_is_usual_name, rows[0]))
        if is_typed or has_header or (is_tight and delimiter == ","):
            return delimiter
    return None


def _naming(rows: list[Record], names: list[Column]) -> list[int]:
    """Which of the first rows hold all the names."""
    top = enumerate(rows[:MAX_TITLE_ROWS] if names else [])
    return [at for at, (_, cells) in top if all(named(cells, name) for name in names)]


def _is_usual_name(cell: str) -> bool:
    return bool(_USUAL_NAME.fullmatch(plain(cell)))


def _under_a_title(rows: list[Record]) -> int | None:
    """In a single column, only an empty line sets a title apart from the header."""
    for at in range(1, min(len(rows), 6)):
        if rows[at][0] > rows[at - 1][0] + 1:
            alone = not _is_usual_name(rows[0][1][0])
            return at if alone and _is_usual_name(rows[at][1][0]) else None
    return None


def _has_typed_column(rows: list[list[str]]) -> bool:
    """Whether some column holds only numbers or codes."""
    columns = zip(*rows, strict=False)
    return any(all(shape_of(cell) != "text" for cell in column) for column in columns)
