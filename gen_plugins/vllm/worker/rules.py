"""Works out a search's `where` and bonuses in a worker's threads, while its steps go on."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from cachetools import TTLCache

from gen_plugins.trie.bonuses import Bonuses
from gen_plugins.trie.trie import Trie
from gen_plugins.vllm import wire
from gen_plugins.vllm.worker.device_tries import RECIPES

_IDLE_SECONDS = 5  # Longer than a front end waits before it asks again.

Ruled = tuple[Trie, Bonuses | None]


class PendingRules:
    """Searches with the same rules share one result. Only the engine's own thread may call it."""

    def __init__(self) -> None:
        self._started = TTLCache[object, Future[Ruled]](8192, _IDLE_SECONDS)
        self._threads = ThreadPoolExecutor(4, "trie-rules")

    def start(self, search: wire.Search) -> Future[Ruled]:
        """The search's trie and bonuses. Only a `where` or bonuses need a thread."""
        recipe, sent, limit = search.recipe, search.bonuses, search.options.max_new_tokens

        def make() -> Ruled:
            return RECIPES.get(recipe), sent and sent.received(RECIPES, recipe, limit)

        self._started.expire()  # An idle entry would keep an old version of its trie mapped.
        if not recipe.where and sent is None:
            with suppress(Exception):  # The thread then meets the error too, and passes it on.
                (future := Future[Ruled]()).set_result(make())
                return future
        key = _key(search)
        future = self._started[key] = self._started.get(key) or self._threads.submit(make)
        return future

    def forget(self, search: wire.Search) -> None:
        """Call it once a search is answered, so that only the trie's bounded cache keeps arrays."""
        self._started.pop(_key(search), None)


def _key(search: wire.Search) -> object:
    return search.recipe.key, search.bonuses, search.options.max_new_tokens
