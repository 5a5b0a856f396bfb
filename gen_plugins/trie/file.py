"""Which arrays a trie file holds, and the structure that they must have."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gen_plugins.errors import GenPluginsError, InputError
from gen_plugins.rows.arrays import Array, Ragged
from gen_plugins.rows.attributes import DTYPES, Attribute, Attributes, Words, check_names
from gen_plugins.rows.fingerprint import Fingerprint
from gen_plugins.rows.ids import Ids
from gen_plugins.rows.limits import MAX_ITEM_TOKENS, MAX_ITEMS
from gen_plugins.trie import _check, container
from gen_plugins.trie.items import Items
from gen_plugins.trie.nodes import End, Nodes

_MOST_MARKS = 64


class Contents(NamedTuple):
    """All that a trie file holds. The fingerprint identifies the tokenizer, if that is known."""

    nodes: Nodes
    items: Items
    fingerprint: Fingerprint | None
    end: End
    record: str = ""  # The options of the build, as JSON: see `catalog.record`.


def write_trie(path: Path, contents: Contents) -> None:
    nodes, items, fingerprint, end, record = contents
    arrays = {
        "tokens": nodes.tokens,
        "offsets": nodes.offsets,
        "reach": nodes.reach,
        "vocabulary": nodes.vocabulary,
        "item_nodes": items.nodes,
        "items_by_node": items.by_node,
    }
    metadata = {"ids": "rows"} | ({"build": record} if record else {})
    if (ids := items.ids) is not None and items.by_id is not None:
        metadata["ids"] = "text" if ids.text is not None else "uint64" if ids.unsigned else "int64"
        metadata["most_sequences"] = str(items.most_sequences)
        arrays |= {"id_keys": ids.keys, "items_by_id": items.by_id}
        if ids.text is not None:
            arrays |= {"id_text": ids.text.values, "id_starts": ids.text.starts}
        if ids.integers is not None:
            arrays["id_integers"] = ids.integers
    if fingerprint is not None:
        metadata["fingerprint"], arrays["fingerprint_tokens"] = fingerprint[:2]
        if fingerprint.spellings:
            arrays["fingerprint_spellings"] = np.frombuffer(fingerprint.spellings, np.uint8)
        if fingerprint.special:
            arrays["fingerprint_special"] = np.array(fingerprint.special, np.int32)
    if end.is_text:
        metadata["text_end"] = "marks" if end.is_scored else "suffix"
        arrays |= {"end_marks": np.array(end.marks, np.int32)} if end.marks else {}
    columns, listed = _attribute_arrays(items.attributes)
    container.write(path, arrays | columns, metadata | listed)


def read_trie(path: Path, *, mapped: bool, trusted: bool = False) -> Contents:
    """Reads and checks a file. With `trusted`, no check reads a whole array."""
    arrays, metadata = container.read(path, mapped=mapped, trusted=trusted)
    return _CheckedFile(path, arrays, metadata, trusted).contents()


@dataclass
class _CheckedFile:
    """Checks all that compiled code relies on, so that no file can lead it out of bounds.

    If the file is `trusted`, no check reads a whole array.
    """

    path: Path
    arrays: dict[str, Array]
    metadata: dict[str, str]
    trusted: bool

    def scan(self, holds: Callable[[], object], problem: str) -> None:
        """Like `need`, for a check that reads a whole array. A trusted file skips it."""
        self.need(self.trusted or holds(), problem)

    def need(self, holds: object, problem: str) -> None:
        """Unless `holds` is true, raises the error for a broken file, which names `problem`."""
        if not holds:
            raise InputError(f"{self.path} has a broken structure: {problem}")

    def array(self, name: str, dtype: type, length: int | None = None) -> Array:
        """The flat array of this name, which must have this type and, if given, this length."""
        self.need(name in self.arrays, f"the array {name} is missing or malformed")
        array = self.arrays[name]
        self.need(array.dtype == dtype, f"{name} has the wrong type")
        self.need(length in (None, len(array)), f"{name} has the wrong size")
        return array

    def starts(self, name: str, total: int, count: int | None = None) -> Array:
        """int64 [count + 1]: where each run begins among `total` values, then `total`."""
        starts = self.array(name, np.int64, None if count is None else count + 1)
        whole = len(starts) and starts[0] == 0 and starts[-1] == total
        self.scan(lambda: whole and (starts[:-1] <= starts[1:]).all(), f"the {name} are wrong")
        return starts

    def contents(self) -> Contents:
        nodes, record = self.nodes(), self.metadata.get("build", "")
        return Contents(nodes, self.items(nodes), self.fingerprint(), self.end(nodes), record)

    def optional(self, name: str, dtype: type) -> Array:
        return self.array(name, dtype) if name in self.arrays else np.empty(0, dtype)

    def fingerprint(self) -> Fingerprint | None:
        if "fingerprint" not in self.metadata:
            return None
        tokens = self.array("fingerprint_tokens", np.int32)
        self.need(len(tokens) and tokens.min() >= 0, "the fingerprint has no valid tokens")
        spellings = self.optional("fingerprint_spellings", np.uint8).tobytes()
        special = tuple(self.optional("fingerprint_special", np.int32).tolist())
        return Fingerprint(self.metadata["fingerprint"], tokens, spellings, special)

    def end(self, nodes: Nodes) -> End:
        if (kind := self.metadata.get("text_end")) is None:
            return End.by_lengths(nodes)
        marks = self.optional("end_marks", np.int32)
        is_valid = kind in ("marks", "suffix") and len(marks) <= _MOST_MARKS and (marks >= 0).all()
        self.need(is_valid, "the record of how items end is wrong")
        return End.of_text(tuple(marks.tolist()), has_suffix=kind == "suffix")

    def nodes(self) -> Nodes:
        tokens, reach = self.array("tokens", np.int32), self.array("reach", np.uint16)
        offsets = self.array("offsets", np.int32, len(reach) + 1)
        self.need(0 < len(reach) < len(tokens), "it has no items")
        whole = offsets[0] == 1 and offsets[-1] == len(tokens)
        problem = "the offsets do not run in order over the nodes"
        self.scan(lambda: whole and _check.ascends(offsets), problem)
        previous, first, depth = 0, 1, 1
        while previous < first < len(reach) and depth < MAX_ITEM_TOKENS:
            previous, first, depth = first, int(offsets[first]), depth + 1
        self.need(first == len(reach), "the nodes do not form levels")
        vocabulary = self.array("vocabulary", np.int32)
        rises = len(vocabulary) and vocabulary[0] >= 0 and _check.ascends(vocabulary)
        self.need(rises, "the vocabulary is not sorted")
        self.scan(
            lambda: _check.children_are_sorted(tokens, offsets, vocabulary[0], vocabulary[-1]),
            "a node's tokens are out of order or outside the vocabulary",
        )
        self.scan(
            lambda: _check.reach_is_right(offsets, reach, previous), "a node's reach is wrong"
        )
        return Nodes(tokens, offsets, reach, vocabulary)

    def items(self, nodes: Nodes) -> Items:
        ends = self.array("item_nodes", np.int32)
        self.scan(
            lambda: nodes.end_count <= len(ends) <= MAX_ITEMS, "there are fewer items than ends"
        )
        self.scan(lambda: _check.all_within(ends, 1, len(nodes.tokens) - 1), "an item has no node")
        by_node = self.index("items_by_node", len(ends))
        kind = self.metadata.get("ids")
        self.need(kind in ("rows", "int64", "uint64", "text"), "the kind of ids is unknown")
        attributes = _read_attributes(self, len(ends))
        if kind == "rows":
            return Items(ends, by_node, attributes=attributes)
        text = integers = None
        if kind == "text":
            values = self.array("id_text", np.uint8)
            text = Ragged(values, self.starts("id_starts", len(values), len(ends)))
            if "id_integers" in self.arrays:
                integers = self.array("id_integers", np.uint8, len(ends))
        ids = Ids(self.array("id_keys", np.int64, len(ends)), kind == "uint64", text, integers)
        items = Items(ends, by_node, ids, self.index("items_by_id", len(ends)), attributes)
        if (most := self.metadata.get("most_sequences")) is not None:
            is_count = most.isdecimal() and len(most) <= 10 and 0 < int(most) <= len(ends)
            self.need(is_count, "most_sequences is no count of items")
            vars(items)["most_sequences"] = int(most)
        return items

    def index(self, name: str, items: int) -> Array:
        """int32 [items]: an array that lists the items' numbers in some order."""
        order = self.array(name, np.int32, items)
        self.scan(lambda: _check.all_within(order, 0, items - 1), f"{name} names a missing item")
        return order


# The container holds integers, so flags and floats are stored as their bits.
_STORED = {np.dtype(bool): np.uint8, np.dtype(np.float64): np.int64}


def _attribute_arrays(attributes: Attributes) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays to store for some attributes, by name, and the metadata that lists them."""
    arrays = {}
    for number, column in enumerate(attributes.values()):
        parts = {"values": column.values, "nulls": column.nulls, "starts": column.starts}
        parts["remainders"] = column.remainders
        if column.words is not None:
            parts |= {"words": column.words.text.values, "word_starts": column.words.text.starts}
        for part, array in parts.items():
            if array is not None:
                stored = _STORED.get(array.dtype, array.dtype)
                arrays[f"attribute_{number}_{part}"] = np.ascontiguousarray(array).view(stored)
    listed = [[name, column.kind] for name, column in attributes.items()]
    return arrays, {"attributes": json.dumps(listed)} if listed else {}


def _read_attributes(reader: _CheckedFile, items: int) -> dict[str, Attribute]:
    """A file's attributes, by name, each checked to have a value for every item."""
    try:
        kinds = dict(json.loads(reader.metadata.get("attributes", "[]")))
        check_names(kinds)
        is_listed = all(kind in DTYPES for kind in kinds.values())
    except (GenPluginsError, RecursionError, TypeError, ValueError):
        is_listed = False
    reader.need(is_listed, "its list of attributes is malformed")
    return {
        name: _read_attribute(reader, f"attribute_{number}_", kind, items)
        for number, (name, kind) in enumerate(kinds.items())
    }


def _read_attribute(reader: _CheckedFile, prefix: str, kind: str, items: int) -> Attribute:
    def array(part: str, dtype: type, length: int | None = None) -> Array:
        stored = reader.array(prefix + part, _STORED.get(np.dtype(dtype), dtype), length)
        if dtype is bool:
            reader.scan(lambda: stored.max() <= 1, f"{prefix}{part} holds more than flags")
        return stored.view(dtype)

    values = array("values", DTYPES[kind], None if kind == "strings" else items)
    nulls = array("nulls", bool, items) if prefix + "nulls" in reader.arrays else None
    starts = reader.starts(prefix + "starts", len(values), items) if kind == "strings" else None
    has_remainders = kind == "number" and prefix + "remainders" in reader.arrays
    remainders = array("remainders", np.float64, items) if has_remainders else None
    words = None
    if kind in ("string", "strings"):
        text = array("words", np.uint8)
        words = Words(Ragged(text, reader.starts(prefix + "word_starts", len(text))))
        most = max(len(words) - 1, 0)
        reader.scan(
            lambda: not len(values) or 0 <= values.min() <= values.max() <= most,
            f"{prefix}values names a missing word",
        )
    return Attribute(kind, values, nulls, words, starts, remainders)  # type: ignore[arg-type]
