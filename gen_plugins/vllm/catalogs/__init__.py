"""The served tries, and the trie that each request gets. It imports neither vLLM nor torch."""
