"""`gen-plugins search --input`: a line of hits for each line of prompts, in their order."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any

import typer

from gen_plugins.errors import GenPluginsError, InputError, file_errors
from gen_plugins.progress import progress_bar

from .output import plain
from .searcher import Job, Searcher

LINES_AT_ONCE = 64  # Searched together, and then written.
_FILTERS = ("include", "exclude", "where", "strict")
_OURS = ("prompt", "messages", "boost", *_FILTERS)


@dataclass
class _Line:
    number: int
    fields: dict[str, Any] = field(default_factory=dict)  # What is written.
    job: Job | None = None

    def fail(self, cause: object) -> None:
        self.fields["error"], self.job = f"line {self.number}: {cause}", None


class Batch:
    """The input is opened at once, so that a wrong path shows before the model is loaded."""

    def __init__(self, source: Path, output: Path | None) -> None:
        self._source, self._output, self._files = source, output, ExitStack()
        with file_errors("read", source):
            is_piped = str(source) == "-"
            self._input = (
                sys.stdin.buffer if is_piped else self._files.enter_context(source.open("rb"))
            )
            self._size = source.stat().st_size if source.is_file() else 0
            if output is not None and not is_piped and output.exists() and output.samefile(source):
                raise InputError(f"the output {output} would overwrite the input")

    def run(self, searcher: Searcher, usual: Job, *, chat: bool) -> int:
        """Counts the lines that fail. `usual` has the trie, and the boost of lines with none."""
        failed = done = 0
        searcher.load_model()
        with self._files, progress_bar(shown=True) as report:
            output = self._opened_output()
            lines = self._lines(searcher, usual, chat)
            while some := list(islice(lines, LINES_AT_ONCE)):
                _search(searcher, [line for line in some if line.job is not None])
                with file_errors("write", self._output or Path("-")):
                    output.writelines(json.dumps(line.fields) + "\n" for line in some)
                    output.flush()
                for line in some:
                    if line.job is None:
                        typer.echo(plain(f"{self._source}, {line.fields['error']}").plain, err=True)
                        failed += 1
                done += len(some)
                report(
                    f"Searching: {done:,} lines",
                    self._input.tell() / self._size if self._size else None,
                )
        return failed

    def _opened_output(self) -> IO[str]:
        if self._output is None:
            return sys.stdout
        with file_errors("write", self._output):
            return self._files.enter_context(self._output.open("w", encoding="utf-8"))

    def _lines(self, searcher: Searcher, usual: Job, chat: bool) -> Iterator[_Line]:
        for number, text in enumerate(self._input, 1):
            if not text.strip():
                continue
            line = _Line(number)
            try:
                given = _parsed(text)
                line.fields = {key: value for key, value in given.items() if key not in _OURS}
                line.job = _job(searcher, given, usual, chat)
            except GenPluginsError as error:
                line.fail(error)
            yield line


def _parsed(text: bytes) -> dict[str, Any]:
    try:
        given = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise InputError(f"it is not valid JSON: {error!s:.200}") from None
    if not isinstance(given, dict):
        raise InputError(f"it must be an object with a prompt or messages, not {given!r:.60}")
    return given


def _job(searcher: Searcher, given: dict[str, Any], usual: Job, chat: bool) -> Job:
    prompt, messages = given.get("prompt"), given.get("messages")
    if (prompt is None) == (messages is None):
        raise InputError("give either prompt or messages")
    if chat and isinstance(prompt, str):
        messages = [{"role": "user", "content": prompt}]
    token_ids = searcher.encode(prompt) if messages is None else searcher.encode_chat(messages)
    trie = usual.trie.filter(**{key: given[key] for key in _FILTERS if key in given})
    return Job(token_ids, trie, given.get("boost", usual.boost))


def _search(searcher: Searcher, lines: list[_Line]) -> None:
    """After a failure, each half runs again by itself, so that only the culprits are lost."""
    try:
        found = searcher.search([line.job for line in lines if line.job]) if lines else []
    except GenPluginsError as error:
        if len(lines) == 1:
            lines[0].fail(error)
        else:
            _search(searcher, lines[: len(lines) // 2])
            _search(searcher, lines[len(lines) // 2 :])
        return
    for line, hits in zip(lines, found, strict=True):
        line.fields["hits"] = hits
