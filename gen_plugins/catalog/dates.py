"""Rewrites a column of dates in ISO 8601, which is the form that filters compare."""

import re
from contextlib import suppress
from datetime import UTC, datetime, time, tzinfo

from dateutil import parser, tz

from gen_plugins.errors import InputError

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"[0-9]{1,2}(?:st|nd|rd|th|\.)?"
# A day and a month in either order. `1.2.10` and `01-11-12` are more often versions and codes.
_EITHER_ORDER = re.compile(
    r"(?:[a-z]{3,9},? )?([0-9]{1,2})(?:/|[.-] ?(?=[0-9]{1,2}[.-] ?[0-9]{4}))"
    r"([0-9]{1,2})[/.-] ?(?:[0-9]{2}){1,2}\b",
    re.IGNORECASE,
)
_OTHER = re.compile(
    r"[0-9]{4}[/.-][0-9]{1,2}[/.-][0-9]|(?:[a-z]{3,9},? )?"
    rf"(?:{_DAY}[ /-]{_MONTH},?[ /-][0-9]{{2}}|{_MONTH} +{_DAY},? (?:[0-9:]{{8}} )?[0-9]{{4}})",
    re.IGNORECASE,
)


def looks_like_a_date(text: str) -> bool:
    """Whether the text starts with a day, a month and a year, in a usual spelling."""
    return bool(_EITHER_ORDER.match(text) or _OTHER.match(text))


def by_format(cell: str, format: str) -> str | None:
    """The cell in ISO 8601, or None if it does not fit a pattern of `strptime`."""
    with suppress(ValueError, re.error):
        moment = datetime.strptime(cell, format)
        # strptime would take the price 123456 for 6 May 1234.
        return None if cell.isdigit() and moment.strftime(format) != cell else _iso(moment)
    return None


def iso_dates(name: str, cells: list[str], format: str, order: str) -> tuple[list[str], str] | None:
    """The cells in ISO 8601 and their order, "d/m" or "m/d". None if some cell is no date.

    A cell that fits `format` is read by it. `order` is taken where the cells do not show theirs.
    """
    known = {cell: date for cell in cells if format and (date := by_format(cell, format))}
    rest = [cell for cell in cells if cell not in known]
    if not all(map(looks_like_a_date, rest)):
        return None
    pairs = {c: (int(m[1]), int(m[2])) for c in rest if (m := _EITHER_ORDER.match(c))}
    shown = {"d/m" if a > 12 else "m/d" for a, b in pairs.values() if (a > 12) != (b > 12)}
    if "%d" in format and "%m" in format:
        shown.add("d/m" if format.index("%d") < format.index("%m") else "m/d")
    order = next(iter(shown), order)
    try:
        known |= {cell: _parsed(cell, cell in pairs and order == "d/m") for cell in rest}
    except (ArithmeticError, ValueError):
        if len(shown) < 2:
            return None
    if len(shown) > 1:
        both = [c for c, (a, b) in pairs.items() if a > 12][:1]
        both += [c for c, (a, b) in pairs.items() if b > 12][:1]
        raise InputError(
            f"the attribute {name!r} has the day first in some dates and the month in others, or "
            f"does not fit --date-format: see {' and '.join(map(repr, both)):.80}"
        )
    if not order and (doubtful := next((c for c, (a, b) in pairs.items() if a != b), None)):
        raise InputError(
            f"the attribute {name!r}: is the day or the month first in {doubtful!r:.40}? Pass "
            "--date-format %d/%m/%Y or %m/%d/%Y, or --date-format '' if it is no date"
        )
    return [known[cell] for cell in cells], order


def _parsed(cell: str, day_first: bool) -> str:
    # dateutil reads JavaScript's GMT+0100 as an hour west of Greenwich.
    text = re.sub(r"(?:GMT|UTC)(?=[+-])| \(.*\)$", "", cell)
    return _iso(parser.parse(text, dayfirst=day_first, tzinfos=_zone))


def _zone(name: str | None, offset: int | None) -> tzinfo | None:
    if offset is None and name:  # A name such as CST stands for several zones.
        raise ValueError(name)
    return None if offset is None else tz.tzoffset(None, offset) if offset else UTC


def _iso(moment: datetime) -> str:
    is_day = moment.tzinfo is None and moment.time() == time()
    return (moment.date() if is_day else moment).isoformat()
