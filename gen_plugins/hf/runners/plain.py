"""The plain path: each beam is a row of the batch, with a cache of its own."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.errors import InputError
from gen_plugins.hf.inputs.prompts import PromptBatch
from gen_plugins.hf.runners.base import ModelRunner
from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Array

_SPARE_POSITIONS = 4


class PlainRunner(ModelRunner):
    """A batch must hold one level of each prompt: this runner cannot look ahead."""

    def __init__(self, model: Any, vocab_size: int | None, prompts: PromptBatch) -> None:
        super().__init__(model, vocab_size)
        self._prompts = self._rows = prompts
        # A cache that the caller brought keeps its own layers.
        self._given_cache = getattr(prompts.cache, "_is_user_defined", False)
        self._keys: Array  # The key of the node that each row of the cache has reached.

    def run_prompts(self, roots: NodeBatch, head: Any) -> Iterator[Tensor]:
        prompts = self._prompts
        if self._rows is not prompts:  # A score in several parts starts again for each.
            prompts = prompts.with_new_cache(head)
        self._keys = np.repeat(np.arange(len(prompts)), prompts.copies) << 32
        logits, self._rows = prompts.prefill(head)
        yield logits[send(roots.prompts * prompts.copies, logits.device)]

    def run_nodes(self, nodes: NodeBatch, head: Any) -> Iterator[Tensor]:
        device = self._rows.input_ids.device
        self._follow(send(self._keys.searchsorted(nodes.parent_keys()), device), nodes.prompts)
        self._keys, rows = nodes.keys(), self._rows
        input_ids = torch.cat([rows.input_ids, send(nodes.tokens, device)[:, None]], 1)
        inputs = head.prepare_inputs_for_generation(
            input_ids, next_sequence_length=1, **rows.kwargs
        )
        outputs = head(**inputs, return_dict=True)
        self._rows = replace(rows, input_ids=input_ids).after(head, outputs)
        yield outputs.logits[:, -1]

    def _follow(self, parents: Tensor, prompts: Array) -> None:
        """Make each row a copy of its parent's. `prompts` says whose each new row is."""
        same_widths = np.array_equal(prompts, self._keys >> 32)
        shared = self._selector(parents, prompts, same_widths=same_widths)
        self._rows = self._rows.select(parents, shared)
        if type(cache := self._rows.cache) is EncoderDecoderCache:
            for layer in cache.cross_attention_cache.layers:
                if layer.get_seq_length():
                    layer.keys, layer.values = shared(layer.keys), shared(layer.values)
            cache = cache.self_attention_cache
        self._reorder(cache, parents, same_widths=same_widths)

    def _reorder(self, cache: Any, parents: Tensor, *, same_widths: bool) -> None:
        if not hasattr(cache, "reorder_cache"):
            raise InputError(f"beam search cannot reorder the rows of a {type(cache).__name__}")
        if type(cache) is not DynamicCache or self._given_cache:
            cache.reorder_cache(parents)
            return
        for number, layer in enumerate(cache.layers):
            if not _can_follow(layer):
                layer.reorder_cache(parents)
                continue
            cache.layers[number] = layer if isinstance(layer, BeamLayer) else BeamLayer(layer)
            cache.layers[number].follow(parents, same_widths=same_widths)

    def _selector(
        self, parents: Tensor, prompts: Array, *, same_widths: bool
    ) -> Callable[[Tensor], Tensor]:
        """Selects rows of the encoder's output. A prompt's beams share it, so few need a copy."""
        if same_widths:
            return lambda tensor: tensor
        if prompts[0] == prompts[-1]:
            first = int(np.searchsorted(self._keys >> 32, prompts[0]))
            return lambda tensor: tensor[first : first + 1].expand(len(parents), *tensor.shape[1:])
        return lambda tensor: tensor.index_select(0, parents.to(tensor.device))


class BeamLayer(DynamicLayer):
    """Takes over from a filled `DynamicLayer`.

    The stock layer copies all keys and values twice a step: to reorder them, and to append. But
    beams of one prompt differ only after it. So this one keeps room to append in place, and while
    each prompt keeps its number of rows, it reorders only what was generated.
    """

    keys: Tensor  # [rows, heads, positions, size], as are the values.
    values: Tensor

    def __init__(self, filled: DynamicLayer) -> None:
        self.__dict__.update(filled.__dict__)
        self._prompt_length = self.keys.shape[2]
        self._buffers = [self.keys, self.values]

    def follow(self, parents: Tensor, *, same_widths: bool) -> None:
        """Reorder the rows, and make room for one more position."""
        length, parents = self.keys.shape[2], parents.to(self.keys.device)
        for number, buffer in enumerate(self._buffers):
            if same_widths and length < buffer.shape[2]:
                generated = buffer[:, :, self._prompt_length : length]
                generated.copy_(generated[parents])
                continue
            _, heads, _, size = buffer.shape
            larger = buffer.new_empty(len(parents), heads, length + _SPARE_POSITIONS, size)
            old = buffer[:, :, :length]
            larger[:, :, :length] = old if len(old) == 1 else old[parents]
            self._buffers[number] = larger
        self._show(length)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        length = self.keys.shape[2]
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, length : length + 1] = new
        self._show(length + 1)
        return self.keys, self.values

    def _show(self, length: int) -> None:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)


def _can_follow(layer: Any) -> bool:
    """Whether a `BeamLayer` can take over. Windows and recurrent states reorder themselves."""
    if type(layer) is DynamicLayer:
        return bool(layer.get_seq_length()) and layer.keys.ndim == layer.values.ndim == 4
    return type(layer) is BeamLayer
