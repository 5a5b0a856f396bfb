"""Arrow files and streams, and the tables that Parquet shares. Numbers stay in arrays."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np

from gen_plugins.catalog.batch import Account, Batch, Cells, places
from gen_plugins.catalog.columns import choose, named
from gen_plugins.catalog.limits import ARRAY_ROWS
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.source import first_bytes, parsing, uncompressed
from gen_plugins.errors import require
from gen_plugins.rows.arrays import Ragged, starts_of

Derived = Callable[[range], Cells]  # A column that is not stored, for some rows.

_INDEX = "__index_level_"  # pandas' name for an index that has none.


def read(path: Path, options: Options, _: Account) -> Iterator[Batch]:
    ipc = require("pyarrow.ipc", "pyarrow")
    with uncompressed(path) as plain, open(plain, "rb") as file, parsing(path, "Arrow"):
        size, index = plain.stat().st_size, {}
        if first_bytes(plain).startswith(b"ARROW1"):
            reader = ipc.open_file(file)
            numbers = range(reader.num_record_batches)
            if options.id_column is not None and reader.schema.pandas_metadata:
                index = pandas_index(reader.schema, sum(map(len, map(reader.get_batch, numbers))))
            stored = map(reader.get_batch, numbers)
        else:
            stored = reader = ipc.open_stream(file)
        table = ArrowColumns(path, reader.schema.names, options, index)
        for rows in stored:
            rows.validate()
            for first in range(0, len(rows), ARRAY_ROWS):
                batch = table.batch(rows.slice(first, ARRAY_ROWS))
                batch.done = file.tell() / size
                yield batch


class ArrowColumns:
    """Takes the chosen columns from record batches, or from those that are `derived`."""

    def __init__(
        self, path: Path, stored: list[str], options: Options, derived: Mapping[str, Derived]
    ) -> None:
        def is_asked(name: str) -> bool:
            return any(named([name], wanted) for wanted in options.wanted)

        stored = [name for name in stored if options.wanted or not name.startswith(_INDEX)]
        is_free = is_asked("index") and not named(stored, "index")
        names = ["index" if is_free and name == f"{_INDEX}0__" else name for name in stored]
        self._derived = {
            name: column
            for name, column in derived.items()
            if name not in names and (is_asked(name) or (options.columns and name != "index"))
        }
        self._path, self._sources, self.rows = path, [*stored, *self._derived], 0
        self._choice = choose(path, [*names, *self._derived], options)
        self.needed = [stored[at] for at in self._choice.used if at < len(stored)]

    def batch(self, rows: Any) -> Batch:
        numbers = range(self.rows, self.rows + len(rows))
        self.rows = numbers.stop

        def column(at: int) -> Cells:
            derived = self._derived.get(self._sources[at])
            return derived(numbers) if derived else _cells(rows.column(self._sources[at]))

        return self._choice.batch(column, places(self._path, "row", numbers))


def pandas_index(schema: Any, rows: int) -> dict[str, Derived]:
    """pandas stores an index of evenly spaced integers as a note, and not as a column."""
    notes = (schema.pandas_metadata or {}).get("index_columns", ())
    if len(notes) != 1 or not isinstance(note := notes[0], dict) or note.get("kind") != "range":
        return {}
    ids = range(note["start"], note["stop"], note["step"])
    if len(ids) != rows:  # Another program has since changed the table.
        return {}
    name = "index" if note["name"] is None else str(note["name"])
    return {name: lambda at: ids.start + ids.step * np.arange(at.start, at.stop)}


def _cells(column: Any) -> Cells:
    types = require("pyarrow", "pyarrow").types
    column.validate(full=True)
    kind = column.type

    def is_number(values: Any) -> bool:
        is_numeric = types.is_integer(values.type) or types.is_floating(values.type)
        return is_numeric and not values.null_count

    if is_number(column) or types.is_floating(kind):  # A null float becomes NaN.
        return column.to_numpy(zero_copy_only=False)
    is_fixed = types.is_fixed_size_list(kind)
    is_list = is_fixed or types.is_list(kind) or types.is_large_list(kind)
    if is_list and not column.null_count and is_number(values := column.flatten()):
        lengths = np.full(len(column), kind.list_size) if is_fixed else np.diff(column.offsets)
        return Ragged(values.to_numpy(), starts_of(lengths))
    if types.is_decimal(kind) and kind.scale == 0:  # Spark and Snowflake store integers so.
        return [v if v is None or not -(2**63) <= v < 2**64 else int(v) for v in column.to_pylist()]
    if types.is_fixed_size_binary(getattr(kind, "storage_type", kind)) and kind.byte_width == 16:
        values = getattr(column, "storage", column).to_pylist()
        return [value and str(UUID(bytes=value)) for value in values]
    if types.is_binary(kind) or types.is_large_binary(kind):  # Older writers store strings so.
        column = column.cast("large_string")
    return column.to_pylist()
