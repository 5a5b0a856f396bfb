"""Trie-guided decoding and streaming detokenization for vLLM and transformers."""

from gen_plugins.errors import GenPluginsError

try:
    from gen_plugins.beam.hits import Hit
    from gen_plugins.evaluation import evaluate
    from gen_plugins.patterns.pattern import Pattern
    from gen_plugins.text import Detokenizer
    from gen_plugins.trie.trie import Trie
except ModuleNotFoundError as error:
    if not (error.name or "").startswith("gen_plugins."):
        raise
    raise ImportError(
        f"gen-plugins is not built: {error.name} is missing. Run `pip install -e .` in its "
        "source folder, which compiles it and needs a C compiler."
    ) from None

__all__ = ["Detokenizer", "GenPluginsError", "Hit", "Pattern", "Trie", "evaluate"]
