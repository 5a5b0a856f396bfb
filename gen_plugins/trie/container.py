"""Named arrays in the safetensors layout, with a version and a checksum over the whole file.

The safetensors library can open these files. It is not used here because it can neither map
arrays for NumPy nor checksum them while it reads.
"""

import json
import mmap
import os
import secrets
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from gen_plugins.errors import InputError, file_errors
from gen_plugins.rows.arrays import Array

FORMAT = "gen-plugins-trie"
VERSION = 1
MAX_HEADER_BYTES = 1 << 20

_DTYPES: dict[str, np.dtype[Any]] = {
    "I64": np.dtype("<i8"),
    "I32": np.dtype("<i4"),
    "U16": np.dtype("<u2"),
    "U8": np.dtype("u1"),
}
_BLANK_CHECKSUM = "0" * 32
_CHUNK_BYTES = 1 << 18  # Small enough to be hashed while it is still in the cache.


@dataclass(frozen=True)
class Header:
    metadata: dict[str, str]
    entries: dict[str, Any]
    raw: bytes  # Everything before the arrays.
    data_bytes: int


def write(path: Path, arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    ordered = sorted(arrays.items(), key=lambda entry: -entry[1].itemsize)  # Keeps all aligned.
    own = {"checksum": _BLANK_CHECKSUM, "format": FORMAT, "version": str(VERSION)}
    header: dict[str, Any] = {"__metadata__": own | dict(metadata)}
    end = 0
    for name, array in ordered:
        dtype = next(code for code, known in _DTYPES.items() if known == array.dtype)
        span = [end, end := end + array.nbytes]
        header[name] = {"dtype": dtype, "shape": [len(array)], "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    raw = len(text).to_bytes(8, "little") + text
    digest = xxhash.xxh3_128(raw)
    for _, array in ordered:
        digest.update(array.data)
    with replacing(path) as file:
        file.write(raw.replace(_BLANK_CHECKSUM.encode(), digest.hexdigest().encode(), 1))
        for _, array in ordered:
            file.write(array.data)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path` and rename, so that a reader finds the old file or the new, whole."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{target.name[:50]}.{secrets.token_hex(4)}.tmp"
    with file_errors("write", path):
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")
        try:
            with open(draft, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def opened(path: Path) -> Iterator[tuple[BufferedReader, Header]]:
    """The file, past a header whose format, version and length have been checked."""
    with file_errors("read", path):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise OSError("it is not a regular file")
        with open(path, "rb") as file:
            yield file, _read_header(file, path)


def _read_header(file: BufferedReader, path: Path) -> Header:
    size, start = os.fstat(file.fileno()).st_size, file.read(9)
    length = int.from_bytes(start[:8], "little")
    foreign = InputError(f"{path} is not a trie file; `gen-plugins build` makes one from a catalog")
    if len(start) == 9 and (start[8:] != b"{" or not 2 <= length <= MAX_HEADER_BYTES):
        raise foreign
    if size < 9 or size < 8 + length:
        raise InputError(f"{path} has the wrong length: it is cut off after {size} bytes")
    raw = start + file.read(length - 1)
    try:
        entries = json.loads(raw[8:].decode())
        metadata = entries.pop("__metadata__", {})
        if metadata.get("format") != FORMAT:
            raise foreign
        version = int(metadata["version"])
        if version != VERSION:
            raise InputError(
                f"{path} has format version {version}, and this gen-plugins reads version "
                f"{VERSION}" + ("; the file is newer, so upgrade" if version > VERSION else "")
            )
        end = 0
        for low, high in sorted(entry["data_offsets"] for entry in entries.values()):
            if type(low) is not int or type(high) is not int or not end == low <= high:
                raise ValueError("its arrays overlap or leave a gap")
            end = high
        if "checksum" not in metadata or set(map(type, metadata.values())) != {str}:
            raise ValueError("its metadata is incomplete")
    except InputError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as e:
        raise InputError(f"{path} has a damaged header: {e!s:.200}") from None
    if size != len(raw) + end:
        raise InputError(
            f"{path} has the wrong length: {size:,} bytes, where its header gives "
            f"{len(raw) + end:,}. It was cut off, added to, or is still being written"
        )
    return Header(metadata, entries, raw, end)


def read(
    path: Path, *, mapped: bool, trusted: bool = False
) -> tuple[dict[str, Array], dict[str, str]]:
    """The flat integer arrays, read-only, and the metadata. Other arrays are passed over.

    `trusted` is for a mapped file that has been checked, and that no one can have changed since.
    """
    with opened(path) as (file, header):
        checksum = header.metadata["checksum"]
        stated = checksum.encode(errors="replace")
        digest = xxhash.xxh3_128(header.raw.replace(stated, _BLANK_CHECKSUM.encode(), 1))
        if mapped:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            data = np.frombuffer(mapping, np.uint8)[len(header.raw) :]
            digest.update(b"" if trusted else data.data)
        else:
            data = np.empty(header.data_bytes, np.uint8)
            for at in range(0, len(data), _CHUNK_BYTES):
                chunk = data[at : at + _CHUNK_BYTES].data
                digest.update(chunk[: file.readinto(chunk)])
            data.flags.writeable = False
    if not trusted and digest.hexdigest() != checksum:
        raise InputError(f"{path} fails its checksum: it was altered after it was written")
    arrays = {}
    for name, entry in header.entries.items():
        dtype, (low, high) = _DTYPES.get(str(entry.get("dtype"))), entry["data_offsets"]
        if dtype is not None:
            count, rest = divmod(high - low, dtype.itemsize)
            if not rest and entry.get("shape") == [count]:
                arrays[name] = np.require(data[low:high].view(dtype), requirements="A")
    return arrays, header.metadata
