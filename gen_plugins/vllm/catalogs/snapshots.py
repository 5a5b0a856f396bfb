"""Private copies of served tries, named by checksum, that all of a machine's processes map.

Users overwrite their files in place, which would kill a process that had mapped them.
"""

import re
import shutil
import tempfile
import time
from pathlib import Path

from gen_plugins.errors import InputError, file_errors
from gen_plugins.trie import container
from gen_plugins.trie.file import read_trie
from gen_plugins.trie.trie import Trie, from_contents
from gen_plugins.vllm.catalogs import shared_files
from gen_plugins.vllm.catalogs.shared_files import SharedFile

_VERSION = re.compile("[0-9a-f]{32}")


class Snapshot:
    """One version of a trie. Other processes can open it for as long as this object lives."""

    def __init__(self, version: str) -> None:
        """Map a snapshot that exists. It was checked when it was taken."""
        self.version, self.file = version, SharedFile(_name(version))
        self.opened_at = time.time_ns()
        self.trie = from_contents(read_trie(self.file.path, mapped=True, trusted=True))

    @staticmethod
    def take(source: Trie | Path) -> "Snapshot":
        """Check a trie, and copy it unless another process has."""
        shared_files.sweep()
        if isinstance(source, Trie):
            with (
                file_errors("write in", tempfile.gettempdir()),
                tempfile.TemporaryDirectory() as at,
            ):
                source.save(Path(at, "installed.trie"))
                return Snapshot.take(Path(at, "installed.trie"))
        version = version_of(source)
        if not _VERSION.fullmatch(version) or (shared_files.folder() / _name(version)).exists():
            version = container.verify(source)  # No copy will be made whose check finds damage.

        def copy(draft: Path) -> None:
            shutil.copyfile(source, draft)
            try:  # The copy is what is checked in full, as the source may change at any moment.
                read_trie(draft, mapped=True)
            except InputError as error:
                raise InputError(str(error).replace(str(draft), str(source))) from None
            if version_of(draft) != version:
                raise OSError(f"{source} changed while it was copied")

        held = SharedFile.keep(_name(version), copy)
        return Snapshot(held.path.stem)


def version_of(path: Path) -> str:
    """A trie file's checksum, as its header states it. It is not verified."""
    with container.opened(path) as (_, header):
        return header.metadata["checksum"]


def _name(version: str) -> str:
    if not _VERSION.fullmatch(version):
        raise InputError(f"{version!r:.60} is not the version of a trie")
    return f"{version}.trie"
