"""What a `Trie` holds: a catalog's arrays, and which of its items a filter shows."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from cachetools import LRUCache, cached

from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array, Ragged, distinct
from gen_plugins.rows.ids import Ids, ItemId
from gen_plugins.trie import filters
from gen_plugins.trie._aliases import Aliases
from gen_plugins.trie.file import Contents
from gen_plugins.trie.filters import Selection
from gen_plugins.trie.items import Items
from gen_plugins.trie.merge import merge
from gen_plugins.trie.nodes import Nodes
from gen_plugins.trie.where import Where, evaluate

_NOTHING_LEFT = "the filter leaves no item of the catalog"
T = TypeVar("T")

LEAST_BYTES, BYTES_AN_ITEM = 1 << 28, 32  # A cache may hold the larger of the two.
MOST_ENTRIES = 1024


class Cache:
    """An LRU cache, bounded in bytes. If several threads ask for one key, only one makes it."""

    def __init__(self, items: int, owner: "tuple[Cache, Hashable] | None" = None) -> None:
        """`items` sets the size. A trie that is itself cached shares the cache of its `owner`."""
        room = max(LEAST_BYTES, BYTES_AN_ITEM * items)
        self._owner = owner and (weakref.ref(owner[0]), owner[1])
        entries: Any = LRUCache(room, lambda entry: min(max(entry[1], room // MOST_ENTRIES), room))
        once = cached(entries, key=lambda key, _: key, condition=threading.Condition())
        self._entry = once(lambda _, make: make())

    def get(self, key: Hashable, make: Callable[[], tuple[T, int]]) -> T:
        """The value for a key. If it is new, `make` returns the value and its size in bytes."""
        if self._owner and (owner := self._owner[0]()) is not None:
            return owner.get((self._owner[1], key), make)
        return self._entry(key, make)[0]


@dataclass(frozen=True, eq=False)
class View:
    """A catalog as one filter shows it. Each method that narrows it makes another view."""

    contents: Contents  # Its nodes are narrowed to the selection, and its items are not.
    vocabulary: Array  # The distinct tokens of the catalog before any filter, sorted.
    selection: Selection = field(default_factory=Selection)
    before_exclusions: "View | None" = None

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self.contents, self.vocabulary, self.selection, self.before_exclusions)

    @property
    def wide(self) -> "View":
        """This view before one request's few exclusions. Many requests share it and its cache."""
        return self.before_exclusions or self

    @cached_property
    def cache(self) -> Cache:
        return Cache(len(self.contents.items))

    @cached_property
    def count(self) -> int:
        """The number of items shown."""
        if self.before_exclusions is not None:
            return self.before_exclusions.count - len(self.selection.excluded)
        kept = self.selection.kept
        return len(self.contents.items) if kept is None else int(np.count_nonzero(kept))

    @cached_property
    def aliases(self) -> Aliases | None:
        """None if each id has one sequence."""
        nodes, items = self.contents[:2]
        return Aliases(nodes.walker, items, self.selection) if items.most_sequences > 1 else None

    def mask(self) -> Array:
        """A new bool [items]: whether each is shown."""
        return self.selection.mask(len(self.contents.items))

    def find(self, ids: Ids) -> tuple[Ragged, Array]:
        """`Items.find`, for the shown items."""
        found, rows = self.contents.items.find(ids)
        return self._shown(found), rows

    def _shown(self, items: Ragged) -> Ragged:
        is_whole = self.selection.is_everything
        return items if is_whole else items.where(self.selection.shows(items.values))

    def named(self, ids: Ids) -> Array:
        """int64 [n]: the numbers of the shown items that have one of these ids, sorted."""
        items = self.contents.items
        if items.ids is None and ids.text is None and self.selection.is_everything:
            # Ids that are row numbers need no look-up. As unsigned, a negative one is too large.
            return distinct(ids.keys[ids.keys.view(np.uint64) < len(items)])
        return distinct(self.find(ids)[0].values)

    def unknown(self, ids: Ids) -> Array:
        """int64 [n]: the places in `ids` of those that no shown item has."""
        found, rows = self.find(ids)
        return np.flatnonzero(found.lengths[rows] == 0)

    def check_known(self, ids: Ids, name: str) -> None:
        """Refuses an id that no shown item has. `name` is the list's, for the message."""
        if count := len(unknown := self.unknown(ids)):
            more = f", nor {count - 1:,} more of the list" if count > 1 else ""
            raise InputError(
                f"{name}: the trie has no item {ids.tolist(unknown[:1])[0]!r:.80}{more}"
            )

    def items_at(self, nodes: Array) -> tuple[list[ItemId], Array]:
        """The ids of the shown items that end at `nodes` (int64 [n]), joined into one list.

        The array, int64 [n + 1], has where each node's ids start.
        """
        items = self.contents.items
        found = self._shown(items.sharing(nodes, self.contents.nodes.whole))
        return items.id_list(found.values), found.starts

    def ends(self, ids: Ids | None) -> Ragged:
        """The end nodes of each id's sequences: for `ids`, all known, or else for every id."""
        items = self.contents.items
        found, rows = self.find(items.ids_of(self.mask()) if ids is None else ids)
        if ids is None:  # An id stands once, where its first item does.
            rows = rows[np.sort(np.unique(found.values[found.starts[rows]], return_index=True)[1])]
        return Ragged(items.nodes[found.values].astype(np.int64), found.starts).take(rows)

    def compact(self) -> Contents:
        """Arrays that hold the shown items alone."""
        if self.selection.is_everything:
            return self.contents
        nodes, items = self.contents[:2]
        if 2 * self.count < len(items):  # A splice costs more for each item that goes.
            nodes, items = filters.only(nodes, items, np.flatnonzero(self.mask()), ())
        else:
            nodes, items = merge(nodes, items, self._hidden())
        return self.contents._replace(nodes=nodes, items=items)

    def merged(self, nodes: Nodes, items: Items) -> tuple[Nodes, Items]:
        """The arrays of the shown items whose ids another trie lacks, and then of all of its."""
        own, replaced = self.contents.items, self.named(items.ids_of(np.arange(len(items))))
        if len(replaced) == self.count:
            return merge(self.contents.nodes, own, np.arange(len(own)), (nodes, items))
        rest = self.without(replaced)
        return merge(rest.contents.nodes, own, rest._hidden(), (nodes, items))

    def _hidden(self) -> Array:
        """int64 [n]: the numbers of the items that are not shown, sorted."""
        is_masked = self.selection.kept is not None
        return np.flatnonzero(~self.mask()) if is_masked else self.selection.excluded

    def only(self, items: Array) -> "View":
        """The view of just `items` (int [n]), which are sorted numbers of shown items."""
        if filters.are_few(len(items), self.contents.items):
            return self._rebuilt(items)
        kept = np.zeros(len(self.contents.items), bool)
        kept[items] = True
        return self._masked(kept)

    def without(self, dropped: Array) -> "View":
        """The view without `dropped` (int [n]), which are sorted numbers of shown items."""
        if not len(dropped):
            return self
        if len(dropped) == self.count:
            raise InputError(_NOTHING_LEFT)
        nodes, items = self.contents[:2]
        earlier = self.selection.excluded
        excluded = distinct(earlier, dropped) if len(earlier) else dropped
        shown = Selection(self.selection.kept, excluded)
        if not filters.are_few(len(shown.excluded), items):
            return self._masked(shown.mask(len(items)))
        narrowed = self.contents._replace(nodes=filters.without(nodes, items, shown, dropped))
        return View(narrowed, self.vocabulary, shown, self.wide)

    def where(self, where: Where) -> "View":
        """The view of the items that match a filter, which is worked out once and cached."""
        view = self.wide.cache.get(where, lambda: self.wide._evaluated(where))
        if not len(self.selection.excluded):
            return view
        return view.without(view.named(self.contents.items.ids_of(self.selection.excluded)))

    def _evaluated(self, where: Where) -> tuple["View", int]:
        """The view of the items that match a filter, and its size in bytes."""
        items = self.contents.items
        kept = evaluate(where, items.attributes)
        if self.selection.kept is not None:
            kept &= self.selection.kept
        count = int(np.count_nonzero(kept))
        if filters.are_few(count, items):
            view = self._rebuilt(np.flatnonzero(kept))
            size = 10 * len(view.contents.nodes.tokens) + count * (20 + 8 * len(items.attributes))
        else:
            view = self._masked(kept)
            size = kept.nbytes + view.contents.nodes.reach.nbytes
        vars(view).update(count=count, cache=Cache(count, (self.cache, where)))
        return view, size

    def _rebuilt(self, kept: Array) -> "View":
        if not len(kept):
            raise InputError(_NOTHING_LEFT)
        nodes, items = filters.only(*self.contents[:2], kept, self.contents.end.marks)
        return View(self.contents._replace(nodes=nodes, items=items), self.vocabulary)

    def _masked(self, kept: Array) -> "View":
        nodes = filters.masked(self.contents.nodes, self.contents.items, kept)
        return View(self.contents._replace(nodes=nodes), self.vocabulary, Selection(kept))


def items_of_siblings(views: Sequence[View], nodes: Ragged) -> tuple[list[ItemId], Array]:
    """`items_at` for a row of `nodes` in each view, joined. The views differ only in exclusions."""
    wide = views[0].wide
    found = wide._shown(wide.contents.items.sharing(nodes.values, wide.contents.nodes.whole))
    if len(found.values) > len(found):  # An excluded item may share its sequence with a shown one.
        numbers, each = np.arange(len(views)) << 32, [view.selection.excluded for view in views]
        hidden = numbers.repeat(list(map(len, each))) | np.concatenate(each)
        keys = numbers.repeat(nodes.lengths).repeat(found.lengths) | found.values
        found = found.where(Selection(excluded=hidden).shows(keys))
    return wide.contents.items.id_list(found.values), found.starts
