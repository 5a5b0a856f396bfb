"""Trie-guided decoding and streaming detokenization for vLLM and transformers."""

from gen_plugins.errors import GenPluginsError

__all__ = ["GenPluginsError"]
