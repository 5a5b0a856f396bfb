"""Finds the columns that hold the items, their ids and their attributes."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gen_plugins.catalog.batch import Batch, Cells, as_list, empty_rows
from gen_plugins.catalog.options import Column, Options, RowOptions
from gen_plugins.errors import InputError
from gen_plugins.rows.attributes import check_names
from gen_plugins.rows.sequences import Place


class MissingColumns(InputError):
    """The file lacks columns that were asked for."""

    def __init__(self, message: str, columns: Sequence[Column] = ()) -> None:
        super().__init__(message)
        self.columns = columns


@dataclass(frozen=True)
class Choice:
    """The positions of the chosen columns among a file's."""

    items: list[int]  # One column, or one for each level of a code.
    ids: int | None = None
    attributes: dict[str, int] = field(default_factory=dict)
    aliases: list[int] = field(default_factory=list)
    left: str | None = None  # The name of the items' column, if no option named it.
    keys: list[str] | None = None  # For `RowOptions`: what to call each of the `items` columns.

    @property
    def used(self) -> list[int]:
        every = {*self.items, *self.attributes.values(), *self.aliases, self.ids}
        return [at for at in every if at is not None]

    def batch(self, column: Callable[[int], Cells], place: Place) -> Batch:
        columns = [column(at) for at in self.items]
        if self.keys is not None:
            rows = zip(*map(as_list, columns), strict=True)
            return Batch([dict(zip(self.keys, row, strict=True)) for row in rows], place)
        ids = None if self.ids is None else column(self.ids)
        attributes = {name: column(at) for name, at in self.attributes.items()}
        aliases = [column(at) for at in self.aliases]
        items = _side_by_side(columns)
        return Batch(items, place, ids, attributes=attributes, aliases=aliases, column=self.left)


def choose(path: Path, names: Sequence[str | None], options: Options, *, hint: str = "") -> Choice:
    """Match the options to the names, which are None with no header. `hint` ends each error."""
    if isinstance(options, RowOptions):
        keys = [name or str(at) for at, name in enumerate(names, 1)]
        keys = [key if keys.index(key) == at else f"{key}.{at + 1}" for at, key in enumerate(keys)]
        return Choice(list(range(len(keys))), keys=keys)
    shown = [f"{at}" + (f" {name!r:.40}" if name else "") for at, name in enumerate(names[:20], 1)]
    has = f"Its columns are: {', '.join(shown) or 'none'}{', ...' * (len(names) > 20)}{hint}"

    def find(wanted: Column, by_name: bool = True) -> list[int]:
        number = _number(wanted) or 0
        return (by_name and named(names, wanted)) or [number - 1] * (1 <= number <= len(names))

    # A number is first tried as a name. Under pandas' header 0,1,2, that would make columns 2 and 3
    # the same one, so in such a case all numbers are positions.
    numbered = {wanted for wanted in options.columns if _number(wanted) is not None}
    are_places = len({at for wanted in numbered for at in find(wanted)}) < len(numbered)

    def position(wanted: Column, flag: str) -> int:
        found = find(wanted, by_name=not are_places or _number(wanted) is None)
        if len(found) > 1:
            raise InputError(f"{path} has several columns {wanted!r}; give {flag} a number. {has}")
        if not found:
            missing = [column for column in options.wanted if not find(column)]
            raise MissingColumns(f"{path} has no column {wanted!r:.60} for {flag}. {has}", missing)
        return found[0]

    attributes = {}
    for wanted in options.attributes:
        at, label = position(wanted, "--attribute"), str(wanted).rpartition("=")[0]
        attributes[str(wanted) if named(names, wanted) else label or names[at] or str(wanted)] = at
    ids = None if options.id_column is None else position(options.id_column, "--id-column")
    check_names(attributes)
    aliases = [position(wanted, "--aliases") for wanted in options.alias_columns]
    items = [position(wanted, "--column") for wanted in options.columns]
    others = [at for at in range(len(names)) if at not in (ids, *attributes.values(), *aliases)]
    if not items and len(others) != 1:
        raise InputError(
            f"{path}: say which column holds the items with --column, once for each if the levels "
            f"of a code have their own. {has}"
        )
    return Choice(items or others, ids, attributes, aliases, None if items else names[others[0]])


def named(names: Sequence[str | None], wanted: Column) -> list[int]:
    """The columns with this name, or failing that with one like it. An `int` is never a name."""
    if not isinstance(wanted, str):
        return []
    exact = [at for at, name in enumerate(names) if name == wanted]
    return exact or [at for at, name in enumerate(names) if name and plain(name) == plain(wanted)]


def plain(name: str) -> str:
    """A name without the differences between `Item ID` and `item_id`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def names_in(options: Options) -> list[Column]:
    """The columns that were asked for by name."""
    return [column for column in options.wanted if _number(column) is None]


def looks_transposed(rows: int, columns: int) -> bool:
    return rows <= 16 and columns > max(16, 4 * rows)


def _number(column: Column) -> int | None:
    """The number in `3`, or in `genres=3`, which also gives the column a name."""
    found = re.fullmatch(r"(?:.+=)?(-?[0-9]{1,9})", str(column))
    return int(found[1]) if found else None if isinstance(column, str) else 0


def _side_by_side(columns: list[Cells]) -> Cells:
    if len(columns) == 1:
        return columns[0]
    arrays = [c for c in columns if isinstance(c, np.ndarray) and c.ndim == 1]
    is_numeric = len(arrays) == len(columns) and np.result_type(*arrays).kind in "iuf"
    if is_numeric and not empty_rows(arrays[-1]):
        return np.column_stack(arrays)
    rows: list[list[Any]] = [list(row) for row in zip(*map(as_list, columns), strict=True)]
    for row in rows:
        # A shorter code leaves its last cells empty, or NaN.
        while row and (row[-1] in (None, "") or row[-1] != row[-1]):
            row.pop()
    return rows
