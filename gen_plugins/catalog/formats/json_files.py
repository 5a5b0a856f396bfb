"""JSON and JSON Lines."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from gen_plugins.catalog.batch import ABSENT, Account, Batch, in_batches, places
from gen_plugins.catalog.cells import plain_shape
from gen_plugins.catalog.columns import Choice, MissingColumns, choose
from gen_plugins.catalog.formats.json_objects import JsonObject
from gen_plugins.catalog.formats.json_stream import JsonStream
from gen_plugins.catalog.limits import MAX_LINE_CHARS, MAX_WRAPPER_KEYS, SAMPLE_ROWS
from gen_plugins.catalog.options import Options, RowOptions
from gen_plugins.catalog.source import Text, content_lines
from gen_plugins.errors import InputError

Parts = Iterator[tuple[Sequence[Any], list[Any]]]  # Some rows' numbers or keys, and their values.

_PYTHON_LITERAL = re.compile(r"\s*+\{\s*+u?'")
_OTHER_FORMAT = "If the file is not JSON Lines, pass --format json, csv or text"
_CONVERSION = (
    'Each line is a Python literal. Convert them with: python -c "import ast, json, sys; '
    '[print(json.dumps(ast.literal_eval(line))) for line in sys.stdin]" < OLD > NEW.jsonl'
)


def read_lines(path: Path, options: Options, account: Account) -> Iterator[Batch]:
    text = Text(path, options.encoding, strict=not isinstance(options, RowOptions))

    def parse(number: int, line: str) -> Any:
        try:
            text.check(line, number)
            return _parse(path, number, line)
        except InputError as error:
            if isinstance(options, RowOptions):
                return error
            raise

    def parts(account: Account) -> Parts:
        for numbers, lines in content_lines(text, options.comment, account):
            yield numbers, list(map(parse, numbers, lines))

    return _batches(text, "line", parts(account), parts(Account()), options)


def _parse(path: Path, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except (RecursionError, ValueError) as error:
        advice = _CONVERSION if _PYTHON_LITERAL.match(line) else _OTHER_FORMAT
        problem = f"it is not valid JSON ({getattr(error, 'msg', error)}): {line!r:.60}"
        raise InputError(f"{path}, line {number}: {problem}. {advice}") from None


def read(path: Path, options: Options, account: Account) -> Iterator[Batch]:
    text = Text(path, options.encoding)
    is_lines, stream = options.comment or _is_json_lines(text), JsonStream(text)
    if options.transpose and (is_lines or stream.opener != "{"):
        raise InputError(f"{path} is a list of rows, to which --transpose does not apply")
    again = chain.from_iterable(map(JsonStream, [text]))  # A second reading, started if needed.
    if is_lines:
        yield from read_lines(path, options, account)
    elif stream.opener == "[":
        yield from _batches(text, "row", _numbered(stream), _numbered(again), options)
    elif stream.opener and (head := list(islice(rest := iter(stream), MAX_WRAPPER_KEYS))):
        top = JsonObject(path, head, options, account)
        is_whole = isinstance(options, RowOptions)
        rows = [dict(head)] if is_whole and top.is_one_row() else top.wrapped_rows()
        if rows is not None:
            yield from _batches(text, "row", _numbered(rows), _numbered(rows), options)
        elif is_whole:
            yield from _batches(text, "key", _keyed(chain(head, rest)), _keyed(again), options)
        elif not (has_columns := top.has_columns()) and top.is_keyed_by_item():
            yield from _keyed_by_item(text, chain(head, rest), options, account)
        else:
            fields = replace(options, id_column=None) if options.id_column == "key" else options
            fields = fields if has_columns else Options()
            yield from _batches(text, "key", _keyed(chain(head, rest)), _keyed(again), fields)


def _is_json_lines(text: Text) -> bool:
    """Many tools write JSON Lines into a .json file."""
    start = ""
    for chunk in text.chunks():
        first, _, rest = (start := (start + chunk).lstrip("\ufeff \t\n")).partition("\n")
        if _PYTHON_LITERAL.match(first):
            return True
        if rest.strip("\x1a \t\n"):
            with suppress(RecursionError, ValueError):
                return json.loads(first) is not None
            break
        if len(start) > MAX_LINE_CHARS // 8:  # Longer than any row, so it is a file of one line.
            break
    return False


def _numbered(values: Iterable[Any]) -> Parts:
    first = 0
    for part in in_batches(values):
        yield range(first, first := first + len(part)), part


def _keyed(pairs: Iterable[Any]) -> Parts:
    for part in in_batches(pairs):
        yield [key for key, _ in part], [value for _, value in part]


def _keyed_by_item(text: Text, rows: Any, options: Options, account: Account) -> Iterator[Batch]:
    """A key's value is the id of its item, or a list of the ids of all that share it."""
    # As a key, "3,200,41" is the only way to write a list.
    head = list(islice(rows, 10))
    listed = options.kind != "text" and all(plain_shape(key) == "numbers" for key, _ in head)
    for pairs in in_batches(chain(head, rows)):
        keys, ids = [], []
        for key, value in pairs:
            shared = value if isinstance(value, list) else [value]
            keys += [key] * len(shared)
            ids += shared
        account.leave_out([key for key, value in pairs if value == []], "with no id")
        items = [f"[{key}]" for key in keys] if listed else keys
        yield Batch(items, places(text.path, "key", keys), ids, is_json=True, done=text.done)


def _batches(text: Text, unit: str, parts: Parts, again: Parts, options: Options) -> Iterator[Any]:
    """Take the chosen columns from objects or lists. With no columns, each value is an item."""
    top, head = [], list[Any]()
    while len(head) < SAMPLE_ROWS and (part := next(parts, None)):
        top.append(part)
        head += part[1][: SAMPLE_ROWS - len(head)]
    row_type = dict if any(isinstance(value, dict) and value for value in head) else list

    def choose_among(rows: Iterable[Any]) -> tuple[list[Any], Choice]:
        values: Any = (row for row in rows if isinstance(row, row_type))
        keys = values if row_type is dict else map(range, map(len, values))
        found: list[Any] = list(dict.fromkeys(chain.from_iterable(keys)))
        return found, choose(text.path, found if row_type is dict else [None] * len(found), options)

    choice = None
    if head and (row_type is dict or options.wanted) and not isinstance(options, RowOptions):
        try:
            names, choice = choose_among(head)
        except MissingColumns:  # A rare field may first appear anywhere.
            names, choice = choose_among(chain.from_iterable(values for _, values in again))
    for labels, values in chain(top, parts):
        batch = Batch(values, place := places(text.path, unit, labels))
        if choice is not None:
            for row, value in enumerate(values):
                if not isinstance(value, row_type):
                    raise InputError(f"{place(row)}: {value!r:.60} has no columns to choose from")
            columns = {at: _column(values, names[at]) for at in choice.used}
            batch = choice.batch(columns.__getitem__, place)
            for name, at in choice.attributes.items() if row_type is dict else ():
                batch.attributes[name] = [row.get(names[at], ABSENT) for row in values]
        if unit == "key" and batch.ids is None:
            batch.ids, batch.ids_are_untyped = list(labels), True
        batch.is_json, batch.done = True, text.done
        yield batch


def _column(rows: list[Any], key: str | int) -> list[Any]:
    if isinstance(key, int):
        return [row[key] if key < len(row) else None for row in rows]
    return [row.get(key) for row in rows]
