"""The denominator of a softmax, which turns logits into log-probabilities."""

import torch
from torch import Tensor

# How many logits are turned into float32 at a time: what a CPU's cache holds, or enough to keep a
# GPU busy.
_CHUNK_ON_CPU, _CHUNK_ON_DEVICE = 1 << 17, 1 << 24


def log_totals(logits: Tensor, columns: Tensor | None = None) -> Tensor:
    """float32 [rows]: the log-sum-exp of each row, or of its `columns`, a chunk at a time."""
    if logits.requires_grad:  # The way below has a wrong gradient where rounding makes a tie.
        return (logits if columns is None else logits.index_select(1, columns)).float().logsumexp(1)
    chunk = _CHUNK_ON_CPU if logits.is_cpu else _CHUNK_ON_DEVICE
    totals = []
    for part in logits.split(max(chunk // logits.shape[1], 1)):
        part = part if columns is None else part.index_select(1, columns)
        # One fused kernel, where `logsumexp` is five.
        totals.append(part.amax(1).float() - part.log_softmax(1, dtype=torch.float32).amax(1))
    return torch.cat(totals)
