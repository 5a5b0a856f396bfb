"""Tells what the keys of a JSON object are: ids, items, columns, or the parts of a wrapper."""

import re
from pathlib import Path
from typing import Any

from gen_plugins.catalog.cells import shape_of
from gen_plugins.catalog.columns import choose, looks_transposed, named, names_in, plain
from gen_plugins.catalog.limits import BATCH_ROWS
from gen_plugins.catalog.options import Options
from gen_plugins.errors import InputError

Pairs = list[tuple[str, Any]]

# What a wrapper usually calls its rows, and its notes on them.
_ROWS = re.compile("items|data|rows|records|results|entries|catalog|products|labels|titles")
_NOTE = re.compile(r".*version|(item)?count|total|date|name|description|meta(data)?|info|schema")


def wrapped_rows(path: Path, pairs: Pairs, options: Options) -> list[Any] | None:
    """The rows of `{"version": 2, "items": [...]}`, or of a table. None if each key is a row."""
    parts = dict(pairs)
    lists = {key: value for key, value in pairs if isinstance(value, list) and value}
    if (table := _rows_of_split(parts, options)) is not None:
        return table
    if len(pairs) == BATCH_ROWS:  # Too many for columns or a wrapper.
        if options.transpose:
            raise InputError(f"{path} has too many keys for --transpose to make columns of")
        return None
    if options.transpose is not False:
        if (table := _rows_of_columns(path, parts, options)) is not None:
            return table
        is_wrapper = len(lists) == 1 and isinstance(next(iter(lists.values()))[0], dict)
        is_even = len(set(map(len, lists.values()))) == 1
        if is_even and not is_wrapper and _are_columns(path, lists, options):
            return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if options.transpose:
        raise InputError(f"{path}: --transpose needs a column of the same rows under each key")
    return _unwrapped(path, parts, lists, options) if lists else None


def _unwrapped(
    path: Path, parts: dict[str, Any], lists: dict[str, list[Any]], options: Options
) -> list[Any] | None:
    """The other keys are left out, so they must not look like rows themselves."""
    (key, values), others = next(iter(lists.items())), parts.keys() - lists.keys()
    are_notes = all(_NOTE.fullmatch(plain(name)) for name in others)
    if {"key", "value"} & set(options.columns) and not isinstance(values[0], dict):
        return None
    if len(lists) > 1:
        if not others or not are_notes:
            return None
    elif shape_of(key) != "text":
        return None
    elif are_notes and (others or _ROWS.fullmatch(plain(key))):
        return values
    elif is_one_item(values[0]) or options.kind == "tokens":
        return None
    elif not others or _ROWS.fullmatch(plain(key)) or isinstance(values[0], list | dict):
        return values
    raise InputError(
        f"{path}: does {key!r:.40} hold the catalog, or is it one row of it? Name the key that "
        "holds the items with --column, or if each key is a row, say --column key or --column value"
    )


def is_one_item(first: Any) -> bool:
    """Whether a list that starts so holds the tokens of one item, and not rows."""
    return not isinstance(first, list | dict) and shape_of([first]) != "words"


def _are_columns(path: Path, lists: dict[str, list[Any]], options: Options) -> bool:
    """`--column 2` may mean the key "2", or the second value of every key."""
    asked = [column for column in options.wanted if named(list(lists), column)]
    if options.transpose or "0" in asked or set(asked) & set(names_in(options)):
        return True
    length = len(next(iter(lists.values())))
    if not asked or length <= len(lists):
        return False
    if looks_transposed(len(lists), length):
        return True
    raise _rows_or_columns(path)


def _rows_or_columns(path: Path) -> InputError:
    return InputError(
        f"{path}: its keys could be columns or rows. Pass --transpose if each is a column, and "
        "--no-transpose if each is a row"
    )


def _rows_of_split(parts: dict[str, Any], options: Options) -> list[Any] | None:
    """pandas' `orient="split"`: `{"columns": [...], "index": [...], "data": [[...], ...]}`."""
    data, columns = parts.get("data"), parts.get("columns")
    if not isinstance(data, list):
        return None
    if parts.keys() == {"name", "index", "data"}:  # Of a Series.
        is_named = parts["name"] is not None and "data" not in options.wanted
        columns, data = [parts["name"] if is_named else "data"], [[value] for value in data]
    if not isinstance(columns, list) or len(set(names := list(map(str, columns)))) < len(columns):
        return None
    if not all(isinstance(row, list) and len(row) == len(names) for row in data):
        return None
    rows, index = [dict(zip(names, row, strict=True)) for row in data], parts.get("index")
    is_asked = any(named(["index"], name) for name in options.wanted) and not named(names, "index")
    if is_asked and isinstance(index, list) and len(index) == len(rows):
        return [row | {"index": label} for row, label in zip(rows, index, strict=True)]
    return rows


def _rows_of_columns(path: Path, columns: dict[str, Any], options: Options) -> list[Any] | None:
    """The rows of `{"id": {"0": 17}, "title": {"0": "nail"}}`, which is how pandas writes."""
    names, first = names_in(options), next(iter(columns.values()))
    if not all(
        isinstance(column, dict) and column.keys() == first.keys() for column in columns.values()
    ):
        return None
    if not options.transpose:
        if not names and options.wanted and first and all(map(str.isdigit, first)):
            raise _rows_or_columns(path)
        if not names or not all(named(list(columns), name) for name in names):
            return None
        if any(named(list(first), name) for name in names):  # The inner keys are the fields.
            return None
    return [{name: column[row] for name, column in columns.items()} for row in first]


def has_columns(path: Path, key: str, value: Any, options: Options) -> bool:
    """Whether the options choose among a key's values, as in `{"0": ["n01", "otter"]}`."""
    if not isinstance(value, list) or not value:
        return isinstance(value, dict)
    by_key = options.id_column == "key"
    if not (numbers := [c for c in options.wanted if c != "key" or not by_key]):
        return False
    if set(numbers) & set(names_in(options)):
        return False
    if options.attributes or len(options.columns) > 1 or {*map(int, numbers)} - {1, 2}:
        return True
    # Now 1 and 2 may also be the key and the value, which they are where the value is an item.
    if options.kind == "tokens" or {*map(shape_of, value)} in ({"tokens"}, {"digits"}, {"integer"}):
        return False
    if by_key or [*map(int, options.columns)] != [1] or shape_of(key) == "digits":
        return True
    if shape_of(key) != "text":
        return False
    raise InputError(
        f"{path}: in {key!r:.40}: {value!r:.40}, is column 1 the key or the first value? "
        "Say --column key, or for the value add --id-column key"
    )


def is_keyed_by_item(path: Path, pairs: Pairs, options: Options) -> bool:
    if options.wanted:
        return choose(path, ["key", "value"], options).items == [0]
    # In `{"1984": 0, "Dune": 1}`, the first key does not tell.
    telling = (pair for pair in pairs if type(pair[1]) is int and shape_of(pair[0]) == "text")
    key, value = next(telling, pairs[0])
    key_shape, value_shape = shape_of(key), shape_of(value)
    if key_shape in ("tokens", "ids") or (key_shape == "numbers" and "," in key):
        return True
    if key_shape == "digits" or value_shape == "tokens":
        return False
    if key_shape == "text" and value_shape in ("ids", "integer"):
        return value_shape == "integer"
    raise InputError(
        f"{path}: in {key!r:.40}: {value!r:.40}, which is the item and which its id? "
        "Say with --column key or --column value"
    )
