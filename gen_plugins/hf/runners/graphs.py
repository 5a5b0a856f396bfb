"""Gives a transformers model what a graph needs: a cache whose addresses never change.

A graph holds the model's decoder. The output layer runs after it, without one.
"""

import threading
import warnings
import weakref
from copy import copy
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gen_plugins.hf.inputs.prompts import PromptBatch
from gen_plugins.hf.layers.attention import TreeLayer, TreePass
from gen_plugins.hf.layers.kinds import is_plain_attention
from gen_plugins.hf.runners.base import shallow_copy
from gen_plugins.runtime import graphs
from gen_plugins.runtime.graphs import Graphs, NoGraph
from gen_plugins.runtime.noise import Noise
from gen_plugins.runtime.tree import Inputs, MicroBatch, PromptLayout, TreeRunner

MOST_ROWS = 4096  # In one call of the model.
# The sizes of the fixed cache, which stays with the model. A larger search runs without graphs.
_FEWEST_TOKENS = _FEWEST_SLOTS = 2048
_MOST_TOKENS = _MOST_SLOTS = 16_384
_PLAIN_INPUTS = {"attention_mask", "position_ids"}


def why_no_graphs(model: Any, prompts: PromptBatch) -> str | None:
    if not graphs.are_wanted(model.device):
        return "GEN_PLUGINS_ENABLE does not name it, or the model is not on a CUDA device"
    if not is_plain_attention(model):
        return "some of its layers are not plain attention"
    if prompts.seq2seq or prompts.has_media or set(prompts.per_token) != _PLAIN_INPUTS:
        return "it has inputs besides tokens and their positions"
    if prompts.kwargs["position_ids"].ndim != 2:
        return "its positions have several planes"
    if hasattr(model, "peft_config") or len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return "it has adapters or several devices, whose switches a graph would not see"
    return None


class GraphedDecoder:
    """A model's graphs, with the fixed cache that they read. One search uses it at a time.

    The prompts of a search lie end to end in one block of that cache.
    """

    def __init__(
        self, model: Any, prompts: PromptBatch, noise: Noise, tokens: int, slots: int
    ) -> None:
        self.tokens, self.slots, self.weights = tokens, slots, _addresses(model)
        self.slots_wanted, self.is_broken, self.borrower = slots, False, lambda: None
        self._decoder, self._cache_name = model.base_model, prompts.cache_name or ""
        self.cache = copy(cache := prompts.cache)
        with torch.inference_mode(False):  # It outlives the call, which may be in that mode.
            self.cache.layers = [
                layer.fixed(tokens, slots) if isinstance(layer, TreeLayer) else layer
                for layer in cache.layers
            ]
        self._graphs = Graphs(self._forward, graphs.shapes_up_to(MOST_ROWS), model.device, noise)
        self._output_type: Any = None

    def take_in(self, cache: Any, layout: PromptLayout) -> PromptLayout:
        """Copy the prompts into the fixed cache, and return where they then are."""
        count, length = len(layout.rows), int(layout.ranges[0, 1])
        for fixed, layer in zip(self.cache.layers, cache.layers, strict=True):
            if isinstance(layer, TreeLayer):
                for flat, held in (fixed.keys, layer.keys), (fixed.values, layer.values):
                    rows = flat[0, :, : count * length].unflatten(1, (count, length))
                    rows[:, :, length - held.shape[2] :] = held.transpose(0, 1)
        return layout._replace(ranges=layout.ranges + length * np.arange(count)[:, None])

    def logits(self, batch: MicroBatch, slots: int, head: Any) -> Tensor | None:
        """[nodes, tokens], or None if the batch must run without a graph."""
        self.slots_wanted = min(max(self.slots_wanted, slots), _MOST_SLOTS)
        if self.is_broken or slots > self.slots or not (shape := self._graphs.shape_for(batch)):
            return None
        try:
            hidden = self._graphs.run(shape, batch)
        except NoGraph as error:
            self.is_broken = True
            self.close()
            warnings.warn(f"The search runs without graphs, as {error}", RuntimeWarning, 2)
            return None
        # The model's own `forward` runs, on a decoder that has its answer ready.
        view, decoder = shallow_copy(head), shallow_copy(self._decoder)
        decoder.forward = lambda *_, **__: self._output_type(last_hidden_state=hidden)
        view._modules[head.base_model_prefix] = decoder
        return view(inputs_embeds=hidden, return_dict=True).logits[:, -1]

    def close(self) -> None:
        """Free the graphs and the cache now. They are in a reference cycle with this object."""
        del self._graphs, self.cache

    def _forward(self, inputs: Inputs) -> Tensor:
        with TreePass(lambda *_: inputs.tree, self.slots, seen_length=1).running():
            outputs = self._decoder(
                input_ids=inputs.tokens.long()[:, None],
                position_ids=inputs.positions.long()[:, None],
                use_cache=True,
                **{self._cache_name: self.cache},
            )
        self._output_type = type(outputs)
        return outputs.last_hidden_state


_decoders: weakref.WeakKeyDictionary[Any, GraphedDecoder] = weakref.WeakKeyDictionary()
_borrowing = threading.Lock()


def borrow(
    model: Any, prompts: PromptBatch, tokens: int, borrower: TreeRunner
) -> GraphedDecoder | None:
    """The model's decoder, for as long as `borrower` lives. None if it is busy or too small.

    It is made anew, and so are its graphs, when its cache is too small or a weight has moved.
    """
    with _borrowing:
        known = _decoders.get(model)
        if tokens > _MOST_TOKENS or (known and (known.is_broken or known.borrower() is not None)):
            return None
        slots = known.slots_wanted if known else _FEWEST_SLOTS
        is_too_small = known is None or tokens > known.tokens or slots > known.slots
        if known is None or is_too_small or known.weights != _addresses(model):
            tokens = max(tokens, known.tokens if known else _FEWEST_TOKENS)
            sizes = (1 << (size - 1).bit_length() for size in (tokens, slots))
            if _decoders.pop(model, None) and known:
                known.close()
            try:
                known = _decoders[model] = GraphedDecoder(model, prompts, borrower.noise, *sizes)
            except torch.OutOfMemoryError:
                return None
        known.borrower = weakref.ref(borrower)  # type: ignore[assignment]
        return known


def _addresses(model: Any) -> list[int]:
    """A graph sees weights that change in place, and none that are replaced."""
    return [tensor.data_ptr() for tensor in chain(model.parameters(), model.buffers())]
