"""What the runners of a transformers model have in common."""

from typing import Any

import torch

from gen_plugins.hf.runners.narrow_head import narrowed
from gen_plugins.runtime.columns import Columns
from gen_plugins.runtime.runner import Runner


class ModelRunner(Runner):
    """A model's output layer is part of its `forward`, so a head here is a view of the model."""

    shares_prompts = False  # Whether a prompt's beams share one copy of it.
    uses_cache = True

    def __init__(self, model: Any, vocab_size: int | None) -> None:
        self.model, self.vocab_size = model, vocab_size
        self.device, self.dtype = model.device, dtype_of(model)

    def output_layer(self, columns: Columns | None) -> Any:
        if columns is None or self.vocab_size is None:
            return self.model
        return narrowed(self.model, self.vocab_size, columns.on(self.device))


def dtype_of(model: Any) -> torch.dtype:
    """What the model computes in: its own dtype, unless autocast is on."""
    device = model.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return model.dtype
