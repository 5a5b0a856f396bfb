"""Opens a catalog however it was compressed or encoded."""

import codecs
import io
import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from xopen import xopen

from gen_plugins.catalog.batch import Account
from gen_plugins.catalog.limits import CHUNK_CHARS, MAX_LINE_CHARS, TOO_LONG
from gen_plugins.errors import GenPluginsError, InputError, file_errors

_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
# A decoder reads ahead, so its own error cannot tell the line. It leaves this mark instead.
_UNDECODABLE = "\udfff"
codecs.register_error("gen_plugins.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


class EncodingError(InputError):
    """A file is not text in the encoding that it was read with."""


@contextmanager
def opened(path: Path) -> Iterator[tuple[Any, io.BufferedReader]]:
    """The decompressed bytes, and the file under them."""
    with file_errors("read", path):
        if path.exists() and not path.is_file():
            raise OSError("it is not a regular file")
        # xopen trusts an extension, so it gets a file with no name: browsers unpack a .gz and
        # keep its name. Only zstd is named, since pzstd's files do not start with the usual bytes.
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    with open(descriptor, "rb") as file, parsing(path, "a whole file; it is cut off or damaged"):
        member, format = _only_member(path), "zst" if path.suffix == ".zst" else None
        if member:
            yield zipfile.ZipFile(file).open(member), file  # noqa: SIM115
        else:
            yield xopen(file, "rb", threads=0, format=format), file


def _only_member(path: Path) -> str | None:
    """The name of the one file in a .zip, besides what macOS adds."""
    if path.suffix.lower() != ".zip" or not zipfile.is_zipfile(path):
        return None
    with parsing(path, "a zip archive"), zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"(^|/)(\.[^/]*|)$", name)]
    return names[0] if len(names) == 1 else None


def plain_name(path: Path) -> PurePosixPath:
    """What the file is called once it is unpacked."""
    name = path.stem if path.suffix.lower() in _COMPRESSED_SUFFIXES else path.name
    return PurePosixPath(PurePosixPath(_only_member(path) or name).name)


def first_bytes(path: Path) -> bytes:
    with opened(path) as (data, _):
        return data.read(4096)


@contextmanager
def uncompressed(path: Path) -> Iterator[Path]:
    """`path`, or a temporary plain copy for a reader that seeks."""
    with opened(path) as (data, file):
        is_plain = data is file
    if is_plain:
        yield path
        return
    with file_errors("unpack", path), tempfile.TemporaryDirectory(prefix="gen-plugins-") as folder:
        copy = Path(folder, plain_name(path))
        with open(copy, "wb") as target, opened(path) as (data, _):
            shutil.copyfileobj(data, target)
        yield copy


@contextmanager
def parsing(path: Path, format: str) -> Iterator[None]:
    """Turn whatever a library raises on a bad file into our error."""
    try:
        yield
    except GenPluginsError:
        raise
    except Exception as error:
        raise InputError(f"cannot read {path} as {format}: {error!s:.300}") from error


class Text:
    """A file's text, with "\\n" for every kind of line end.

    Bytes that are not text raise an `EncodingError`. Unless `strict`, that is left to `check`.
    """

    def __init__(self, path: Path, encoding: str | None, *, strict: bool = True) -> None:
        self.path, self._strict = path, strict
        self.encoding = encoding or json.detect_encoding(first_bytes(path))
        self.done = 0.0

    def chunks(self) -> Iterator[str]:
        with opened(self.path) as (data, file):
            size, line = self.path.stat().st_size, 1
            with io.TextIOWrapper(data, self.encoding, "gen_plugins.mark") as text:
                while chunk := text.read(CHUNK_CHARS):
                    if self._strict:
                        self.check(chunk, line)
                    self.done = file.tell() / max(size, 1)
                    line += chunk.count("\n")
                    yield chunk

    def blocks(self) -> Iterator[list[str]]:
        """Whole lines without their ends, many at a time."""
        chunks, line = self.chunks(), 1
        text = next(chunks, "")  # Stay one chunk behind, to keep the last line in the last block.
        for chunk in chunks:
            block, found, rest = text.rpartition("\n")
            if found:
                lines = _split(block)
                line += len(lines)
                yield lines
            if len(rest) > MAX_LINE_CHARS:
                raise InputError(f"{self.path}, line {line}: {TOO_LONG}")
            text = rest + chunk
        if text := text.removesuffix("\x1a"):  # DOS ends a file with this.
            yield _split(text.removesuffix("\n"))

    def check(self, chunk: str, line: int) -> None:
        """Refuse text that did not decode. It starts on line number `line`."""
        for mark in ("\0", _UNDECODABLE):
            if (at := chunk.find(mark)) >= 0:
                before = chunk[:at].rpartition("\n")[2][-30:]
                line += chunk.count("\n", 0, at)
                raise EncodingError(
                    f"{self.path}, line {line}: what follows {before!r} is not {self.encoding} "
                    "text. Name the file's encoding with --encoding (Excel on Windows saves "
                    "cp1252), or its format with --format"
                )


def content_lines(
    text: Text, comment: str | None, account: Account
) -> Iterator[tuple[Sequence[int], list[str]]]:
    """The numbers and the stripped text of the lines that are neither empty nor comments."""
    first = 1
    for block in text.blocks():
        lines = list(map(str.strip, block))
        numbers: Sequence[int] = range(first, first := first + len(lines))
        account.skipped += lines.count("")
        if comment:
            account.leave_out([line for line in block if is_comment(line, comment)], "as comments")
            lines = ["" if is_comment(line, comment) else line.strip() for line in block]
        if not all(lines):
            numbers = [number for number, line in zip(numbers, lines, strict=True) if line]
            lines = list(filter(None, lines))
        if lines:
            yield numbers, lines


def is_comment(line: str, mark: str) -> bool:
    return line.lstrip().startswith(mark)


def _split(block: str) -> list[str]:
    lines = block.split("\n")
    # Files that were joined have a byte-order mark where each began.
    return [line.lstrip("\ufeff") for line in lines] if "\ufeff" in block else lines
