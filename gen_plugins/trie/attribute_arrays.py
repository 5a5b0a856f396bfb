"""Attributes in a trie file: optional arrays, which older readers pass over."""

import json

import numpy as np

from gen_plugins.errors import GenPluginsError
from gen_plugins.rows.arrays import Array, Ragged
from gen_plugins.rows.attributes import DTYPES, Attribute, Attributes, Words, check_names
from gen_plugins.trie.checked_arrays import CheckedArrays

# The container holds integers, so flags and floats are stored as their bits.
_STORED = {np.dtype(bool): np.uint8, np.dtype(np.float64): np.int64}


def arrays_of(attributes: Attributes) -> tuple[dict[str, Array], dict[str, str]]:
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


def read_attributes(reader: CheckedArrays, items: int) -> dict[str, Attribute]:
    """A file's attributes, by name, each checked to have a value for every item."""
    try:
        kinds = dict(json.loads(reader.metadata.get("attributes", "[]")))
        check_names(kinds)
        is_listed = all(kind in DTYPES for kind in kinds.values())
    except (GenPluginsError, RecursionError, TypeError, ValueError):
        is_listed = False
    reader.need(is_listed, "its list of attributes is malformed")
    return {
        name: _read(reader, f"attribute_{number}_", kind, items)
        for number, (name, kind) in enumerate(kinds.items())
    }


def _read(reader: CheckedArrays, prefix: str, kind: str, items: int) -> Attribute:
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
