"""Tells what the keys of a JSON object are: ids, items, columns, or the parts of a wrapper."""

from pathlib import Path
from typing import Any

from gen_plugins.catalog.cells import shape_of
from gen_plugins.catalog.columns import choose, looks_transposed, named, names_in
from gen_plugins.catalog.limits import BATCH_ROWS
from gen_plugins.catalog.options import Options
from gen_plugins.errors import InputError

Pairs = list[tuple[str, Any]]


def wrapped_rows(path: Path, pairs: Pairs, options: Options) -> list[Any] | None:
    """The rows of `{"version": 2, "items": [...]}`, or of a table. None if each key is a row."""
    for read in (_rows_of_split, _rows_of_columns):
        if (table := read(dict(pairs), options)) is not None:
            return table
    lists = {key: value for key, value in pairs if isinstance(value, list) and value}
    if not lists or len(pairs) == BATCH_ROWS:
        return None
    if len(set(map(len, lists.values()))) == 1 and _are_columns(path, lists, options):
        rows = zip(*lists.values(), strict=True)
        if not (len(lists) == 1 and isinstance(next(iter(lists.values()))[0], dict)):
            return [dict(zip(lists, row, strict=True)) for row in rows]
    (key, values), *others = lists.items()
    if others or is_one_item(values[0]) or shape_of(key) != "text" or options.kind == "tokens":
        return None
    return values


def is_one_item(first: Any) -> bool:
    """Whether a list that starts so holds the tokens of one item, and not rows."""
    return not isinstance(first, list | dict) and shape_of([first]) != "words"


def _are_columns(path: Path, lists: dict[str, list[Any]], options: Options) -> bool:
    """`--column 2` may mean the key "2", or the second value of every key."""
    asked = [column for column in options.wanted if named(list(lists), column)]
    if "0" in asked or set(asked) & set(names_in(options)):
        return True
    length = len(next(iter(lists.values())))
    if not asked or length <= len(lists) or options.id_column == "key":
        return False
    if looks_transposed(len(lists), length):
        return True
    raise InputError(
        f"{path}: is {asked[0]} the key of a column, or a place in each key's list? If each key is "
        "a row, pass --id-column key. If each is a column, give the columns names"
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


def _rows_of_columns(columns: dict[str, Any], options: Options) -> list[Any] | None:
    """The rows of `{"id": {"0": 17}, "title": {"0": "nail"}}`, which is how pandas writes."""
    names, first = names_in(options), next(iter(columns.values()))
    if not names or not all(named(list(columns), name) for name in names):
        return None
    if not all(
        isinstance(column, dict) and column.keys() == first.keys() for column in columns.values()
    ):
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


def is_keyed_by_item(path: Path, key: str, value: Any, options: Options) -> bool:
    if options.wanted:
        return choose(path, ["key", "value"], options).items == [0]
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
