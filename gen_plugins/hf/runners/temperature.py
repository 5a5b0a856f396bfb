"""Llama 4's layers without rotary positions scale a query by the length of the cache.

The scale first changes at `floor_scale` tokens, 8,192 by default, so no self-check would show it.
"""

from typing import Any

import torch
from torch import Tensor


def has_temperature(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(decoder=True), "attn_temperature_tuning", 0))


def changes_temperature(model: Any, positions: int) -> bool:
    """Whether the scale changes within so many positions, padding included."""
    config = model.config.get_text_config(decoder=True)
    return has_temperature(model) and positions >= config.floor_scale


def tempered(module: Any, queries: Tensor, depths: Tensor, length: int, seen: int) -> Tensor:
    """Give each node the scale of its own position, where the model gave all that of `seen`.

    Args:
        module: The attention layer.
        queries: [nodes, heads, head size].
        depths: [nodes], beneath prompts of `length` tokens.
    """
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return queries
    counts = torch.nn.functional.pad(depths + length, (0, 1), value=seen + 1)
    scales = (counts / module.floor_scale).floor().log1p() * module.attn_scale + 1
    return (queries * (scales[:-1] / scales[-1])[:, None, None]).to(queries.dtype)
