"""The vLLM adapter. Importing it does not import vLLM."""

from gen_plugins.vllm.hits import search

__all__ = ["search"]
