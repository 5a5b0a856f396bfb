"""Logits as integers. Masking only copies and compares, so one kernel serves both half types."""

import torch
from torch import Tensor

MINUS_INFINITY = {torch.float32: -0x800000, torch.float16: -0x400, torch.bfloat16: -0x80}


def as_bits(logits: Tensor) -> tuple[Tensor, int]:
    """A view of the same memory, and the value that -inf has in it."""
    view = logits.detach().view(torch.int32 if logits.dtype == torch.float32 else torch.int16)
    return view, MINUS_INFINITY[logits.dtype]
