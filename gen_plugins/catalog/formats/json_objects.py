"""Tells what the keys of a JSON object are: ids, items, columns, or the parts of a wrapper."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gen_plugins.catalog.batch import Account
from gen_plugins.catalog.cells import plain_shape, shape_of
from gen_plugins.catalog.columns import choose, looks_transposed, named, names_in, plain
from gen_plugins.catalog.limits import MAX_WRAPPER_KEYS
from gen_plugins.catalog.options import Options
from gen_plugins.errors import InputError

# What a wrapper usually calls its rows, and its notes on them.
_ROWS = re.compile("items|data|rows|records|results|entries|catalog|products|labels|titles")
_NOTE = re.compile(r".*version|(item)?count|total|date|name|description|meta(data)?|info|schema")
_EITHER_WAY = "{}: are its keys columns or rows? Say with --transpose or --no-transpose"


@dataclass
class JsonObject:
    """The object that a JSON file consists of."""

    path: Path
    pairs: list[tuple[str, Any]]  # The first keys and their values.
    options: Options
    account: Account

    def wrapped_rows(self) -> list[Any] | None:
        """The rows of `{"version": 2, "items": [...]}` or of a table. None if each key is a row."""
        parts, transpose = dict(self.pairs), self.options.transpose
        lists = {key: value for key, value in self.pairs if isinstance(value, list) and value}
        if (rows := self._split_rows(parts)) is not None:
            return self._keeping(rows, ("columns", "index", "data", "name"))
        is_whole = len(self.pairs) < MAX_WRAPPER_KEYS
        if is_whole and transpose is not False:
            if self._are_pandas_columns(parts):
                labels = next(iter(parts.values()))
                rows = [{name: cells[label] for name, cells in parts.items()} for label in labels]
                return self._keeping(rows, parts)
            if self._are_columns(lists):
                cells = zip(*lists.values(), strict=True)
                return self._keeping([dict(zip(lists, row, strict=True)) for row in cells], lists)
        if transpose:
            raise InputError(
                f"{self.path}: --transpose needs a column of the same rows under each key, and "
                f"fewer than {MAX_WRAPPER_KEYS:,} keys"
            )
        if is_whole and lists and self._is_wrapper(lists, parts.keys() - lists.keys()):
            return self._keeping(next(iter(lists.values())), lists)
        return None

    def is_one_row(self) -> bool:
        """Whether the object is itself a row, with a prompt of text, token ids or messages."""
        for key, value in self.pairs:
            if key == "messages" or named([key], self.options.columns[0]):
                first = value[0] if isinstance(value, list) and value else None
                return isinstance(value, str) or isinstance(first, int | dict)
        return False

    def _keeping(self, rows: list[Any], keys: Collection[str]) -> list[Any]:
        """Report every pair that `rows` did not come from. Of a repeated key, the last is used."""
        used = {key: at for at, (key, _) in enumerate(self.pairs) if key in keys}
        others = [key for at, (key, _) in enumerate(self.pairs) if used.get(key) != at]
        self.account.leave_out(others, f"beside {next(iter(used))!r:.40}", "keys")
        return rows

    def _is_wrapper(self, lists: dict[str, list[Any]], others: set[str]) -> bool:
        options, key = self.options, next(iter(lists))
        first, are_notes = lists[key][0], all(_NOTE.fullmatch(plain(name)) for name in others)
        is_chosen = {"key", "value"} & set(options.columns) and not isinstance(first, dict)
        if is_chosen or plain_shape(key) != "text":
            return False
        # In {"Paris": "Q90", "NYC": ["Q60", "Q61"]}, the one list is not the catalog.
        is_odd = not are_notes and isinstance(first, str) and not _ROWS.fullmatch(plain(key))
        is_unclear = (are_notes and type(first) is not int) if len(lists) > 1 else is_odd
        if others and is_unclear and not options.wanted:
            raise InputError(
                f"{self.path}: does {key!r:.40} hold the catalog, or is it one row of it? Name "
                "the key that holds the items with --column, or say --column key or value"
            )
        if len(lists) > 1:
            return False
        # A list of tokens or numbers is one item, unless the names around it say otherwise.
        is_text = isinstance(first, str) and plain_shape(first) not in ("tokens", "digits")
        is_one_item = options.kind == "tokens" if is_text else not isinstance(first, list | dict)
        has_notes = bool(others) and (isinstance(first, str) or options.kind == "ids")
        is_named = are_notes and (has_notes or bool(_ROWS.fullmatch(plain(key))))
        return not is_one_item or (is_named and not options.wanted)

    def _are_columns(self, lists: dict[str, list[Any]]) -> bool:
        """Whether this is `{"id": [17, 18], "title": ["nail", "vise"]}`."""
        options, first = self.options, next(iter(lists.values()), [])
        is_wrapper = len(lists) == 1 and isinstance(first[0], dict)
        if is_wrapper or len(set(map(len, lists.values()))) != 1:
            return False
        asked = [column for column in options.wanted if named(list(lists), column)]
        if options.transpose or "0" in asked or set(asked) & set(names_in(options)):
            return True
        # `--column 2` may mean the key "2", or the second value of every key.
        if asked and len(first) > len(lists) and not looks_transposed(len(lists), len(first)):
            raise InputError(_EITHER_WAY.format(self.path))
        return bool(asked) and len(first) > len(lists)

    def _are_pandas_columns(self, parts: dict[str, Any]) -> bool:
        """Whether this is `{"id": {"0": 17}, "title": {"0": "nail"}}`."""
        names, first = names_in(self.options), next(iter(parts.values()))
        if not all(isinstance(own, dict) and own.keys() == first.keys() for own in parts.values()):
            return False
        if self.options.transpose:
            return True
        if not names and self.options.wanted and first and all(map(str.isdigit, first)):
            raise InputError(_EITHER_WAY.format(self.path))
        return bool(names) and all(
            named(list(parts), name) and not named(list(first), name) for name in names
        )

    def _split_rows(self, parts: dict[str, Any]) -> list[Any] | None:
        """pandas' `orient="split"`: `{"columns": [...], "index": [...], "data": [[...], ...]}`."""
        data, columns, wanted = parts.get("data"), parts.get("columns"), self.options.wanted
        if isinstance(data, list) and parts.keys() == {"name", "index", "data"}:  # A Series.
            is_named = parts["name"] is not None and "data" not in wanted
            columns, data = [parts["name"] if is_named else "data"], [[value] for value in data]
        if not isinstance(data, list) or not isinstance(columns, list):
            return None
        names, index = list(dict.fromkeys(map(str, columns))), parts.get("index")
        if not all(isinstance(row, list) and len(row) == len(names) for row in [columns, *data]):
            return None
        is_asked = any(named(["index"], name) for name in wanted) and not named(names, "index")
        if is_asked and isinstance(index, list) and len(index) == len(data):
            names, data = [*names, "index"], [[*row, index[at]] for at, row in enumerate(data)]
        return [dict(zip(names, row, strict=True)) for row in data]

    def has_columns(self) -> bool:
        """Whether the options choose among a key's values, as in `{"0": ["n01", "otter"]}`."""
        (key, value), options = self.pairs[0], self.options
        if not isinstance(value, list) or not value:
            return isinstance(value, dict)
        by_key = options.id_column == "key"
        numbers = {str(column) for column in options.wanted} - ({"key"} if by_key else set())
        if not numbers or numbers & set(names_in(options)):
            return False
        if options.attributes or len(options.columns) > 1 or numbers - {"1", "2"}:
            return True
        # Columns 1 and 2 may also be the key and the value. They are if either looks like an item.
        shapes = set(map(shape_of, value))
        if options.kind == "tokens" or shapes in ({"tokens"}, {"digits"}, {"integer"}):
            return False
        is_key_chosen = not by_key and choose(self.path, [None, None], options).items == [0]
        return not is_key_chosen or plain_shape(key) == "digits"

    def is_keyed_by_item(self) -> bool:
        """Whether this is `{"nail": 17}`, and not `{"17": "nail"}`."""
        if self.options.wanted:
            return choose(self.path, ["key", "value"], self.options).items == [0]
        # In `{"1984": 0, "Dune": 1}` the first key could be an id, so look for one that is text.
        texts = ((k, v) for k, v in self.pairs if type(v) is int and shape_of(k) == "text")
        key, value = next(texts, self.pairs[0])
        of_key, of_value = shape_of(key), shape_of(value)
        if of_key in ("tokens", "ids") or (of_key == "numbers" and "," in key):
            return True
        if of_key == "digits" or of_value == "tokens":
            return False
        if plain_shape(key) == "text" and of_value in ("ids", "integer"):
            return of_value == "integer"
        raise InputError(
            f"{self.path}: in {key!r:.40}: {value!r:.40}, which is the item and which its id? "
            "Say with --column key or --column value"
        )
