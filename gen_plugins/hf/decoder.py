"""Runs a transformers model over a set of rows that grows, shrinks and swaps parents."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from gen_plugins.errors import InputError
from gen_plugins.hf.beam_layer import BeamLayer, can_follow

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def _hides_its_state(model: Any) -> bool:
    """Whether it keeps state that no cache can reorder, as RWKV and RecurrentGemma do."""
    return not model._supports_default_dynamic_cache() or hasattr(model.base_model, "_setup_cache")


def _is_filled(cache: Any) -> bool:
    try:
        return bool(cache and cache.get_seq_length())
    except ValueError:  # transformers 5.20 will not say for a cache with no attention layer.
        return False


class Decoder:
    """Starts from what `generate` has prepared, which is each prompt `copies` times."""

    def __init__(
        self, model: Any, input_ids: Tensor, copies: int, config: Any, kwargs: dict[str, Any]
    ) -> None:
        self._model, self._config, self._kwargs = model, config, dict(kwargs)
        self._seq2seq = bool(model.config.is_encoder_decoder)
        if _hides_its_state(model):  # Slower, but exact.
            self._kwargs = {k: v for k, v in kwargs.items() if k not in _CACHE_NAMES}
            self._kwargs["use_cache"] = False
        # A cache that the caller brought keeps its own layers.
        self._given_cache = getattr(self._cache(), "_is_user_defined", False)
        self.input_ids = input_ids
        self.widths = [copies] * (len(input_ids) // copies)  # Rows per prompt.
        if config.forced_bos_token_id is not None and input_ids.shape[1] == 1:
            forced = torch.full_like(input_ids, config.forced_bos_token_id)
            self.input_ids = torch.cat([input_ids, forced], 1)
            self._absorb({})

    def start(self) -> Tensor:
        """Run each prompt once. Returns the next token's logits, a row per prompt."""
        prompts, device = len(self.widths), self.input_ids.device
        firsts = torch.arange(prompts, device=device) * self.widths[0]
        # A filled cache and image features are laid out for all the copies, in ways of their own.
        whole = bool(self._kwargs.get("mm_encoder_outputs")) or _is_filled(self._cache())
        if not whole:
            self._select(firsts, [1] * prompts, with_cache=False)
        logits = self._absorb(self._model._prefill(self.input_ids, self._config, self._kwargs))
        if not self._seq2seq and self._kwargs.get("use_cache"):
            self._kwargs.pop("inputs_embeds", None)
        if whole:
            self._select(firsts, [1] * prompts)
        return logits[firsts.to(logits.device)] if whole else logits

    def step(self, parents: Tensor, tokens: Tensor, widths: list[int]) -> Tensor:
        """Extend each of `parents` by its token. `widths` says how many belong to each prompt."""
        self._select(parents.to(self.input_ids.device), widths)
        self.input_ids = torch.cat([self.input_ids, tokens.to(self.input_ids.device)[:, None]], 1)
        inputs = self._model.prepare_inputs_for_generation(
            self.input_ids,
            next_sequence_length=1 if self._kwargs.get("use_cache") else None,
            **self._kwargs,
        )
        return self._absorb(self._model(**inputs, return_dict=True))

    def _absorb(self, outputs: Any) -> Any:
        self._kwargs = self._model._update_model_kwargs_for_generation(
            outputs, self._kwargs, is_encoder_decoder=self._seq2seq
        )
        return outputs.logits[:, -1] if outputs else None

    def _cache(self) -> Any:
        return next(
            (self._kwargs[n] for n in _CACHE_NAMES if self._kwargs.get(n) is not None), None
        )

    def _select(self, parents: Tensor, widths: list[int], *, with_cache: bool = True) -> None:
        rows, kwargs = len(self.input_ids), self._kwargs
        spread = self._spreader(parents, widths)
        for name, value in kwargs.items():
            if name == "encoder_outputs" and value is not None:
                tensors = {key: spread(v) for key, v in value.items() if isinstance(v, Tensor)}
                kwargs[name] = type(value)(**tensors)
            elif isinstance(value, Tensor) and value.ndim:
                axis = int(name == "position_ids" and value.ndim == 3)
                if value.shape[axis] == rows:
                    kwargs[name] = value.index_select(axis, parents.to(value.device))
                elif name == "position_ids":  # The same for every row.
                    kwargs[name] = value.narrow(axis, 0, 1)
        if with_cache and (cache := self._cache()) is not None:
            if type(cache) is EncoderDecoderCache:
                for layer in cache.cross_attention_cache.layers:
                    if layer.get_seq_length():
                        layer.keys, layer.values = spread(layer.keys), spread(layer.values)
                cache = cache.self_attention_cache
            self._reorder(cache, parents, same_widths=widths == self.widths)
        self.input_ids, self.widths = self.input_ids[parents], widths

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

    def _spreader(self, parents: Tensor, widths: list[int]) -> Callable[[Tensor], Tensor]:
        """Selects rows of what the encoder made. Beams share it, so it is seldom copied."""
        if widths == self.widths:
            return lambda tensor: tensor
        if max(widths) == len(parents):
            first = sum(self.widths[: widths.index(len(parents))])
            return lambda tensor: tensor[first : first + 1].expand(len(parents), *tensor.shape[1:])
        return lambda tensor: tensor.index_select(0, parents.to(tensor.device))
