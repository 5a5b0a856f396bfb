"""Trie-guided decoding in vLLM. `plugin` is where each process starts."""
