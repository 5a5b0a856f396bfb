"""Facts about a trie that others may read: its size, its types, and how it was built."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from gen_plugins.catalog.record import Record
from gen_plugins.trie import container
from gen_plugins.trie.trie import Trie, contents_of, record_of


def is_spaced(trie: Trie) -> bool:
    """Whether a trie was built with a space as its prefix, or as one of them."""
    return _records_a_space(contents_of(trie).record)


@lru_cache(64)
def _records_a_space(text: str) -> bool:
    return (record := Record.from_json(text)) is not None and " " in record.options.prefix


def schema_of(trie: Trie) -> dict[str, Any]:
    """The type of the ids, and of each attribute."""
    items = contents_of(trie).items
    kinds = {name: column.kind for name, column in items.attributes.items()}
    return {"id_type": items.id_type, "attributes": kinds}


def describe(path: Path) -> dict[str, Any]:
    """Reads a trie file, and gives its counts, sizes and types, and the fan-out of each level."""
    trie = Trie.load(path)
    (nodes, items, fingerprint, end), record = contents_of(trie)[:4], record_of(trie)
    with container.opened(path) as (_, header):
        size = len(header.raw) + header.data_bytes
    counts = np.diff(nodes.levels).tolist()
    return {
        "items": len(items),
        "sequences": len(trie),
        "collisions": len(items) - len(trie),
        "depth": trie.max_length,
        "nodes": len(nodes.tokens),
        "file_bytes": size,
        "walked_bytes": nodes.tokens.nbytes + nodes.offsets.nbytes + nodes.reach.nbytes,
        "version": header.metadata["checksum"],
        "tokenizer_fingerprint": fingerprint and fingerprint.digest,
        **schema_of(trie),
        "end": ("EOS or a mark" if end.marks else "EOS") if end.is_scored else "not scored",
        "build": record and record.as_dict(),
        "levels": [
            {"nodes": counts[n], "mean_fan_out": counts[n + 1] / counts[n], "max_fan_out": most}
            for n, most in enumerate(nodes.fan_outs)
        ],
    }
