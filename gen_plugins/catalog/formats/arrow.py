"""Arrow files and streams: Feather, and what the `datasets` library saves."""

from collections.abc import Iterator
from pathlib import Path

from gen_plugins.catalog.batch import Batch
from gen_plugins.catalog.formats.arrow_tables import Table, pandas_index
from gen_plugins.catalog.limits import ARRAY_ROWS
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.source import first_bytes, parsing, uncompressed
from gen_plugins.errors import require


def read(path: Path, options: Options) -> Iterator[Batch]:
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
        table = Table(path, reader.schema.names, options, index)
        for rows in stored:
            rows.validate()
            for first in range(0, len(rows), ARRAY_ROWS):
                batch = table.batch(rows.slice(first, ARRAY_ROWS))
                batch.done = file.tell() / size
                yield batch
