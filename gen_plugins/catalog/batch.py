"""What a reader hands on: batches of rows, and an account of what it left out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from gen_plugins.catalog import limits
from gen_plugins.rows.arrays import Array, Ragged
from gen_plugins.rows.sequences import Place

Cells = list[Any] | Array | Ragged  # One column. An array is [rows] or [rows, levels].
ABSENT: Any = object()  # The cell of an attribute that a JSON object does not mention.


@dataclass
class Batch:
    """Some rows of the columns that were asked for."""

    items: Cells
    place: Place
    ids: Cells | None = None
    ids_are_untyped: bool = False  # The format writes 17 and "17" alike.
    is_json: bool = False
    may_hold_header: bool = False  # The format does not say whether the first row is an item.
    done: float | None = None  # How much of the file has been read, from 0 to 1.
    attributes: dict[str, Cells] = field(default_factory=dict)
    aliases: list[Cells] = field(default_factory=list)
    column: str | None = None  # The name of the items' column, if it was chosen as the one left.
    delimiter: str | None = None  # Set for a table in which every cell is text.
    numbers: Array = field(default_factory=lambda: np.empty(0))  # [rows]: each row's number.

    def take(self, rows: Array) -> "Batch":
        return replace(
            self,
            items=_take(self.items, rows),
            ids=None if self.ids is None else _take(self.ids, rows),
            attributes={name: _take(cells, rows) for name, cells in self.attributes.items()},
            aliases=[_take(cells, rows) for cells in self.aliases],
            numbers=self.numbers[rows],
            place=among(rows, self.place),
        )


def places(path: Path, unit: str, numbers: Sequence[Any]) -> Place:
    """Calls row `i` of a batch "a.csv, line 5", where 5 is `numbers[i]`."""
    return lambda row: f"{path}, {unit} {numbers[row]!r:.80}"


def among(rows: Array, place: Place) -> Place:
    """The places in a batch that has only `rows` left."""
    return lambda row: place(int(rows[row]))


def as_list(cells: Cells) -> list[Any]:
    return cells if isinstance(cells, list) else cells.tolist()


def in_batches(rows: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(rows)
    return iter(lambda: list(islice(rest, limits.BATCH_ROWS)), [])


def empty_rows(cells: Cells, *, strip: bool = True) -> list[int]:
    """The rows whose cell is null or empty, or with `strip` holds only spaces."""
    if isinstance(cells, Ragged):
        return np.flatnonzero(cells.lengths == 0).tolist()
    if isinstance(cells, np.ndarray):
        return np.flatnonzero(cells != cells).tolist() if cells.ndim == 1 else []
    kinds = set(map(type, cells))
    is_filled = map(str.strip, cells) if strip and kinds == {str} else cells
    if kinds == {int} or (kinds in ({str}, {list}) and all(is_filled)):
        return []
    stripped = (cell.strip() if strip and isinstance(cell, str) else cell for cell in cells)
    return [row for row, cell in enumerate(stripped) if cell in (None, "", [], ()) or cell != cell]


def _take(cells: Cells, rows: Array) -> Cells:
    if isinstance(cells, list):
        return [cells[row] for row in rows.tolist()]
    return cells.take(rows) if isinstance(cells, Ragged) else cells[rows]


_EXAMPLES = 5  # Shown for each reason.


class Account:
    """Every row that is read, other than the header, is either kept or counted in `skipped`."""

    def __init__(self) -> None:
        self.skipped = 0
        self.added = 0  # Sequences beyond one for each row, from aliases and prefixes.
        self.header = ""  # The column names, as they were read.
        self.doubt = ""  # Another way to read the file, and the flag that chooses it.
        self.first = ""  # The first item and its id, to show how the file was read.
        self.multiline = 0  # Texts with a line break, which stray quotes make of whole rows.
        self._counts = Counter[str]()
        self._examples = defaultdict[str, list[str]](list)

    def leave_out(self, contents: Sequence[Any], reason: str, unit: str = "rows") -> None:
        """Record rows, or other parts of the file, that had content and gave no item."""
        if contents:
            self.skipped += len(contents) if unit == "rows" else 0
            self._counts[label := f"of the {unit}, {reason}"] += len(contents)
            shown = self._examples[label]
            shown += map(shortened, contents[: _EXAMPLES - len(shown)])

    def suspect(self, doubt: str) -> None:
        """Only the first doubt is kept, since later ones usually follow from it."""
        self.doubt = self.doubt or doubt

    @property
    def left_out(self) -> list[str]:
        """A line for each reason, such as "2 of the rows, above the header: 'Shop', '2024'"."""
        return [
            f"{count:,} {label}: {', '.join(self._examples[label])}{', ...' * (count > _EXAMPLES)}"
            for label, count in self._counts.items()
        ]


def shortened(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 50 else f"{text[:37]}...{text[-10:]}"
