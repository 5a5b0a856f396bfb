"""The tree path: each node runs once, as one token, against one copy of its prompt."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from gen_plugins.beam.passes import Pass
from gen_plugins.beam.slots import Slots
from gen_plugins.beam.state import Places
from gen_plugins.hf.padding import is_padded_on
from gen_plugins.hf.prompts import Prompts
from gen_plugins.hf.tree_attention import NotATree, TreeLayer, TreePass
from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Array

_KNOWN_LAYERS = {"full_attention", "sliding_attention", "moe", "mlp"}


def model_obstacle(model: Any) -> str | None:
    """What rules the tree out, as far as the model's config shows."""
    config = model.config.get_text_config(decoder=True)
    kinds = getattr(config, "layer_types", None)
    if kinds is None and getattr(config, "attention_chunk_size", None):
        kinds = ["chunked_attention"]
    if unknown := sorted(set(kinds or ()) - _KNOWN_LAYERS):
        return f"it has layers of the kind {unknown[0]}"
    return "it is in training mode" if model.training else None


def input_obstacle(prompts: Prompts) -> str | None:
    """What rules the tree out for these prompts, whatever the model can do."""
    if prompts.cache is None or not prompts.kwargs.get("use_cache"):
        return "it runs without a cache"
    if getattr(prompts.cache, "_is_user_defined", False):
        return "the caller brought a cache"
    if prompts.copies > 1:
        return "generate has repeated its images for each beam, which search avoids"
    if prompts.seq2seq and (mask := prompts.kwargs.get("attention_mask")) is not None:
        fits = mask.shape == prompts.kwargs["encoder_outputs"][0].shape[:2]
        if not mask.all() and not (fits and is_padded_on("right", mask)):
            return "its encoder's mask is not plain padding on the right"
    return None


class TreePath:
    """The prompts must be padded on the left."""

    # Only the check of a model sets this, to see whether it takes positions from its cache.
    misreported_length = 0

    def __init__(self, prompts: Prompts, most_rows: int) -> None:
        self._prompts, self._most_rows, self._slots = prompts, most_rows, Slots()
        self._ranges: Array
        self._encoder_ranges: Array | None = None
        self._encoder_keys: set[int] = set()

    def logits(self, model: Any, ran: Pass) -> Iterator[tuple[Pass, Tensor]]:
        if not ran.places.depths[0]:
            logits = self._start(model)
            yield ran, logits[send(ran.places.prompts, logits.device)]
            return
        paths = self._slots.assign(ran.places)
        for rows, part in ran.chunks(self._most_rows):
            tree = TreePass(
                part.places, paths[rows], self._slots.count, self._ranges, self._encoder_ranges
            )
            tree.encoder_keys = self._encoder_keys
            tree.seen_length += self.misreported_length
            with tree.running():
                logits = model(**self._inputs(model, part.places), return_dict=True).logits
            yield part, logits[:, -1]
            del logits

    def _start(self, model: Any) -> Tensor:
        padding = self._prompts.mask.shape[1] - self._prompts.lengths()
        logits, self._prompts = self._prompts.prefill(model)
        cache = self._prompts.cache
        if type(cache) is EncoderDecoderCache:
            self._read_encoder(cache.cross_attention_cache)
            cache = cache.self_attention_cache
        if type(cache) is not DynamicCache:
            raise NotATree(f"its cache is a {type(cache).__name__}")
        lengths = set()
        for number, layer in enumerate(cache.layers):
            if type(layer).__name__ == "DummyLayer":  # Of a layer with no keys of its own.
                continue
            if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
                raise NotATree(f"its cache has a {type(layer).__name__}")
            if length := layer.get_seq_length():
                lengths.add(length)
                cache.layers[number] = TreeLayer(layer)
        if len(lengths) != 1:
            raise NotATree("its layers do not all hold the prompt")
        self._ranges = np.column_stack([padding, np.full(len(padding), lengths.pop())])
        return logits

    def _read_encoder(self, cache: Any) -> None:
        layers = [
            layer
            for layer in cache.layers
            if isinstance(layer, CacheLayerMixin) and layer.get_seq_length()
        ]
        self._encoder_keys = {id(layer.keys) for layer in layers}
        ends = np.full(len(self._prompts), layers[0].keys.shape[2] if layers else 0)
        if (mask := self._prompts.kwargs.get("attention_mask")) is not None:
            ends -= (mask == 0).sum(1).cpu().numpy()
        self._encoder_ranges = np.column_stack([np.zeros_like(ends), ends])

    def _inputs(self, model: Any, places: Places) -> dict[str, Any]:
        """A row of one token for each node. The model's own preparation still has its say."""
        prompts, device = self._prompts, self._prompts.input_ids.device
        owners, depths, tokens = send(
            np.stack([places.prompts, places.depths, places.tokens]), device
        )
        kwargs = {k: v for k, v in prompts.kwargs.items() if not k.endswith("attention_mask")}
        kwargs.pop("mm_encoder_outputs", None)
        for name in set(prompts.per_token) - {prompts.mask_name}:
            first = kwargs[name][..., -1:]  # What the first token after the prompt gets.
            first = first.expand(*first.shape[:-2], len(prompts), 1).index_select(-2, owners)
            kwargs[name] = first + depths[:, None] - 1 if "position" in name else first
        if prompts.seq2seq:  # Its keys and values are cached, so only its rows are counted.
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
