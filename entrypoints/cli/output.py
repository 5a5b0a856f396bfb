"""Tables for the terminal, in which users' text stays text."""

from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text


def plain(value: object) -> Text:
    """Neither markup nor control characters take effect."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value)))


def listed(kinds: Mapping[str, str]) -> str:
    return ", ".join(f"{name} ({kind})" for name, kind in kinds.items())


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    rows = list(rows)
    table = Table(show_header=bool(header), box=None, pad_edge=False)
    for title in header or [""] * len(rows[0]):
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    console = Console()
    console.width = console.width if console.is_terminal else 10_000  # A pipe gets whole lines.
    console.print(table)
