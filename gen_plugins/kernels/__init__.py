"""Masking of logits, on CPU and CUDA, behind the same functions."""

from gen_plugins.errors import require

require("torch", "torch")

from gen_plugins.kernels.api import apply_bitmask, mask_logits  # noqa: E402

__all__ = ["apply_bitmask", "mask_logits"]
