"""Parquet, of which only the chosen columns are read. Numbers never become Python objects."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gen_plugins.catalog.batch import Batch, Cells, places
from gen_plugins.catalog.columns import choose
from gen_plugins.catalog.limits import ARRAY_ROWS
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.source import parsing, uncompressed
from gen_plugins.errors import require
from gen_plugins.rows.arrays import Ragged, starts_of


def read(path: Path, options: Options) -> Iterator[Batch]:
    parquet = require("pyarrow.parquet", "pyarrow")
    with (
        uncompressed(path) as plain,
        open(plain, "rb") as file,
        parsing(path, "Parquet"),
        # Unbuffered, a whole row group is read at once, and that can be the whole file.
        parquet.ParquetFile(
            file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        ) as table,
    ):
        names = table.schema_arrow.names
        if not options.wanted:
            names = [name for name in names if not name.startswith("__index_level_")]  # pandas'
        choice, first = choose(path, names, options), 0
        wanted = [names[at] for at in choice.used]
        for rows in table.iter_batches(ARRAY_ROWS, columns=wanted, use_threads=False):
            columns = {at: _cells(rows.column(names[at])) for at in choice.used}
            numbers = range(first, first := first + len(rows))
            batch = choice.batch(columns.__getitem__, places(path, "row", numbers))
            batch.done = first / max(table.metadata.num_rows, first, 1)
            yield batch


def _cells(column: Any) -> Cells:
    types = require("pyarrow", "pyarrow").types
    kind = column.type
    if not column.null_count:
        if types.is_integer(kind):
            return column.to_numpy()
        if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
            values = column.flatten()
            if types.is_integer(values.type) and not values.null_count:
                if types.is_fixed_size_list(kind):
                    return Ragged(
                        values.to_numpy(), starts_of(np.full(len(column), kind.list_size))
                    )
                return Ragged(values.to_numpy(), starts_of(np.diff(column.offsets.to_numpy())))
    if types.is_decimal(kind) and kind.scale == 0:  # Spark and Snowflake store integers so.
        return [None if value is None else int(value) for value in column.to_pylist()]
    if types.is_binary(kind) or types.is_large_binary(kind):  # Older writers store strings so.
        column = column.cast("large_string")
    return column.to_pylist()
