"""Keeps what has been worked out from a trie, such as a `where`, for as long as the trie lives."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from cachetools import LRUCache, cached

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
