"""The vLLM adapter. Importing it does not import vLLM."""

from gen_plugins.vllm.score import score
from gen_plugins.vllm.search import search, search_async

__all__ = ["score", "search", "search_async"]
