"""What appears on vLLM's /metrics page."""

from prometheus_client import Counter, Gauge

from gen_plugins.serving.store import Observer
from gen_plugins.vllm import log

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


class StoreObserver(Observer):
    logger = log.logger

    def reloaded(self, name: str, result: str) -> None:
        RELOADS.labels(name, result).inc()

    def pending(self, name: str, seconds: float) -> None:
        PENDING.labels(name).set(seconds)
