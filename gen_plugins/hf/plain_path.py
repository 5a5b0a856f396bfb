"""The plain path, for any model: each beam is a row of the batch, with a cache of its own."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from gen_plugins.beam.passes import Pass
from gen_plugins.errors import InputError
from gen_plugins.hf.beam_layer import BeamLayer, can_follow
from gen_plugins.hf.prompts import Prompts
from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Array


class PlainPath:
    """A pass must hold the live beams and nothing else: this path cannot look ahead."""

    def __init__(self, prompts: Prompts) -> None:
        self._prompts = self._rows = prompts
        # A cache that the caller brought keeps its own layers.
        self._given_cache = getattr(prompts.cache, "_is_user_defined", False)
        self._roots: Array = np.repeat(np.arange(len(prompts)), prompts.copies) << 32
        self._names = self._roots

    def logits(self, model: Any, ran: Pass) -> Iterator[tuple[Pass, Tensor]]:
        places, device = ran.places, self._rows.input_ids.device
        if not places.depths[0] and self._rows is not self._prompts:  # It starts again.
            self._rows, self._names = self._prompts.with_new_cache(model), self._roots
        parents = send(np.searchsorted(self._names, places.parent_names()), device)
        if not places.depths[0]:
            logits, self._rows = self._rows.prefill(model)
            yield ran, logits[parents.to(logits.device)]
            return
        self._follow(parents, places.prompts)
        self._names, rows = places.names(), self._rows
        input_ids = torch.cat([rows.input_ids, send(places.tokens, device)[:, None]], 1)
        inputs = model.prepare_inputs_for_generation(
            input_ids,
            next_sequence_length=1 if rows.kwargs.get("use_cache") else None,
            **rows.kwargs,
        )
        outputs = model(**inputs, return_dict=True)
        self._rows = replace(rows, input_ids=input_ids).after(model, outputs)
        yield ran, outputs.logits[:, -1]

    def _follow(self, parents: Tensor, prompts: Array) -> None:
        """Make each row a copy of its parent's. `prompts` says whose each new row is."""
        same_widths = np.array_equal(prompts, self._names >> 32)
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
            first = int(np.searchsorted(self._names >> 32, prompts[0]))
            return lambda tensor: tensor[first : first + 1].expand(len(parents), *tensor.shape[1:])
        return lambda tensor: tensor.index_select(0, parents.to(tensor.device))
