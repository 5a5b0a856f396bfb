"""The tree path: each node runs once, as one token, against one copy of its prompt."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import EncoderDecoderCache
from transformers.cache_utils import CacheLayerMixin

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.beam.passes import LookAhead
from gen_plugins.errors import InputError
from gen_plugins.hf.inputs.prompts import PromptBatch, is_padded_on
from gen_plugins.hf.layers.attention import Seams, TreeLayer, TreePass
from gen_plugins.hf.layers.kinds import has_temperature, take_over
from gen_plugins.hf.runners import graphs
from gen_plugins.hf.runners.base import ModelRunner
from gen_plugins.kernels.attention.inputs import Tree
from gen_plugins.kernels.device import fetch, send
from gen_plugins.rows.arrays import Array
from gen_plugins.runtime import budget
from gen_plugins.runtime.columns import Columns
from gen_plugins.runtime.graphs import MOST_PROMPTS
from gen_plugins.runtime.self_check import Unsupported
from gen_plugins.runtime.tree import MicroBatch, PromptLayout, TreeRunner


def why_inputs_miss_the_tree(prompts: PromptBatch) -> str | None:
    """What rules the tree out for these prompts, whatever the model can do."""
    if prompts.cache is None:
        return "it runs without a cache"
    if getattr(prompts.cache, "_is_user_defined", False):
        return "the caller brought a cache"
    if prompts.copies > 1:
        return "generate has repeated its images for each beam, which search avoids"
    if prompts.seq2seq and (mask := prompts.kwargs.get("attention_mask")) is not None:
        fits = mask.shape == prompts.kwargs["encoder_outputs"][0].shape[:2]
        if not (fits and is_padded_on("right", mask)):
            return "its encoder's mask is not plain padding on the right"
    return None


class TreeModelRunner(ModelRunner, TreeRunner):
    """The prompts must be padded on the left."""

    # Only the self-check sets these, to see where a model takes its positions from.
    misreported_length = misplaced = 0

    def __init__(
        self,
        model: Any,
        vocab_size: int | None,
        prompts: PromptBatch,
        *,
        keeps: Array | None = None,
        looks_ahead: bool = False,
        with_graphs: bool = False,
        weight_bytes: int = 0,
    ) -> None:
        ModelRunner.__init__(self, model, vocab_size)
        TreeRunner.__init__(self, keeps)
        self.look_ahead = LookAhead.on(self.device.type) if looks_ahead else None
        self._prompts, self._width = prompts, vocab_size or 1
        self._with_graphs = with_graphs and len(prompts) <= MOST_PROMPTS
        self._with_graphs &= self.dtype == model.dtype  # A graph would not see autocast end.
        self._graphed: graphs.GraphedDecoder | None = None
        self._has_temperature = has_temperature(model)
        self._prompt_length = 0  # As the cache counts it.
        self._encoder_ranges: Array
        self._encoder_keys: set[int] = set()
        self._seams: Seams = {}
        self._room_for_logits = self.working_bytes
        if self.device.type == "cpu":
            self._room_for_logits = budget.room_for_logits_on_cpu(self.working_bytes, weight_bytes)

    def output_layer(self, columns: Columns | None) -> Any:
        self._width = len(columns) if columns else self.vocab_size or 1
        return super().output_layer(columns)

    def most_rows(self, head: Any) -> int:
        return min(budget.rows_of_logits(self._room_for_logits, self._width), graphs.MOST_ROWS)

    def run_prompts(self, roots: NodeBatch, head: Any) -> Iterator[Tensor]:
        count, padding = len(self._prompts), self._prompts.mask.shape[1] - self._prompts.lengths()
        positions = np.zeros(count, np.int64)  # Without a graph, they are worked out on the device.
        if self._with_graphs:
            positions += fetch(self._prompts.kwargs["position_ids"][:, -1]) + 1
        logits, self._prompts = self._prompts.prefill(head)
        self._take_over_the_cache()
        ranges = np.column_stack([padding, np.full(count, self._prompt_length)])
        self.layout = PromptLayout(np.arange(count), ranges, positions)
        if self._with_graphs:
            self._move_to_the_fixed_cache()
        yield logits[send(roots.prompts, logits.device)]

    def forward(self, batch: MicroBatch, head: Any) -> Iterator[Tensor]:
        logits = self._graphed.logits(batch, self.slots.count, head) if self._graphed else None
        if logits is not None:
            yield logits
            return
        nodes = batch.nodes

        @cache  # A model may span several devices.
        def tree_on(device: torch.device, is_cross: bool) -> Tree:
            ranges = self._encoder_ranges if is_cross else batch.layout.ranges
            paths = batch.paths[:, :0] if is_cross else batch.paths
            return Tree.of(nodes.prompts, ranges, paths, nodes.depths, device)

        length = self._prompt_length + batch.paths.shape[1] - 1
        if self._has_temperature:  # The model then scales by 1, and `_tempered` sets the scale.
            length = 1
        length += self.misreported_length
        with TreePass(tree_on, self.slots.count, length, self._encoder_keys, self._seams).running():
            logits = head(**self._inputs(head, nodes), return_dict=True).logits
        yield logits[:, -1]

    def _take_over_the_cache(self) -> None:
        cache = self._prompts.cache
        if type(cache) is EncoderDecoderCache:
            self._read_encoder(cache.cross_attention_cache)
            cache = cache.self_attention_cache
        self._seams = take_over(self.model, cache)
        lengths = {layer.prompt_length for layer in cache.layers if isinstance(layer, TreeLayer)}
        if self._seams and not lengths:  # It has no attention at all.
            lengths = {self._prompts.mask.shape[1] - 1}
        if len(lengths) != 1:
            raise Unsupported("its layers do not all hold the prompt")
        self._prompt_length = lengths.pop()

    def _move_to_the_fixed_cache(self) -> None:
        prompts = self._prompts
        self._graphed = graphs.borrow(self.model, prompts, len(prompts) * self._prompt_length, self)
        if self._graphed is not None:
            self.layout = self._graphed.take_in(prompts.cache, self.layout)
            kwargs = prompts.kwargs | {prompts.cache_name or "": self._graphed.cache}
            self._prompts = replace(prompts, kwargs=kwargs)

    def _read_encoder(self, cache: Any) -> None:
        layers = [
            layer
            for layer in cache.layers
            if isinstance(layer, CacheLayerMixin) and layer.get_seq_length()
        ]
        self._encoder_keys = {id(layer.keys) for layer in layers}
        ends = np.full(len(self._prompts), layers[0].keys.shape[2] if layers else 0)
        if (mask := self._prompts.kwargs.get("attention_mask")) is not None:
            if not is_padded_on("right", mask):
                raise InputError("the encoder's attention_mask must have its padding on the right")
            ends -= (mask == 0).sum(1).cpu().numpy()
        self._encoder_ranges = np.column_stack([np.zeros_like(ends), ends])

    def _inputs(self, model: Any, nodes: NodeBatch) -> dict[str, Any]:
        """A row of one token for each node, as the model's own method prepares it."""
        prompts, device = self._prompts, self._prompts.input_ids.device
        table = np.stack([nodes.prompts, nodes.depths - 1 + self.misplaced, nodes.tokens])
        owners, steps, tokens = send(table, device)
        kwargs = {k: v for k, v in prompts.kwargs.items() if not k.endswith("attention_mask")}
        kwargs.pop("mm_encoder_outputs", None)
        for name in set(prompts.per_token) - {prompts.mask_name}:
            first = kwargs[name][..., -1:]  # What the first token after the prompt gets.
            first = first.expand(*first.shape[:-2], len(prompts), 1).index_select(-2, owners)
            kwargs[name] = first + steps[:, None] if "position" in name else first
        if prompts.seq2seq:  # The encoder's keys and values are cached, so a stand-in will do.
            encoded = kwargs["encoder_outputs"]
            stand_in = encoded[0][:1, :1].expand(len(tokens), -1, -1)
            kwargs["encoder_outputs"] = type(encoded)(**{next(iter(encoded.keys())): stand_in})
        inputs = model.prepare_inputs_for_generation(
            tokens[:, None], next_sequence_length=1, **kwargs
        )
        for name, value in inputs.items():
            is_given = isinstance(value, Tensor) and value is prompts.kwargs.get(name)
            if is_given and value.shape[:1] == (len(prompts),):
                inputs[name] = value[owners.to(value.device)]
        return inputs
