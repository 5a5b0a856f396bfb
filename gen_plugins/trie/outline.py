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


def outline_of(trie: Trie, catalog: Trie | None) -> bytes:
    """`catalog` is what `trie` was filtered from, which the other process has too."""
    if trie is catalog:
        return b""
    nodes = contents_of(trie).nodes
    shares_arrays = catalog is not None and nodes.unfiltered is contents_of(catalog).nodes
    arrays = [np.asarray(getattr(nodes, name), dtype) for name, dtype in _TYPES.items()]
    arrays[2:] = [array[:0] for array in arrays[2:]] if shares_arrays else arrays[2:]
    sizes = np.array(list(map(len, arrays)), "<i8")
    return b"".join(array.data for array in (sizes, *arrays))


def from_outline(outline: Any, catalog: Trie | None) -> Trie:
    """`outline` is any buffer, which the trie then points into."""
    if catalog is not None and not len(outline):
        return catalog
    arrays, at = {}, 8 * len(_TYPES)
    for name, size in zip(_TYPES, np.frombuffer(outline, "<i8", len(_TYPES)), strict=True):
        arrays[name] = np.frombuffer(outline, _TYPES[name], size, at)
        at += arrays[name].nbytes
    if catalog is None or len(arrays["tokens"]):
        nodes = Nodes(**arrays)  # type: ignore[arg-type]
    else:
        whole = contents_of(catalog).nodes
        changed, reach = arrays["changed"], arrays["changed_reach"]
        nodes = replace(whole, changed=changed, changed_reach=reach, unfiltered=whole)
    no_items = Items(np.empty(0, np.int32), np.empty(0, np.int32))
    tokens = None if catalog is None else catalog_tokens(catalog)
    return from_contents(Contents(nodes, no_items, None), None, tokens)
