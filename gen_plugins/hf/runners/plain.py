"""The plain path, for any model: each beam is a row of the batch, with a cache of its own."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.errors import InputError
from gen_plugins.hf.inputs.prompts import Prompts
from gen_plugins.hf.runners.base import ModelRunner
from gen_plugins.hf.runners.beam_layer import BeamLayer, can_follow
from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Array


class PlainRunner(ModelRunner):
    """A batch must hold one level of each prompt: this runner cannot look ahead."""

    def __init__(self, model: Any, vocab_size: int | None, prompts: Prompts) -> None:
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
            input_ids,
            next_sequence_length=1 if rows.kwargs.get("use_cache") else None,
            **rows.kwargs,
        )
        outputs = head(**inputs, return_dict=True)
        self._rows = replace(rows, input_ids=input_ids).after(head, outputs)
        yield outputs.logits[:, -1]

    def _follow(self, parents: Tensor, prompts: Array) -> None:
        """Make each row a copy of its parent's. `prompts` says whose each new row is."""
        same_widths = np.array_equal(prompts, self._keys >> 32)
        shared = self._selector(parents, prompts, same_widths=same_widths)
        self._rows = self._rows.select(parents, shared)
        if (cache := self._rows.cache) is None:
            return
        if type(cache) is EncoderDecoderCache:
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
            if not can_follow(layer):
                layer.reorder_cache(parents)
                continue
            cache.layers[number] = layer if isinstance(layer, BeamLayer) else BeamLayer(layer)
            cache.layers[number].follow(parents, same_widths=same_widths)

    def _selector(
        self, parents: Tensor, prompts: Array, *, same_widths: bool
    ) -> Callable[[Tensor], Tensor]:
        """Selects rows of what the encoder made. Beams share it, so it is seldom copied."""
        if same_widths:
            return lambda tensor: tensor
        if prompts[0] == prompts[-1]:
            first = int(np.searchsorted(self._keys >> 32, prompts[0]))
            return lambda tensor: tensor[first : first + 1].expand(len(parents), *tensor.shape[1:])
        return lambda tensor: tensor.index_select(0, parents.to(tensor.device))
