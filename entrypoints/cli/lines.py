"""A file of prompts, in any format that a catalog may have. A bad line harms no other."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import typer

from gen_plugins.catalog import printed
from gen_plugins.catalog.attribute_cells import lists_in
from gen_plugins.catalog.batch import Account, Batch, as_list
from gen_plugins.catalog.columns import named
from gen_plugins.catalog.options import RowOptions
from gen_plugins.catalog.readers import batches
from gen_plugins.errors import GenPluginsError, InputError, file_errors, parse_json
from gen_plugins.progress import progress_bar

from .output import plain

FILTERS = ("include", "exclude", "where", "strict")
SEARCH_FIELDS = ("prompt", "messages", "boost", *FILTERS)


@dataclass
class Line:
    """One row of the input, and why it failed, if it did."""

    place: str  # Such as "line 5".
    fields: dict[str, Any] = field(default_factory=dict)  # Those of a search, and "target".
    others: dict[str, Any] = field(default_factory=dict)  # Every column that is not a search's.
    error: str | None = None
    result: Any = None

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Bad input inside this block fails the line, and raises nothing."""
        try:
            yield
        except GenPluginsError as cause:
            self.error = f"{self.place}: {cause}"


class Lines:
    """The input. It is opened at once, so that a wrong file shows before a model is loaded.

    Args:
        flags: A command's arguments, of which it takes those that say how to read the file.
    """

    def __init__(self, path: Path, flags: Mapping[str, Any]) -> None:
        self.path, self.failed = path, 0
        self.done: float | None = None  # The share of the file that has been read.
        self._columns = {key: key for key in SEARCH_FIELDS} | {"prompt": flags["prompt_column"]}
        self._columns["target"] = flags.get("target_column", "target")
        reading = {key: flags[key] for key in ("format", "encoding", "delimiter", "header")}
        with file_errors("read", path):
            self.is_piped = str(path) == "-" or path.is_fifo() or path.is_char_device()
        if self.is_piped:
            if reading["format"] not in (None, "jsonl") or any([*reading.values()][1:]):
                raise InputError("a pipe must carry JSON Lines in UTF-8. For others, give a file")
            self._lines = self._piped()
            return
        lines = self._stored(RowOptions(column=flags["prompt_column"], **reading))
        head = list(islice(lines, 1000))
        self._lines = chain(head, lines)
        if not any(line.fields.keys() & {"prompt", "messages"} for line in head):
            self.ask_for("prompt", head)

    def ask_for(self, name: str, lines: list[Line]) -> None:
        """Refuse a file that has columns, and none for the prompt or the target."""
        if columns := next((line.others for line in lines if line.others), None):
            raise InputError(
                f"{self.path} has no {name} in a column {self._columns[name]!r:.60}. Name the "
                f"column with --{name}-column: {', '.join(map(repr, columns)):.500}"
            )

    def __iter__(self) -> Iterator[Line]:
        return self._lines

    def _piped(self) -> Iterator[Line]:
        """Each line is handed on as soon as it comes."""
        with file_errors("read", self.path):
            is_stdin = str(self.path) == "-"
            opened = nullcontext(sys.stdin.buffer) if is_stdin else self.path.open("rb")
        with opened as file:
            for number, text in enumerate(file, 1):
                if text.strip():
                    with (line := Line(f"line {number}")).noting_errors():
                        self._fill(line, parse_json(text, "it"), None)
                    yield line

    def _stored(self, options: RowOptions) -> Iterator[Line]:
        for batch in batches(self.path, options, account := Account(), usual="jsonl"):
            self.done = batch.done
            for at, row in enumerate(as_list(batch.items)):
                line = Line(batch.place(at).removeprefix(f"{self.path}, "))
                if isinstance(row, InputError):
                    line.error = str(row).removeprefix(f"{self.path}, ")
                else:
                    with line.noting_errors():
                        self._fill(line, row, None if batch.is_json else batch)
                yield line
        for note in account.left_out:
            typer.echo(plain(f"warning: {self.path}: left out {note}").plain, err=True)

    def _fill(self, line: Line, row: Any, table: Batch | None) -> None:
        if not isinstance(row, dict):
            raise InputError(f"it must be an object with a prompt or messages, not {row!r:.60}")
        keys, used = list(row), {}
        for name, column in self._columns.items():
            numbered = [at for at in range(len(keys)) if column == str(at + 1)]
            if found := named(keys, column) or numbered:
                used[name] = keys[found[0]]
        searched = {key for name, key in used.items() if name != "target"}
        line.others = {key: value for key, value in row.items() if key not in searched}
        for name, key in used.items():
            value = row[key] if table is None else _from_cell(name, row[key], bool(table.delimiter))
            if value is not None or (name == "boost" and table is None):
                line.fields[name] = value
        _take_chat_apart(line.fields)
        if ("prompt" in line.fields) == ("messages" in line.fields):
            raise InputError("give either prompt or messages")

    def batches(
        self, size: int, stage: str | None, lines: list[Line] | None = None
    ) -> Iterator[list[Line]]:
        """Yield `size` lines at a time. Once a batch has been used, name its lines that failed.

        Args:
            stage: The label of the progress bar, or None for no bar.
            lines: All of the lines, if they have already been read.
        """
        rest, done = iter(self if lines is None else lines), 0
        with progress_bar(shown=stage is not None) as report:
            while some := list(islice(rest, size)):
                yield some
                for line in some:
                    if line.error:
                        typer.echo(plain(f"{self.path}, {line.error}").plain, err=True)
                        self.failed += 1
                done += len(some)
                report(f"{stage}: {done:,} lines", done / len(lines) if lines else self.done)


def _from_cell(name: str, cell: Any, is_text: bool) -> Any:
    """A field's value from a table, where an empty cell gives none and a list may be text."""
    if not isinstance(cell, str):
        if name == "where" and _without_nulls(cell) != cell:
            raise InputError("a struct fills missing keys with null, so store where as JSON text")
        return _without_nulls(cell) if cell == cell else None
    if not (text := cell.strip()):
        return None
    if name == "prompt":
        are_ids = is_text and printed.is_list(text) and printed.PLAIN_NUMBERS.fullmatch(text)
        return list(map(int, printed.NUMBER.findall(text))) if are_ids else cell
    if name in ("include", "exclude"):
        return ids_in_cell(text)
    if name == "strict":
        return parse_json(text.lower(), name)
    is_json = name in ("where", "messages") or (name == "boost" and text.startswith("{"))
    return parse_json(text, name) if is_json else text


def ids_in_cell(text: str) -> list[str]:
    """One id, or a list of them as JSON, Python or NumPy writes it."""
    inner = printed.unwrapped(text)
    if not (inner.startswith("[") and inner.endswith("]")):
        return [text]
    return (lists_in([inner]) or [printed.entries(inner)])[0]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(own) for key, own in value.items() if own is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _take_chat_apart(fields: dict[str, Any]) -> None:
    """Make each message's content one text. A last turn of the assistant's is the target."""
    if _are_messages(fields.get("prompt")) and "messages" not in fields:
        fields["messages"] = fields.pop("prompt")
    if _are_messages(fields.get("target")):
        fields["target"] = _as_text(fields["target"][-1].get("content"))
    if (messages := fields.get("messages")) is None:
        return
    if not _are_messages(messages):
        raise InputError(f"messages must be a list of objects with a role, not {messages!r:.60}")
    messages = [m | {"content": _as_text(m["content"])} if "content" in m else m for m in messages]
    if messages[-1]["role"] == "assistant":
        fields.setdefault("target", messages.pop().get("content"))
    fields["messages"] = messages


def _are_messages(given: Any) -> bool:
    messages = given if isinstance(given, list) else []
    return bool(messages) and all(isinstance(each, dict) and "role" in each for each in messages)


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"a message's content must be text or parts of text, not {content!r:.60}")
    return "\n".join(texts)  # As vLLM's chat route joins them.


def run_together(
    lines: list[Line], prepare: Callable[[Line], Any], work: Callable[[list[Any]], list[Any]]
) -> None:
    """Prepare each good line, give `work` them all at once, and store each line's result."""
    prepared = []
    for line in lines:
        if not line.error:
            with line.noting_errors():
                prepared.append((line, prepare(line)))
    if prepared:
        _run(prepared, work)


def _run(pairs: list[tuple[Line, Any]], work: Callable[[list[Any]], list[Any]]) -> None:
    """After a failure, each half runs again by itself, so that only the culprits are lost."""
    try:
        for (line, _), result in zip(pairs, work([value for _, value in pairs]), strict=True):
            line.result = result
    except GenPluginsError:
        if half := len(pairs) // 2:
            _run(pairs[:half], work)
            _run(pairs[half:], work)
        else:
            with pairs[0][0].noting_errors():
                raise
