"""What another process needs to search a trie that was made for one request.

An outline holds finished arrays, so reading it costs nothing. It cannot name items, and it is not
checked: it is for a server's own processes, and no file format.
"""

from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from gen_plugins.rows.arrays import Array
from gen_plugins.rows.ids import Ids
from gen_plugins.rows.packed import pack, unpack
from gen_plugins.trie.file import Contents
from gen_plugins.trie.filters import Selection
from gen_plugins.trie.items import Items
from gen_plugins.trie.nodes import End, Nodes
from gen_plugins.trie.trie import Trie, catalog_tokens, from_view, view_of
from gen_plugins.trie.view import View

_OF_NODES = "changed changed_reach barred_nodes barred_marks tokens offsets vocabulary".split()
_NAMES = "facts", "keys", "item_nodes", "by_node", "excluded", "kept", "reach", *_OF_NODES


def _arrays(view: View) -> dict[str, Array]:
    nodes, items, _, end = view.contents[:4]
    arrays = dict.fromkeys(_NAMES, np.empty(0, np.int32))
    arrays |= {name: getattr(nodes, name) for name in (*_OF_NODES, "reach")}
    arrays["facts"] = np.array([items.most_sequences, end.is_scored, *end.marks])
    if items.most_sequences > 1 and items.ids is not None:  # The search must tell ids apart.
        arrays |= {"keys": items.ids.keys, "item_nodes": items.nodes, "by_node": items.by_node}
        arrays["excluded"] = view.selection.excluded
        arrays |= {} if view.selection.kept is None else {"kept": view.selection.kept}
    return arrays


def outline_of(trie: Trie, catalog: Trie | None) -> bytes:
    """Packs a trie's arrays, less those that it shares with the `catalog` that it came from."""
    if trie is catalog:
        return b""
    own, shared = _arrays(view_of(trie)), {} if catalog is None else _arrays(view_of(catalog))
    is_sent = [own[name] is not shared.get(name) for name in _NAMES]
    return pack([np.array(is_sent), *compress(own.values(), is_sent)])


def from_outline(outline: Any, catalog: Trie | None) -> Trie:
    """The trie of an outline, which may be any buffer. The trie points into that buffer."""
    if catalog is not None and not len(outline):
        return catalog
    shared = {} if catalog is None else _arrays(view_of(catalog))
    is_sent, *sent = unpack(outline)
    arrays = shared | dict(zip(compress(_NAMES, is_sent), sent, strict=True))
    most_sequences, is_scored, *marks = arrays["facts"].tolist()
    items = Items(arrays["item_nodes"], arrays["by_node"], Ids(arrays["keys"]))
    vars(items)["most_sequences"] = most_sequences
    is_shared = catalog is not None and arrays["tokens"] is shared["tokens"]
    nodes = _nodes(arrays, view_of(catalog).contents.nodes.unchanged if is_shared else None)
    contents = Contents(nodes, items, None, End(bool(is_scored), tuple(marks)))
    vocabulary = nodes.vocabulary if catalog is None else catalog_tokens(catalog)
    selection = Selection(arrays["kept"] if len(arrays["kept"]) else None, arrays["excluded"])
    return from_view(View(contents, vocabulary, selection))


def _nodes(arrays: dict[str, Any], nodes: Nodes | None) -> Nodes:
    """Lay the filters among `arrays` over the catalog's `nodes`, or over nodes made from them."""
    reach = arrays["reach"]
    if nodes is None:
        inner = len(arrays["offsets"]) - 1
        whole = {name: arrays[name] for name in _OF_NODES[2:]}
        nodes = Nodes(**whole, reach=reach if len(reach) == inner else reach[:inner])
    if reach is not nodes.reach:
        nodes = replace(nodes.whole, reach=reach, base=nodes.whole)
    changes = {name: arrays[name] for name in _OF_NODES[:2]}
    return replace(nodes, **changes, base=nodes) if len(changes["changed"]) else nodes
