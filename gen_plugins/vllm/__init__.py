"""The vLLM adapter. Importing it does not import vLLM."""

from gen_plugins.vllm.search import search

__all__ = ["search"]
