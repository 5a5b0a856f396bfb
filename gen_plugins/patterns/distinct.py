"""Which items count as the same, in a list or an array of distinct items.

An id may have several names, such as "NYC" and "New York". A name that several ids share counts as
a name of the first, so that the number of distinct items does not depend on their order.
"""

import numpy as np

from gen_plugins.rows.arrays import Array
from gen_plugins.rows.ids import ItemId, as_ids
from gen_plugins.trie.trie import Trie, view_of
from gen_plugins.trie.walk import Walk

MOST_IN_AN_ANSWER = 65_536  # No answer uses up a larger catalog.


def distinct_count(trie: Trie) -> int:
    """How many distinct items there are. Over `MOST_IN_AN_ANSWER`, it may be too low."""
    view = view_of(trie)
    least = len(trie) // view.contents.items.most_sequences
    if least == len(trie) or least >= MOST_IN_AN_ANSWER:
        return least
    return view.cache.get("distinct", lambda: (len(set(_owners(trie, view.ends(None).values))), 0))


def without_item(trie: Trie, walk: Walk, node: int) -> Walk | None:
    """A walk of `trie` without any name of the item at `node`. None if nothing is left."""
    if (view := view_of(trie)).aliases is None:
        return walk.without(node)
    (owner,) = _owners(trie, np.array([node]))
    ends = view.ends(as_ids([owner])).values
    left: Walk | None = walk
    for end, other in zip(ends.tolist(), _owners(trie, ends), strict=True):
        left = left.without(end) if left and other == owner else left
    return left


def _owners(trie: Trie, ends: Array) -> list[ItemId]:
    """The first id at each of some end nodes."""
    return [ids[0] for ids in Walk(trie, ()).items(ends)]
