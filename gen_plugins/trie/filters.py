"""Narrows a trie to some of its items, at a cost that follows the list and not the catalog."""

from dataclasses import replace

import numpy as np

from gen_plugins.rows.arrays import Array, distinct
from gen_plugins.trie._walk import Walker
from gen_plugins.trie.build import build
from gen_plugins.trie.items import Items
from gen_plugins.trie.nodes import Nodes


def only(nodes: Nodes, items: Items, kept: Array) -> tuple[Nodes, Items]:
    """A trie of its own, as small as the list."""
    return build(nodes.sequences(items.nodes[kept]), items.ids_of(kept))


def without(nodes: Nodes, items: Items, excluded: Array) -> Nodes:
    """The same arrays, with new reach for the nodes that the `excluded` items' loss changes."""
    nodes = nodes.unfiltered or nodes
    ends, lost = np.unique(items.nodes[excluded].astype(np.int64), return_counts=True)
    ends = ends[lost >= items.at(ends).lengths]
    cuts = np.searchsorted(ends, nodes.levels)
    changed, reach = [np.empty(0, np.int32)], [np.empty(0, np.int32)]
    for depth in reversed(range(len(nodes.levels) - 1)):
        parents = nodes.parents(changed[-1])
        parents = parents[nodes.stored_reach(parents) > 0]  # An end that stays keeps reach 0.
        level = distinct(parents, ends[cuts[depth] : cuts[depth + 1]])
        below = Walker(nodes.tokens, nodes.offsets, nodes.reach, changed[-1], reach[-1])
        new_reach = below.reach_by_children(level)
        differs = new_reach != nodes.stored_reach(level)
        changed.append(level[differs].astype(np.int32))
        reach.append(new_reach[differs])
    return replace(
        nodes,
        changed=np.concatenate(changed[::-1]),
        changed_reach=np.concatenate(reach[::-1]),
        unfiltered=nodes,
    )
