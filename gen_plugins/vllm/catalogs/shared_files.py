"""Files that all of a machine's processes can open, for as long as one of them holds them.

Each holder keeps a shared lock, so a file that no one has locked can be removed, even after a
crash. A file is named for its contents, and never changes.
"""

import fcntl
import hashlib
import mmap
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from gen_plugins.errors import FileError, MissingFileError, file_errors

# An engine copies a request for each sample and prompt, so more than this goes in a file.
MAX_INLINE_BYTES = 8 << 10


class SharedFile:
    def __init__(self, name: str) -> None:
        """Hold a file that exists."""
        self.path = folder() / name
        with file_errors("open", self.path):
            self._descriptor = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, _release, self._descriptor, self.path)
            if not _hold(self._descriptor):
                raise FileNotFoundError("it has just been removed")
        self.size = os.fstat(self._descriptor).st_size
        self._restored: SharedFile | None = None

    @staticmethod
    def keep(name: str, write: Callable[[Path], object]) -> "SharedFile":
        """Hold the file. If it is not there, one process calls `write` while the others wait."""
        with suppress(MissingFileError):
            return SharedFile(name)
        place = folder()
        with (
            file_errors("keep a file (set TMPDIR to move it) in", place),
            _locked(place / f"{name}.lock", os.O_CREAT),
        ):
            try:
                with suppress(MissingFileError):
                    return SharedFile(name)
                with _draft(place) as draft:
                    write(draft)
                    draft.rename(place / name)
                    return SharedFile(name)
            finally:
                (place / f"{name}.lock").unlink(missing_ok=True)

    @property
    def is_lost(self) -> bool:
        """Whether something else, such as a cleaner of temporary files, has removed it."""
        return not self.path.exists()

    def restore(self) -> None:
        """Write it again from the copy that this process still has open."""

        def write(draft: Path) -> None:
            with open(os.dup(self._descriptor), "rb") as source, open(draft, "wb") as target:
                source.seek(0)
                shutil.copyfileobj(source, target)

        self._restored = SharedFile.keep(self.path.name, write)


class Blob(NamedTuple):
    """Bytes that travel with a request: inside it if they are few, and else in a shared file."""

    digest: str = ""
    data: bytes = b""  # Empty if they are in a file.

    @staticmethod
    def of(data: bytes, *, one_machine: bool) -> tuple["Blob", SharedFile | None]:
        """Also returns any file, which the caller must hold until its requests have ended."""
        digest = hashlib.sha256(data).hexdigest()[:32] if data else ""
        if one_machine and len(data) > MAX_INLINE_BYTES:
            with suppress(OSError):  # With no room for a file, the request carries them.
                file = SharedFile.keep(f"{digest}.blob", lambda draft: draft.write_bytes(data))
                return Blob(digest), file
        return Blob(digest, data), None

    def read(self) -> bytes | mmap.mmap:
        """The bytes. A mapped file stays readable after it is removed."""
        if self.data or not self.digest:
            return self.data
        path = folder() / f"{self.digest}.blob"
        with file_errors("read", path), open(path, "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def folder() -> Path:
    place = Path(tempfile.gettempdir(), f"gen-plugins-{os.getuid()}")
    with file_errors("make", place):
        place.mkdir(0o700, parents=True, exist_ok=True)
        found = place.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise FileError(f"{place} is not private to this user. Remove it, or set TMPDIR")
    return place


def sweep() -> None:
    """Remove what processes that crashed have left."""
    for path in folder().iterdir():
        _remove_if_unused(path)


def _hold(descriptor: int) -> bool:
    """False if the file was removed between being opened and being locked."""
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return os.fstat(descriptor).st_nlink > 0


@contextmanager
def _draft(place: Path) -> Iterator[Path]:
    while True:
        descriptor, name = tempfile.mkstemp(".draft", dir=place)
        try:
            if _hold(descriptor):
                yield Path(name)
                return
        finally:
            Path(name).unlink(missing_ok=True)
            os.close(descriptor)


@contextmanager
def _locked(path: Path, flags: int = 0, mode: int = 0) -> Iterator[None]:
    """Hold the only lock on a file."""
    descriptor = os.open(path, os.O_RDONLY | flags, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | mode)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A fork may have copied the descriptor.
        os.close(descriptor)


def _remove_if_unused(path: Path) -> None:
    with suppress(OSError), _locked(path, mode=fcntl.LOCK_NB):
        path.unlink()


def _release(descriptor: int, path: Path) -> None:
    os.close(descriptor)
    _remove_if_unused(path)
