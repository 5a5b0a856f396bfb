"""Takes the padding off a batch, and puts it back on the side that a model needs."""

from collections.abc import Sequence

import torch
from torch import Tensor

# The inputs that have an entry for each token of a prompt, besides its ids and its mask.
PER_TOKEN = (
    "inputs_embeds",
    "position_ids",
    "token_type_ids",
    "mm_token_type_ids",
    "moe_mm_token_type_ids",
)


def unpadded(batch: Tensor, mask: Tensor) -> list[Tensor]:
    """batch: [rows, length, ...]. mask: [rows, length], 0 for padding."""
    real = mask.to(batch.device) != 0
    return list(batch[real].split(real.sum(1).tolist()))


def padded(rows: Sequence[Tensor], side: str) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_side=side)


def is_padded_on(side: str, mask: Tensor) -> bool:
    """Whether all of the padding, if any, is on that side."""
    steps = (mask != 0).int().diff(dim=1)
    return bool((steps >= 0 if side == "left" else steps <= 0).all())
