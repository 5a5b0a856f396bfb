"""Tries that installed packages supply."""

import os
from pathlib import Path

from gen_plugins.errors import InputTypeError
from gen_plugins.registry import TRIES, blaming, load
from gen_plugins.trie.trie import Trie, as_path


def named_trie(name: str) -> Trie | Path:
    """The trie, or the path of the trie file, that an entry gives."""
    function = load(TRIES, name)
    with blaming(TRIES, name):
        given = function()
        if isinstance(given, str | os.PathLike):
            return as_path(given)
    if not isinstance(given, Trie):
        raise InputTypeError(
            f"the {TRIES} entry {name!r} returned {given!r:.60}, not a Trie or a path"
        )
    return given
