"""Counters that appear on vLLM's /metrics page."""

from prometheus_client import Counter

REQUESTS = Counter(
    "gen_plugins_trie_requests", "Prompts that a trie constrained.", ["trie", "route"]
)
ERRORS = Counter(
    "gen_plugins_trie_errors", "Requests refused, and answers that were not items.", ["kind"]
)
RELOADS = Counter(
    "gen_plugins_trie_reloads",
    "Changed trie files, counted by each API server.",
    ["trie", "result"],
)
