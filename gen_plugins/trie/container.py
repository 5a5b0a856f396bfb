"""Named arrays in the safetensors layout, with a version and a checksum over the whole file."""

import glob
import json
import mmap
import os
import secrets
import stat
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from gen_plugins.errors import InputError, file_errors
from gen_plugins.rows import safetensors
from gen_plugins.rows.arrays import Array
from gen_plugins.rows.safetensors import Header

if sys.platform != "win32":
    import fcntl

FORMAT = "gen-plugins-trie"
VERSION = 1
MAX_HEADER_BYTES = 1 << 20

_BLANK_CHECKSUM = "0" * 32
_CHUNK_BYTES = 1 << 18  # Small enough to be hashed while it is still in the cache.


def write(path: Path, arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """Writes flat integer arrays and metadata, replacing the file only once it is whole."""
    ordered = sorted(arrays.items(), key=lambda entry: -entry[1].itemsize)  # Keeps all aligned.
    own = {"checksum": _BLANK_CHECKSUM, "format": FORMAT, "version": str(VERSION)}
    header: dict[str, Any] = {"__metadata__": own | dict(metadata)}
    end = 0
    for name, array in ordered:
        dtype = next(code for code, known in safetensors.INTEGERS.items() if known == array.dtype)
        span = [end, end := end + array.nbytes]
        header[name] = {"dtype": dtype, "shape": [len(array)], "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise InputError(f"the names and options of {path} are over {MAX_HEADER_BYTES:,} bytes")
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
    """Write beside `path` and rename, so that a reader finds the old file or the new, whole.

    The new file keeps the old one's owner, group and mode, as far as this user may set them.
    """
    target = Path(os.path.realpath(path))
    stem = f".{target.name[:50]}"
    draft = target.parent / f"{stem}.{secrets.token_hex(4)}.tmp"
    with file_errors("write", path), ExitStack() as stack:
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")
        for other in target.parent.glob(f"{glob.escape(stem)}.{'[0-9a-f]' * 8}.tmp"):
            _delete_if_abandoned(other)
        stack.callback(draft.unlink, missing_ok=True)
        with open(draft, "xb") as file:
            if sys.platform != "win32":
                stack.callback(os.close, os.dup(file.fileno()))  # Keeps the lock until the rename.
                with suppress(OSError):  # Some file systems have no locks.
                    fcntl.flock(file, fcntl.LOCK_EX)
                _copy_access(target, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)


def _copy_access(target: Path, descriptor: int) -> None:
    with suppress(FileNotFoundError):
        old = target.stat()
        for owner in -1, old.st_uid:  # Any member may set the group, and only root the owner.
            with suppress(OSError):
                os.fchown(descriptor, owner, old.st_gid)
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def _delete_if_abandoned(draft: Path) -> None:
    """Delete what a killed write left. A live writer locks its file before it writes to it."""
    with suppress(OSError), ExitStack() as stack:
        found = draft.lstat()
        if stat.S_ISREG(found.st_mode) and (found.st_size or time.time() - found.st_mtime > 60):
            if sys.platform != "win32":  # Windows itself refuses to delete an open file.
                fcntl.flock(stack.enter_context(open(draft, "rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
            draft.unlink()


@contextmanager
def opened(path: Path) -> Iterator[tuple[BufferedReader, Header]]:
    """Opens a file, checks its header's format, version and length, and gives both."""
    with file_errors("read", path):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise OSError("it is not a regular file")
        with open(path, "rb") as file:
            yield file, _read_header(file, path)


def _read_header(file: BufferedReader, path: Path) -> Header:
    try:
        header = safetensors.read_header(file, MAX_HEADER_BYTES)
        metadata = header.metadata
        if metadata.get("format") != FORMAT:
            raise safetensors.ForeignError
        if (version := int(str(metadata.get("version")))) != VERSION:
            raise InputError(
                f"{path} has format version {version}, and this gen-plugins reads version "
                f"{VERSION}" + ("; the file is newer, so upgrade" if version > VERSION else "")
            )
        if "checksum" not in metadata or set(map(type, metadata.values())) != {str}:
            raise ValueError("its metadata is incomplete")
        header.check_spans()
        return header
    except InputError:
        raise
    except safetensors.ForeignError:
        problem = "is not a trie file; `gen-plugins build` makes one from a catalog"
    except safetensors.LengthError as error:
        problem = f"has the wrong length: {error}"
    except ValueError as error:
        problem = f"has a damaged header: {error!s:.200}"
    raise InputError(f"{path} {problem}")


def verify(path: Path) -> str:
    """Checks a file against its checksum, a chunk at a time, and returns the checksum."""
    with opened(path) as (file, header):
        digest = _digest_of(header)
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    _check(digest, header, path)
    return header.metadata["checksum"]


def _digest_of(header: Header) -> Any:
    stated = header.metadata["checksum"].encode(errors="replace")
    return xxhash.xxh3_128(header.raw.replace(stated, _BLANK_CHECKSUM.encode(), 1))


def _check(digest: Any, header: Header, path: Path) -> None:
    if digest.hexdigest() != header.metadata["checksum"]:
        raise InputError(f"{path} fails its checksum: it was altered after it was written")


def read(
    path: Path, *, mapped: bool, trusted: bool = False
) -> tuple[dict[str, Array], dict[str, str]]:
    """The flat integer arrays, read-only, and the metadata. Other arrays are passed over.

    `trusted` is for a mapped file that has been checked, and that no one can have changed since.
    """
    with opened(path) as (file, header):
        digest = _digest_of(header)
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
    if not trusted:
        _check(digest, header, path)
    arrays = {}
    for name in header.entries:
        with suppress(ValueError):
            if not isinstance(array := header.array(name, data), str) and array.ndim == 1:
                arrays[name] = np.require(array, requirements="A")
    return arrays, header.metadata
