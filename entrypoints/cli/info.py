"""`gen-plugins info`."""

import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from gen_plugins import Trie
from gen_plugins.trie import container
from gen_plugins.trie.trie import contents_of

from .output import print_table


def info(
    trie: Annotated[Path, typer.Argument(help="A trie file.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check a trie file, and show its size and shape."""
    facts = _facts(trie)
    if as_json:
        print(json.dumps(facts))
        return
    levels = facts.pop("levels")
    print_table(
        (name.replace("_", " "), f"{value:,}" if type(value) is int else value or "none")
        for name, value in facts.items()
    )
    print()
    print_table(
        (
            (n, f"{v['nodes']:,}", f"{v['mean_fan_out']:,.1f}", f"{v['max_fan_out']:,}")
            for n, v in enumerate(levels)
        ),
        ("level", "nodes", "mean fan-out", "max fan-out"),
    )


def _facts(path: Path) -> dict[str, Any]:
    trie = Trie.load(path)
    nodes, items, fingerprint = contents_of(trie)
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
        "levels": [
            {"nodes": counts[n], "mean_fan_out": counts[n + 1] / counts[n], "max_fan_out": most}
            for n, most in enumerate(nodes.fan_outs)
        ],
    }
