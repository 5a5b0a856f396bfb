"""Keeps what has been worked out from a trie, such as a `where`, for as long as the trie lives."""

import threading
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from cachetools import LRUCache

T = TypeVar("T")

LEAST_BYTES, BYTES_AN_ITEM = 1 << 30, 32  # A cache may hold the larger of the two.
MOST_ENTRIES = 1024


class Cache:
    """Drops the least recently used. Of threads that ask for one thing, only one makes it."""

    def __init__(self, items: int, owner: "tuple[Cache, Hashable] | None" = None) -> None:
        """The cache of a trie that is itself cached uses its `owner`'s room."""
        self._room = max(LEAST_BYTES, BYTES_AN_ITEM * items)
        self._owner = owner and (weakref.ref(owner[0]), owner[1])
        self._lock = threading.Lock()
        self._made: Any = LRUCache(self._room, lambda entry: entry[1])
        self._making: dict[Hashable, Future[Any]] = {}

    def get(self, key: Hashable, make: Callable[[], tuple[T, int]]) -> T:
        """`make` returns the thing, and its size in bytes."""
        if self._owner and (owner := self._owner[0]()) is not None:
            return owner.get((self._owner[1], key), make)
        with self._lock:
            if (entry := self._made.get(key)) is not None:
                return entry[0]
            future = self._making.setdefault(key, own := Future[T]())
        if future is not own:
            return future.result()
        try:
            value, size = make()
            with self._lock:
                self._made[key] = value, min(max(size, self._room // MOST_ENTRIES), self._room)
            future.set_result(value)
            return value
        except BaseException as error:
            future.set_exception(error)
            raise
        finally:
            with self._lock:
                del self._making[key]
