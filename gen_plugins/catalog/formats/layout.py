"""Finds a table's delimiter and header from its first lines, or says that it cannot."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gen_plugins.catalog.batch import Account
from gen_plugins.catalog.cells import plain_shape, shape_of
from gen_plugins.catalog.columns import named, names_in, plain
from gen_plugins.catalog.formats.records import Record, records
from gen_plugins.catalog.limits import MAX_TITLE_ROWS
from gen_plugins.catalog.options import Column, Options
from gen_plugins.errors import InputError

_NOT_IN_TEXT = "\x01\t"  # Hive's delimiter and the tab.
_DECLARED = re.compile(r'"?sep=([^"])"?\s*', re.IGNORECASE)  # Excel's way to name the delimiter.
_USUAL_NAME = re.compile(
    r"(item|product|semantic|token)?(id|sid|sku|asin|name|title|text|label|code|level)s?[0-9]?"
    r"|(item|product|token|sequence)s?"
)


class HeaderQuestion(InputError):
    """A table's first row could be a header or an item."""


@dataclass(frozen=True)
class Layout:
    """How a table is written."""

    delimiter: str
    names: Sequence[str | None]
    header: list[str] | None  # The header's cells, with their spaces.
    header_line: int  # 0 if there is no header.
    top: int  # The first line after any `sep=`.
    width: int  # The cells in a row, counting empty ones that end every row.
    is_full: bool  # The last column is always filled, so extra empty cells are only padding.
    one_column: bool = False  # The delimiter is then ordinary text.


def layout_of(
    path: Path, lines: list[str], options: Options, account: Account, usual: str
) -> Layout:
    declared = _DECLARED.fullmatch(lines[0])
    top = 2 if declared else 1
    lines = lines[top - 1 :]
    account.skipped += top - 1
    given = options.delimiter or (declared and declared[1])
    delimiter = given or _delimiter(path, lines, options, usual)
    rows = _filled_rows(path, lines, delimiter, options, top)
    if _is_one_column(rows, delimiter, options):
        rows = _filled_rows(path, lines, delimiter, options, top, one_column=True)
        at = _header_row(path, rows, options, account)
        line, header = (0, None) if at is None else rows[at]
        name = None if header is None else header[0].strip()
        return Layout(delimiter, [name], header, line, top, 1, is_full=True, one_column=True)
    at = _header_row(path, rows, options, account) if rows else None
    width = _commonest_width(rows)
    if at is None:
        used = max((_filled_width(cells[:width]) for _, cells in rows), default=1)
        return Layout(delimiter, [None] * used, None, 0, top, width, is_full=False)
    line, header = rows[at]
    body = [cells for _, cells in rows[at + 1 :]]
    names: list[str | None] = [cell.strip() for cell in header[: _filled_width(header)]]
    is_full = all(_filled_width(cells) >= len(names) for cells in body)
    only_empty_more = all(_filled_width(cells) <= len(names) for cells in body)
    width = max(len(header), width if only_empty_more else 0)
    names += [None] * (min(len(header), max(map(_filled_width, body), default=0)) - len(names))
    return Layout(delimiter, names, header, line, top, width, is_full)


def _is_one_column(rows: list[Record], delimiter: str, options: Options) -> bool:
    """Whether the delimiter is only part of some items, as the comma is in `Birnen, rot`."""
    names, wide = names_in(options), [cells for _, cells in rows if len(cells) > 1]
    is_first = len(options.wanted) <= 1 and (names or set(options.wanted) <= {1, "1"})
    if not is_first or not wide or len(rows[0][1]) > 1 or delimiter in _NOT_IN_TEXT:
        return False
    if any(named(wide[0], name) for name in names) or any(map(_is_usual_name, wide[0])):
        return False  # The first row is a title, and this is the header.
    is_prose = all(cell[:1] in ("", " ") or '"' in "".join(row) for row in wide for cell in row[1:])
    return is_prose or (options.header is not False and _commonest_width(rows) == 1)


def _filled_rows(
    path: Path,
    lines: list[str],
    delimiter: str,
    options: Options,
    top: int = 1,
    *,
    one_column: bool = False,
) -> list[Record]:
    rows: list[Record] = []
    with suppress(InputError):  # The sample may end inside quotes. Reading reports real faults.
        found = records(path, lines, delimiter, options, Account(), top, one_column=one_column)
        rows.extend(row for row in found if _filled_width(row[1]))
    return rows


def _filled_width(cells: list[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


def _commonest_width(rows: list[Record]) -> int:
    widths = Counter(len(cells) for _, cells in rows)
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _delimiter(path: Path, lines: list[str], options: Options, usual: str) -> str:
    """The delimiter that shows the named columns, or else splits the most rows evenly."""
    tables = {each: _filled_rows(path, lines, each, options) for each in _NOT_IN_TEXT + ",;|"}
    names = names_in(options)
    widths = {
        delimiter: max((len(rows[at][1]) for at in _rows_with_names(rows, names)), default=0)
        for delimiter, rows in tables.items()
    }
    if widest := max(widths.values()):
        return usual if widths[usual] == widest else max(widths, key=widths.__getitem__)
    common = {each: _commonest_width(rows) for each, rows in tables.items()}
    scores = {d: sum(len(row) == n for _, row in tables[d]) for d, n in common.items() if n > 1}
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and best[0] not in _NOT_IN_TEXT:
        both = f"both {best[0]!r} and {best[1]!r}"
        raise InputError(f"{path}: {both} split its rows evenly. Choose one with --delimiter")
    return best[0] if best else usual


def _header_row(path: Path, rows: list[Record], options: Options, account: Account) -> int | None:
    """The index of the header among `rows`, or None. The rows above it are titles."""
    if options.header is False:
        return None
    top = [[cell.strip() for cell in cells] for _, cells in rows[:MAX_TITLE_ROWS]]
    width = _commonest_width(rows)
    if naming := _rows_with_names(rows, names := names_in(options)):
        return next((at for at in naming if len(top[at]) >= width), naming[0])
    used = Counter(_filled_width(cells) for _, cells in rows).most_common(1)[0][0]
    at = next((at for at, cells in enumerate(top) if _filled_width(cells) >= used), 0)
    # A header may leave its last cells empty, and then stands just above the first full row.
    while at and rows[at][0] == rows[at - 1][0] + 1 and not any(map(_is_usual_name, top[at])):
        has_usual_name = any(map(_is_usual_name, above := top[at - 1]))
        has_numbers = any(cell and shape_of(cell) != "text" for cell in top[at])
        may_be_header = options.header and (_filled_width(above) > 1 or has_numbers)
        if len(above) < width or not (has_usual_name or may_be_header):
            break
        at -= 1
    if width == 1 and (titled := _under_a_title(rows)) is not None:
        at = titled
    cells = top[at][: _filled_width(top[at])]
    if options.header or names:
        return at
    has_name = any(map(_is_usual_name, cells))
    is_numbered = len(cells) > 1 and [*filter(None, cells)] == list(map(str, range(len(cells))))
    if has_name and all(plain_shape(cell) == "text" for cell in cells):
        return at
    if not has_name and not is_numbered and any(shape_of(cell) != "text" for cell in cells):
        return None
    # Words above a column of numbers are a header, but "A17" above 18, 19 and 20 may be an item.
    is_words = not has_name and not is_numbered and not re.search("[0-9]{2}", " ".join(cells))
    if not (is_words and len(cells) > 1 and _has_typed_column(rows[at + 1 :])):
        raise HeaderQuestion(
            f"{path}, line {rows[at][0]}: is {', '.join(cells)!r:.80} a header? Say with "
            "--header or --no-header, or if the header is further down, name its --column"
        )
    # A run of rows that are as wide as the table is data with empty cells, and no title.
    if at > 1 and rows[at][0] - rows[0][0] == at and all(len(row) == width for row in top[:at]):
        account.suspect(
            f"every row is read as an item. If {', '.join(cells)!r:.80} is a header, pass "
            "--header, and if not, --no-header"
        )
        return None
    return at


def _rows_with_names(rows: list[Record], names: list[Column]) -> list[int]:
    """The indexes of the first rows that hold all the names."""
    top = enumerate(rows[:MAX_TITLE_ROWS] if names else [])
    return [at for at, (_, cells) in top if all(named(cells, name) for name in names)]


def _is_usual_name(cell: str) -> bool:
    return bool(_USUAL_NAME.fullmatch(plain(cell)))


def _under_a_title(rows: list[Record]) -> int | None:
    """Find a single column's header below a title, which only an empty line sets apart."""
    for at in range(1, min(len(rows), 6)):
        if rows[at][0] > rows[at - 1][0] + 1:
            alone = not _is_usual_name(rows[0][1][0])
            return at if alone and _is_usual_name(rows[at][1][0]) else None
    return None


def _has_typed_column(rows: list[Record]) -> bool:
    """Whether some column holds only numbers or codes."""
    columns = zip(*(cells for _, cells in rows), strict=False)
    return any(all(shape_of(cell) != "text" for cell in column) for column in columns)
