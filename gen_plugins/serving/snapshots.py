"""Private copies of served tries, named by checksum, that all of a machine's processes map.

Users overwrite their files in place, which would kill a process that had mapped them. Each holder
of a snapshot keeps a shared lock on it, so a copy that no one has locked can be removed, even after
a crash.
"""

import fcntl
import os
import re
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gen_plugins.errors import FileError, InputError, file_errors
from gen_plugins.trie import container
from gen_plugins.trie.file import read_trie
from gen_plugins.trie.trie import Trie, from_contents


class Snapshot:
    """One version of a trie. Other processes can open it for as long as this object lives."""

    def __init__(self, version: str) -> None:
        """Map a snapshot that exists. It was checked when it was taken."""
        if not re.fullmatch("[0-9a-f]{32}", version):
            raise InputError(f"{version!r:.60} is not the version of a trie")
        self.version, path = version, _folder() / f"{version}.trie"
        with file_errors("open", path):
            lock = os.open(path, os.O_RDONLY)
            weakref.finalize(self, _release, lock, path.parent)
            fcntl.flock(lock, fcntl.LOCK_SH)
        self.trie = from_contents(read_trie(path, mapped=True, trusted=True))

    @staticmethod
    def take(source: Trie | Path) -> "Snapshot":
        """Copy a trie, and check the copy: the source may change at any moment."""
        folder = _folder()
        with file_errors("keep a snapshot (set TMPDIR to move it) in", folder), _guard(folder):
            draft = folder / "draft"
            try:
                if isinstance(source, Trie):
                    source.save(draft)
                else:
                    version_of(source)  # Refuses a wrong file before it is copied.
                    shutil.copyfile(source, draft)
                version = _checked_version(draft, source)
                if not (kept := folder / f"{version}.trie").exists():
                    draft.rename(kept)
                snapshot = Snapshot(version)
            finally:
                _sweep(folder)
        return snapshot


def _checked_version(draft: Path, source: Trie | Path) -> str:
    try:
        read_trie(draft, mapped=True)
    except InputError as error:
        raise InputError(str(error).replace(str(draft), str(source))) from None
    return version_of(draft)


def version_of(path: Path) -> str:
    """As the header states it, unchecked."""
    with container.opened(path) as (_, header):
        return header.metadata["checksum"]


def _folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"gen-plugins-{os.getuid()}")
    with file_errors("make", folder):
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise FileError(f"{folder} is not private to this user. Remove it, or set TMPDIR")
    return folder


@contextmanager
def _guard(path: Path, mode: int = 0) -> Iterator[None]:
    """Hold the only lock on a file, or on the folder: one process at a time adds or removes."""
    lock = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | mode)
        yield
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)  # A fork may have copied the descriptor.
        os.close(lock)


def _sweep(folder: Path) -> None:
    for path in folder.iterdir():
        with suppress(OSError), _guard(path, fcntl.LOCK_NB):
            path.unlink()


def _release(lock: int, folder: Path) -> None:
    os.close(lock)
    with suppress(OSError), _guard(folder, fcntl.LOCK_NB):  # If it is busy, its holder sweeps.
        _sweep(folder)
