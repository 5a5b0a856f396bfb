"""Works out a search's `where` and bonuses in a worker's threads, while its steps go on."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from cachetools import TTLCache

from gen_plugins.trie.bonuses import Bonuses
from gen_plugins.trie.trie import Trie
from gen_plugins.vllm.catalogs.boosts import Packed
from gen_plugins.vllm.catalogs.recipes import Recipe, RecipeBook

_IDLE_SECONDS = 5  # Longer than a front end waits before it asks again.


class Rules(NamedTuple):
    trie: Trie
    bonuses: Bonuses | None


class RulesAside:
    """Searches with the same rules share one result. Only the engine's own thread may call it."""

    def __init__(self) -> None:
        self._started = TTLCache[object, Future[Rules]](8192, _IDLE_SECONDS)
        self._threads = ThreadPoolExecutor(4, "trie-rules")

    def start(
        self, recipes: RecipeBook, recipe: Recipe, packed: Packed | None, limit: int | None
    ) -> Future[Rules]:
        """The rules of a search with this `limit`. Only a `where` or bonuses need a thread."""

        def make() -> Rules:
            return Rules(recipes.get(recipe), packed and packed.unpacked(recipes, recipe, limit))

        self._started.expire()  # An idle entry would keep an old version of its trie mapped.
        if not recipe.where and packed is None:
            with suppress(Exception):  # The thread then meets the error too, and passes it on.
                (future := Future[Rules]()).set_result(make())
                return future
        # A limit matters only to the arrays of an attribute, which are made here.
        named = packed and (packed.top.name, packed.shared.name, packed.attribute)
        key = recipe.key, named, packed and packed.attribute and limit
        future = self._started[key] = self._started.get(key) or self._threads.submit(make)
        if future.done() and future.exception() is not None:  # The next search tries again.
            del self._started[key]
        return future
