"""What a reader hands on: some rows of the columns of items, ids and attributes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gen_plugins.rows.arrays import Array, Ragged
from gen_plugins.rows.sequences import Place

Cells = list[Any] | Array | Ragged


@dataclass
class Batch:
    items: Cells
    place: Place
    ids: Cells | None = None
    ids_are_untyped: bool = False  # The format writes 17 and "17" alike.
    skipped: int = 0  # Empty rows, titles and repeated headers, which are not among the items.
    done: float | None = None  # How much of the file has been read, from 0 to 1.
    attributes: dict[str, Cells] = field(default_factory=dict)
    delimiter: str | None = None  # Of a table in which every cell is text.

    def take(self, rows: Array) -> "Batch":
        return replace(
            self,
            items=_take(self.items, rows),
            ids=None if self.ids is None else _take(self.ids, rows),
            attributes={name: _take(cells, rows) for name, cells in self.attributes.items()},
            place=among(rows, self.place),
        )


def places(path: Path, unit: str, numbers: Sequence[Any]) -> Place:
    """Calls row `i` of a batch "a.csv, line 5", where 5 is `numbers[i]`."""
    return lambda row: f"{path}, {unit} {numbers[row]!r:.80}"


def among(rows: Array, place: Place) -> Place:
    """For a batch that has only these rows left."""
    return lambda row: place(int(rows[row]))


def as_list(cells: Cells) -> list[Any]:
    return cells if isinstance(cells, list) else cells.tolist()


def _take(cells: Cells, rows: Array) -> Cells:
    if isinstance(cells, list):
        return [cells[row] for row in rows.tolist()]
    return cells.take(rows) if isinstance(cells, Ragged) else cells[rows]
