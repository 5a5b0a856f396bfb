"""Picks the reader for a file, and adapts what a third party's reader yields."""

import re
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from gen_plugins import registry
from gen_plugins.catalog.batch import Account, Batch, Cells, places
from gen_plugins.catalog.columns import choose
from gen_plugins.catalog.options import Options, flag
from gen_plugins.catalog.source import first_bytes, plain_name, uncompressed
from gen_plugins.errors import InputError, InputTypeError

PICKLE_ADVICE = (
    "and loading a pickle runs code. Export it where you trust it: numpy.save for an array of "
    "integers, json.dump for a list or a dict, to_parquet for a data frame"
)

_EXTENSIONS = {
    **dict.fromkeys(("", "txt", "lst", "list"), "text"),
    **dict.fromkeys(("ndjson", "jsonlines"), "jsonl"),
    **dict.fromkeys(("pq", "parq"), "parquet"),
    **dict.fromkeys(("arrows", "feather", "ipc"), "arrow"),
} | {"tab": "tsv", "pth": "pt"}
_SIGNATURES = {rb"PAR1[\x00-\x08\x15]": "parquet", rb"\x93NUMPY": "npy", rb"ARROW1\x00": "arrow"}
_LEFT_PACKED_FOR = ("zip", "zst")  # A third party's reader of this name gets the file as it is.
_TABLES = ("text", "csv", "tsv")
_APPLIES_TO = {
    "header": (*_TABLES, "id-text"),
    **dict.fromkeys(("delimiter", "escape", "decimal"), _TABLES),
    **dict.fromkeys(("comment", "encoding"), (*_TABLES, "id-text", "json", "jsonl")),
    "transpose": ("json", "npy", "npz", "pt", "safetensors"),
}


def batches(
    path: Path, options: Options, account: Account, usual: str | None = None
) -> Iterator[Batch]:
    """Read a file. `usual` is the format of one whose extension is text's, or is unknown."""
    installed = registry.entries(registry.FORMATS)
    is_parts = path.is_dir() and (options.format or "parquet").lower() == "parquet"
    start = b"" if is_parts else first_bytes(path)
    name = "parquet" if is_parts else options.format
    name = name or _format_of(path, start, options, [*installed], usual)
    name = name if name in installed else _EXTENSIONS.get(name.lower(), name.lower())
    reader = registry.load(registry.FORMATS, name)
    for option, formats in _APPLIES_TO.items():
        if getattr(options, option) is not None and name not in formats:
            raise InputError(f"{path} is read as {name}, to which {flag(option)} does not apply")
    if not registry.is_built_in(installed[name]):
        return _adapted(path, options, name, reader)
    if name != "pt":
        _refuse_containers(path, start, is_zip=name == "npz")
    return reader(path, options, account)


def _format_of(
    path: Path, start: bytes, options: Options, installed: list[str], usual: str | None
) -> str:
    if (own := path.suffix[1:].lower()) in _LEFT_PACKED_FOR and own in installed:
        return own
    extension = plain_name(path).suffix[1:].lower()
    named = {**_EXTENSIONS, **{name.lower(): name for name in installed}}.get(extension)
    named = None if usual and named == "text" else named
    signed = next((name for magic, name in _SIGNATURES.items() if re.match(magic, start)), None)
    if name := (signed or named) if named in (None, *_TABLES) else named:
        return name
    _refuse_containers(path, start)
    if options.delimiter:  # Only a table has one.
        return "csv"
    if usual:
        return usual
    raise InputError(
        f"{path}: no reader knows the extension .{extension}. "
        f"Name the format with --format: {', '.join(installed)}"
    )


def _refuse_containers(path: Path, start: bytes, *, is_zip: bool = False) -> None:
    framed = re.match(rb"\x80[\x02-\x05]", start) and start[8:9] != b"{"  # "{" is safetensors.
    if framed or path.suffix.lower() in (".pkl", ".pickle"):
        raise InputError(f"{path} is a pickle, {PICKLE_ADVICE}")
    if not is_zip and start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(
            f"{path} is a workbook, or an archive that is not a .zip of one file. Save the sheet "
            "as CSV, or unpack the archive; for a file from torch.save, pass --format pt"
        )


def _adapted(path: Path, options: Options, name: str, reader: Any) -> Iterator[Batch]:
    """Turn the lists and dicts that a third party's reader yields into batches."""
    first, unpacked = 0, nullcontext(path) if name in _LEFT_PACKED_FOR else uncompressed(path)

    def tables() -> Iterator[Any]:
        with unpacked as plain, registry.blaming(registry.FORMATS, name):
            yield from reader(plain)

    for given in tables():
        table = given if isinstance(given, Mapping) else {None: given}
        columns = [_as_cells(column, name) for column in table.values()]
        if len(set(map(len, columns))) > 1:
            raise InputError(f"{path}: the reader {name!r} gave columns of different lengths")
        names = [None if key is None else str(key) for key in table]
        choice = choose(path, names, options)
        rows = range(first, first := first + len(columns[0]))
        yield choice.batch(columns.__getitem__, places(path, "row", rows))


def _as_cells(column: Any, name: str) -> Cells:
    if isinstance(column, list | tuple | range):
        return [cell.tolist() if hasattr(cell, "tolist") else cell for cell in column]
    if hasattr(column, "__array__") and (array := np.asarray(column)).ndim:
        return array if array.dtype.kind in "iu" else _as_cells(array.tolist(), name)
    raise InputTypeError(
        f"the reader {name!r} must yield batches, each a list of items or a dict of such lists, "
        f"not {column!r:.60}"
    )
