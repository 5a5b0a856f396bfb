"""A JSON Lines file of prompts, in which a bad line is named and harms no other."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any

import typer

from gen_plugins.errors import GenPluginsError, InputError, file_errors, parse_json
from gen_plugins.progress import progress_bar

from .output import plain

FILTERS = ("include", "exclude", "where", "strict")
SEARCH_FIELDS = ("prompt", "messages", "boost", *FILTERS)


@dataclass
class Line:
    """One line of the input: its fields as given, and why it failed, if it did."""

    number: int
    given: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Bad input inside this block fails the line, and raises nothing."""
        try:
            yield
        except GenPluginsError as cause:
            self.error = f"line {self.number}: {cause}"


class Lines:
    """The input. It is opened at once, so that a wrong path shows before a model is loaded."""

    def __init__(self, path: Path) -> None:
        self.path, self.is_piped, self.failed = path, str(path) == "-", 0
        with file_errors("read", path):
            self._file: IO[bytes] = sys.stdin.buffer if self.is_piped else path.open("rb")
            self._size = path.stat().st_size if path.is_file() and not self.is_piped else 0

    def batches(self, size: int, stage: str | None) -> Iterator[list[Line]]:
        """Yield `size` lines at a time. Once a batch has been used, name its lines that failed.

        Args:
            stage: The label of the progress bar, or None for no bar.
        """
        lines = (_parsed(*each) for each in enumerate(self._file, 1) if each[1].strip())
        done = 0
        with self._file, progress_bar(shown=stage is not None) as report:
            while some := list(islice(lines, size)):
                yield some
                for line in some:
                    if line.error:
                        typer.echo(plain(f"{self.path}, {line.error}").plain, err=True)
                        self.failed += 1
                done += len(some)
                share = self._file.tell() / self._size if self._size else None
                report(f"{stage}: {done:,} lines", share)


def _parsed(number: int, text: bytes) -> Line:
    with (line := Line(number)).noting_errors():
        given = parse_json(text, "it")
        if not isinstance(given, dict):
            raise InputError(f"it must be an object with a prompt or messages, not {given!r:.60}")
        line.given = given
        if (given.get("prompt") is None) == (given.get("messages") is None):
            raise InputError("give either prompt or messages")
    return line


def each_good(lines: list[Line], read: Callable[[dict[str, Any]], Any]) -> list[tuple[Line, Any]]:
    """Pair each line with what `read` makes of its fields. Lines that fail are left out."""
    pairs = []
    for line in lines:
        if not line.error:
            with line.noting_errors():
                pairs.append((line, read(line.given)))
    return pairs


def run_together(
    work: Callable[[list[Any]], list[Any]], pairs: list[tuple[Line, Any]]
) -> dict[int, Any]:
    """Give `work` the values of all the pairs at once, and return its results by line number.

    After a failure, each half runs again by itself, so that only the culprits are lost.
    """
    try:
        results = work([value for _, value in pairs]) if pairs else []
    except GenPluginsError:
        if (half := len(pairs) // 2) > 0:
            return run_together(work, pairs[:half]) | run_together(work, pairs[half:])
        with pairs[0][0].noting_errors():
            raise
        return {}
    return {line.number: result for (line, _), result in zip(pairs, results, strict=True)}
