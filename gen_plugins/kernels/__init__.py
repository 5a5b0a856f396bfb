"""Masks and log-probabilities over a trie, on CPU and CUDA, behind the same functions."""

from gen_plugins.errors import require

require("torch", "torch")

from gen_plugins.kernels.api import apply_bitmask, mask_logits, token_logprobs  # noqa: E402

__all__ = ["apply_bitmask", "mask_logits", "token_logprobs"]
