"""Whether a fast path's logits are the plain path's, but for rounding."""

import torch
from torch import Tensor

# How far they may differ: the standard deviation of a row's errors, as a share of its own.
_TOLERANCES = {torch.float16: 0.02, torch.bfloat16: 0.08}
_OTHERWISE = 2e-3


def logits_agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Both are [rows, tokens], and were worked out in `dtype`."""
    if found.shape != expected.shape:
        return False
    usual = ~(expected <= -1e4).any(0)  # Some models ban tokens with a huge negative logit.
    found, expected = found[:, usual].float(), expected[:, usual].float()
    errors, spreads = (found - expected).std(1), expected.std(1)
    return bool((errors <= _TOLERANCES.get(dtype, _OTHERWISE) * spreads).all())
