"""Gives each row of a micro-batch its prompt's LoRA adapter, without waiting for the device.

vLLM sorts the rows by adapter on the device, and reads the result back. We know the rows on the
host, so while we set them, that function is given a copy on the host to sort.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gen_plugins.rows.arrays import Array
from gen_plugins.vllm.compat import get_num_active_loras_for_dispatch
from gen_plugins.vllm.compat.hooks import Original

_on_host: ContextVar[Tensor | None] = ContextVar("adapter_of_each_row", default=None)


def prepare_tensors(
    original: Original, meta: Any, token_lora_mapping: Tensor, *args: Any, **kwargs: Any
) -> None:
    if (rows := _on_host.get()) is not None:
        token_lora_mapping = rows[: len(token_lora_mapping)].to(token_lora_mapping.dtype)
    original(meta, token_lora_mapping, *args, **kwargs)


class Adapters:
    """The adapters of some requests, which are at these `rows` of the model runner's tables."""

    def __init__(self, runner: Any, request_ids: Sequence[str], rows: Array) -> None:
        self._runner, self._request_ids = runner, list(request_ids)
        self.ids = runner.lora_state.lora_ids[rows] if runner.lora_config else np.zeros_like(rows)

    @property
    def active_count(self) -> int:
        """How many adapters vLLM counts as active, to pick a graph by."""
        runner, names = self._runner, self._request_ids
        if not runner.lora_config:
            return 0
        return get_num_active_loras_for_dispatch(
            runner.lora_config, runner.lora_state, names, False
        )

    def use(self, prompts: Array) -> None:
        """Set the rows of the next call of the model, or of its output layer."""
        runner = self._runner
        if not runner.lora_config:
            return
        # Their prompts have just run, so the adapters are loaded, and stay where they are.
        loaded = runner.lora_manager._adapter_manager.lora_index_to_id
        places = np.array([loaded.index(own) if own else -1 for own in self.ids.tolist()])
        rows = tuple(self.ids[prompts].tolist())
        active = runner.lora_state.get_activate_loras(self._request_ids)
        previous = _on_host.set(torch.from_numpy(places[prompts]))
        try:
            runner._set_active_loras(rows[: runner.max_num_reqs], rows, active)
        finally:
            _on_host.reset(previous)
