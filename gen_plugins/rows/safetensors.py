"""The safetensors layout, in which trie files and some catalogs are kept.

The library is not used, because it can neither map arrays for NumPy nor checksum them as it reads.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from gen_plugins.rows.arrays import Array

INTEGERS = {
    f"{sign}{8 * size}": np.dtype(f"<{sign.lower()}{size}")
    for sign in "IU"
    for size in (1, 2, 4, 8)
}
NUMBERS = INTEGERS | {f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)}
NUMBERS["BOOL"] = np.dtype(bool)


class ForeignError(ValueError):
    """The file is in another format."""


class LengthError(ValueError):
    """The file is shorter or longer than its header says."""


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: dict[str, Any]
    raw: bytes  # Everything before the arrays.
    data_bytes: int  # Everything after.

    def check_spans(self) -> None:
        """The arrays must fill the rest of the file, with no gap or overlap."""
        end = 0
        with _any_damage():
            for low, high in sorted(entry["data_offsets"] for entry in self.entries.values()):
                if type(low) is not int or type(high) is not int or not end == low <= high:
                    raise ValueError("its arrays overlap or leave a gap")
                end = high
        if end != self.data_bytes:
            raise LengthError(
                f"{len(self.raw) + self.data_bytes:,} bytes, where its header gives "
                f"{len(self.raw) + end:,}. It was cut off, added to, or is still being written"
            )

    def array(self, name: str, data: Array, types: dict[str, Any] = INTEGERS) -> Array | str:
        """A view into `data`, the bytes after the header, or its type's name if not in `types`."""
        with _any_damage():
            entry = self.entries[name]
            (low, high), dtype, shape = entry["data_offsets"], str(entry["dtype"]), entry["shape"]
            if min(shape, default=0) < 0:
                raise ValueError(f"the shape of {name} is negative")
            return data[low:high].view(types[dtype]).reshape(shape) if dtype in types else dtype


def read_header(file: IO[bytes], max_bytes: int) -> Header:
    """Read the header at the start of the file. Any damage raises ValueError."""
    size, start = os.fstat(file.fileno()).st_size, file.read(9)
    length = int.from_bytes(start[:8], "little")
    if len(start) == 9 and (start[8:] != b"{" or not 2 <= length <= max_bytes):
        raise ForeignError("it is in another format")
    if size < 9 or size < 8 + length:
        raise LengthError(f"it is cut off after {size} bytes")
    raw = start + file.read(length - 1)
    with _any_damage():
        entries = json.loads(raw[8:].decode())
        return Header(dict(entries.pop("__metadata__", None) or {}), entries, raw, size - len(raw))


@contextmanager
def _any_damage() -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(str(error)) from None
