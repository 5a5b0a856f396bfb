"""What another process needs to walk a trie that was made for one request.

An outline holds finished arrays, so reading it costs nothing. It has no item ids, and it is not
checked: it is for a server's own processes, and no file format.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from gen_plugins.trie.file import Contents
from gen_plugins.trie.items import Items
from gen_plugins.trie.nodes import Nodes
from gen_plugins.trie.trie import Trie, catalog_tokens, contents_of, from_contents

_TYPES = dict.fromkeys(("changed", "changed_reach", "tokens", "offsets", "vocabulary"), "<i4")
_TYPES["reach"] = "<u2"  # Last, so that all are aligned.
_SHARED = ("tokens", "offsets", "vocabulary", "reach")  # Left out where the catalog has them.


def outline_of(trie: Trie, catalog: Trie | None) -> bytes:
    """Packs a trie's nodes, less the arrays that it shares with the `catalog` it came from."""
    if trie is catalog:
        return b""
    nodes, shared = contents_of(trie).nodes, catalog and contents_of(catalog).nodes
    arrays = [np.asarray(getattr(nodes, name), dtype) for name, dtype in _TYPES.items()]
    for at, name in enumerate(_TYPES):
        if name in _SHARED and getattr(shared, name, None) is getattr(nodes, name):
            arrays[at] = arrays[at][:0]
    sizes = np.array(list(map(len, arrays)), "<i8")
    return b"".join(array.data for array in (sizes, *arrays))


def from_outline(outline: Any, catalog: Trie | None) -> Trie:
    """The trie of an outline, which may be any buffer. The trie points into that buffer."""
    if catalog is not None and not len(outline):
        return catalog
    arrays, at = {}, 8 * len(_TYPES)
    for name, size in zip(_TYPES, np.frombuffer(outline, "<i8", len(_TYPES)), strict=True):
        arrays[name] = np.frombuffer(outline, _TYPES[name], size, at)
        at += arrays[name].nbytes
    changes = {name: arrays.pop(name) for name in ("changed", "changed_reach")}
    if catalog is None or len(arrays["tokens"]):
        nodes = Nodes(**arrays)  # type: ignore[arg-type]
        if len(nodes.reach) >= len(nodes.offsets):  # It was a filter of arrays that we lack.
            nodes = replace(nodes, base=replace(nodes, reach=nodes.reach[: len(nodes.offsets) - 1]))
    else:
        nodes = contents_of(catalog).nodes.unchanged
        if len(arrays["reach"]):
            nodes = replace(nodes.whole, reach=arrays["reach"], base=nodes.whole)
    if len(changes["changed"]):
        nodes = replace(nodes, **changes, base=nodes)
    no_items = Items(np.empty(0, np.int32), np.empty(0, np.int32))
    tokens = None if catalog is None else catalog_tokens(catalog)
    return from_contents(Contents(nodes, no_items, None), tokens)
