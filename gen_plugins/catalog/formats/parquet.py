"""Parquet: a file, or a folder of parts as Spark writes it. Only the chosen columns are read."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from gen_plugins.catalog.batch import Account, Batch
from gen_plugins.catalog.formats.arrow import ArrowColumns, Derived, pandas_index
from gen_plugins.catalog.limits import ARRAY_ROWS
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.source import first_bytes, parsing, uncompressed
from gen_plugins.errors import InputError, file_errors, require

# If a folder holds one of these, reading all its parts would not give the table.
_NOT_JUST_PARTS = {
    "_delta_log": "is a Delta table, whose folder also keeps deleted rows. Export it as Parquet",
    ".hoodie": "is a Hudi table, whose folder also keeps deleted rows. Export it as Parquet",
    "_temporary": "is still being written, or its job has failed",
}
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_TYPED_VALUES = (r"0|-?[1-9][0-9]{0,17}", r"-?(0|[1-9][0-9]{0,17})\.[0-9]+", "true|false")


def read(path: Path, options: Options, _: Account) -> Iterator[Batch]:
    parts = _parts(path) if path.is_dir() else [path]
    parquet = require("pyarrow.parquet", "pyarrow")
    partitions, names = _partitions(path, parts), None
    for number, part in enumerate(parts):
        with (
            uncompressed(part) as plain,
            open(plain, "rb") as file,
            parsing(part, "Parquet"),
            # Unbuffered, a whole row group is read at once, and that can be the whole file.
            parquet.ParquetFile(
                file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            ) as stored,
        ):
            schema, count = stored.schema_arrow, stored.metadata.num_rows
            if (names := names or schema.names) != schema.names:
                raise InputError(f"{part} has other columns than {parts[0]}")
            # Each part's own index starts again from 0.
            derived = partitions[number] | (pandas_index(schema, count) if part == path else {})
            table = ArrowColumns(part, names, options, derived)
            for rows in stored.iter_batches(ARRAY_ROWS, columns=table.needed, use_threads=False):
                batch = table.batch(rows)
                batch.done = (number + table.rows / max(count, table.rows, 1)) / len(parts)
                yield batch


def _parts(folder: Path) -> list[Path]:
    """The folder's files in the order of their names, with part 2 before part 10."""

    def fail(error: OSError) -> None:
        raise error

    parts = []
    with file_errors("read", folder):
        for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
            if marks := sorted(_NOT_JUST_PARTS.keys() & folders):
                raise InputError(f"{parent} {_NOT_JUST_PARTS[marks[0]]}")
            folders[:] = [name for name in folders if name[0] not in "._" or "=" in name]
            for file in (Path(parent, name) for name in files if name[0] not in "._"):
                if not first_bytes(file).startswith(b"PAR1"):
                    raise OSError(f"it is not a regular file, and {file} is not a Parquet part")
                parts.append(file)
        if not parts:
            raise OSError("it is not a regular file, and holds no Parquet parts")
    return sorted(parts, key=lambda part: re.sub("[0-9]+", lambda n: n[0].zfill(20), str(part)))


def _partitions(folder: Path, parts: list[Path]) -> list[dict[str, Derived]]:
    """For each part, the columns that stand in its path, as in `category=tools/part-0.parquet`."""
    found = []
    for part in parts:
        steps = (step.partition("=") for step in part.relative_to(folder).parts[:-1])
        found.append({unquote(name): unquote(value) for name, equals, value in steps if equals})
    columns: list[dict[str, Derived]] = [{} for _ in parts]
    for name in dict.fromkeys(name for own in found for name in own):
        texts = {own.get(name, _NO_VALUE) for own in found} - {_NO_VALUE}
        is_typed = any(all(re.fullmatch(kind, text) for text in texts) for kind in _TYPED_VALUES)
        values = {text: json.loads(text) if is_typed else text for text in texts}
        for own, column in zip(found, columns, strict=True):
            column[name] = _constant(values.get(own.get(name, _NO_VALUE)))
    return columns


def _constant(value: Any) -> Derived:
    return lambda rows: [value] * len(rows)
