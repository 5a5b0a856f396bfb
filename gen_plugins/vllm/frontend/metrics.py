"""What appears on vLLM's /metrics page."""

from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import Counter, Gauge, Histogram

from gen_plugins.vllm import log
from gen_plugins.vllm.catalogs.store import Observer

REQUESTS = Counter(
    "gen_plugins_trie_requests", "Prompts that a trie constrained.", ["trie", "route"]
)
STEPPED = Counter("gen_plugins_trie_stepped_searches", "Searches and scores that ran as steps.")
ERRORS = Counter(
    "gen_plugins_trie_errors", "Requests refused, and answers that were not items.", ["kind"]
)
RELOADS = Counter(
    "gen_plugins_trie_reloads",
    "Changed trie files, counted by each API server.",
    ["trie", "result"],
)
PENDING = Gauge(
    "gen_plugins_trie_pending_seconds",
    "How long a trie's file has differed from what is served, or 0.",
    ["trie"],
    multiprocess_mode="livemax",
)

# A score counts as a search in all of these, and a request counts once for each of its prompts.
WAITING = Gauge(
    "gen_plugins_trie_searches_waiting",
    "Searches that wait in line, and that the engine has not been given.",
    multiprocess_mode="livesum",
)
RUNNING = Gauge(
    "gen_plugins_trie_searches_running",
    "Searches whose requests are in the engine.",
    multiprocess_mode="livesum",
)
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
LINE_SECONDS = Histogram(
    "gen_plugins_trie_search_line_seconds",
    "How long a search waited for its first turn.",
    buckets=_SECONDS,
)
SECONDS = Histogram(
    "gen_plugins_trie_search_seconds",
    "From entering the line to the result, with any thinking.",
    buckets=_SECONDS,
)
NODES = Histogram(
    "gen_plugins_trie_search_nodes",
    "Tokens that the model ran for a search, after its prompt.",
    buckets=[4**power for power in range(1, 11)],
)
PASSES = Histogram(
    "gen_plugins_trie_search_passes",
    "Passes of the model for a search, after its prompt.",
    buckets=(1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128),
)


def count_work(nodes: int, passes: int) -> None:
    NODES.observe(nodes)
    PASSES.observe(passes)


@contextmanager
def running() -> Iterator[None]:
    """For the block, a search counts as running and not as waiting."""
    WAITING.dec()
    try:
        with RUNNING.track_inprogress():
            yield
    finally:
        WAITING.inc()


class StoreObserver(Observer):
    logger = log.logger

    def reloaded(self, name: str, result: str) -> None:
        RELOADS.labels(name, result).inc()

    def pending(self, name: str, seconds: float) -> None:
        PENDING.labels(name).set(seconds)
