"""Extends gen-plugins with a named trie and a catalog format. pyproject.toml registers both."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from gen_plugins import Trie


def sentiment() -> Trie:
    """Three labels, for any model that has GPT-2's tokenizer."""
    labels = ["positive", "neutral", "negative"]
    return Trie.from_strings(labels, "openai-community/gpt2", prefix=" ")


def read_sqlite(path: Path) -> Iterator[dict[str, Any]]:
    """The table `items` of a database, as batches of named columns."""
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
        cursor = database.execute("SELECT * FROM items")
        names = [column[0] for column in cursor.description]
        while rows := cursor.fetchmany(10_000):
            yield dict(zip(names, zip(*rows, strict=True), strict=True))
