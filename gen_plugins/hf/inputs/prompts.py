"""A batch of prompts as `generate` has prepared it for a decoding method."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from gen_plugins.errors import InputError
from gen_plugins.hf.model import text_config
from gen_plugins.rows.arrays import Array
from gen_plugins.trie.fit import as_eos_ids

# The inputs that have an entry for each token of a prompt, besides its ids and its mask.
PER_TOKEN = (
    "inputs_embeds",
    "position_ids",
    "token_type_ids",
    "mm_token_type_ids",
    "moe_mm_token_type_ids",
)
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True)
class PromptBatch:
    """The model's inputs. With an encoder, that has run, and the prompt is the decoder's."""

    input_ids: Tensor
    kwargs: dict[str, Any]
    config: Any  # The generation config.
    seq2seq: bool
    # `generate` repeats each prompt for its beams. We keep just one copy, unless a filled cache or
    # image features have been laid out for all of them.
    copies: int = 1
    adapters: Sequence[str] = ()  # Each prompt's, if the caller gave `adapter_names`.

    @staticmethod
    def of(
        model: Any, input_ids: Tensor, config: Any, kwargs: dict[str, Any], adapters: list[str]
    ) -> "PromptBatch":
        seq2seq, kwargs = bool(model.config.is_encoder_decoder), dict(kwargs)
        copies = max(config.num_beams, config.num_return_sequences)
        adapters = adapters[:: config.num_beams]  # PEFT has repeated them for the beams.
        if adapters and len(adapters) != (count := len(input_ids) // copies):
            raise InputError(f"there are {len(adapters)} adapter_names for {count} prompts")
        if not model._supports_default_dynamic_cache() or hasattr(model.base_model, "_setup_cache"):
            # As RWKV and RecurrentGemma, which keep a state that no cache can reorder.
            kwargs = _without_cache(kwargs)
        if model.config.model_type == "whisper":  # It is over audio frames, and Whisper ignores it.
            kwargs.pop("attention_mask", None)
        if input_ids.shape[1] == 1 and (token := _forced_bos(config)) is not None:
            forced = torch.full_like(input_ids, token)
            input_ids = torch.cat([input_ids, forced], 1)
            kwargs = model._update_model_kwargs_for_generation({}, kwargs, seq2seq)
        prompts = PromptBatch(input_ids, kwargs, config, seq2seq, copies)
        if copies > 1 and prompts.can_split:
            firsts = torch.arange(0, len(input_ids), copies, device=input_ids.device)
            prompts = replace(prompts.select(firsts), copies=1)
        return replace(prompts, adapters=adapters)

    def __len__(self) -> int:
        return len(self.input_ids) // self.copies

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        return () if self.config.eos_token_id is None else as_eos_ids(self.config.eos_token_id)

    @property
    def cache_name(self) -> str | None:
        return next((name for name in _CACHE_NAMES if self.kwargs.get(name) is not None), None)

    @property
    def cache(self) -> Any:
        return self.kwargs.get(self.cache_name or "")

    @property
    def mask_name(self) -> str:
        return "decoder_attention_mask" if self.seq2seq else "attention_mask"

    @property
    def per_token(self) -> list[str]:
        """The names of the inputs that have an entry for each token of the prompt."""
        names = (self.mask_name, *(("decoder_position_ids",) if self.seq2seq else PER_TOKEN))
        return [name for name in names if self.kwargs.get(name) is not None]

    @property
    def mask(self) -> Tensor:
        """[rows, length], 0 for padding."""
        if (mask := self.kwargs.get(self.mask_name)) is not None:
            return mask
        main = self.kwargs["inputs_embeds"] if "inputs_embeds" in self.per_token else self.input_ids
        return torch.ones(main.shape[:2], dtype=torch.long, device=main.device)

    @property
    def has_media(self) -> bool:
        """Whether the decoder is given images or the like, which its tokens stand for."""
        if self.kwargs.get("mm_encoder_outputs"):
            return True
        others = (v for name, v in self.kwargs.items() if name not in self.per_token)
        return not self.seq2seq and any(isinstance(v, Tensor) and v.ndim for v in others)

    @property
    def has_history(self) -> bool:
        """Whether the caller brought a filled cache."""
        try:
            return bool(self.cache and self.cache.get_seq_length())
        except ValueError:  # Older releases will not say for a cache with no attention layer.
            return False

    @property
    def can_split(self) -> bool:
        """Whether each input has a row for each prompt, so that some prompts can be taken out."""
        tensors = (
            v for k, v in self.kwargs.items() if isinstance(v, Tensor) and "position" not in k
        )
        by_row = all(len(tensor) == len(self.input_ids) for tensor in tensors if tensor.ndim)
        return by_row and not self.kwargs.get("mm_encoder_outputs") and not self.has_history

    def lengths(self) -> Array:
        return np.count_nonzero(self.mask[:: self.copies].cpu().numpy(), axis=1)

    def select(
        self, rows: Tensor, shared: Callable[[Tensor], Tensor] | None = None
    ) -> "PromptBatch":
        """Take these rows of every input but the cache. `shared` takes the encoder's."""

        def take(tensor: Tensor, axis: int = 0) -> Tensor:
            return tensor.index_select(axis, rows.to(tensor.device))

        kwargs = dict(self.kwargs)
        for name, value in kwargs.items():
            if name == "encoder_outputs" and value is not None:
                parts = {k: (shared or take)(v) for k, v in value.items() if isinstance(v, Tensor)}
                kwargs[name] = type(value)(**parts)
            elif isinstance(value, Tensor) and value.ndim:
                axis = int(name == "position_ids" and value.ndim == 3)
                if value.shape[axis] == len(self.input_ids):
                    kwargs[name] = take(value, axis)
                elif name == "position_ids":  # The same for every row.
                    kwargs[name] = value.narrow(axis, 0, 1)
        adapters = self.adapters and [self.adapters[row // self.copies] for row in rows.tolist()]
        return replace(self, input_ids=take(self.input_ids), kwargs=kwargs, adapters=adapters)

    def with_tokens(self, change: Callable[[Tensor], Tensor]) -> "PromptBatch":
        """Apply `change` to the ids and each input beside them, as [rows, length, ...]."""
        kwargs, mask = self.kwargs | {self.mask_name: self.mask}, self.mask
        for name in {*self.per_token, self.mask_name}:
            value = kwargs[name]
            in_planes = name == "position_ids" and value.ndim == 3
            value = value.movedim(0, -1) if in_planes else value
            value = change(value.expand(len(mask), *value.shape[1:]))
            kwargs[name] = value.movedim(-1, 0) if in_planes else value
        input_ids = change(self.input_ids) if self.input_ids.shape[1] else self.input_ids
        return replace(self, input_ids=input_ids, kwargs=kwargs)

    def padded_on_the_left(self) -> "PromptBatch":
        """The same prompts, with no more padding than the longest needs."""
        mask = self.mask
        return self.with_tokens(lambda batch: with_padding_on("left", batch, mask))

    def groups(self, model: Any, *, may_pad: bool) -> list[tuple[Array, "PromptBatch"]]:
        """The numbers and inputs of the prompts that can run together, padded on the left."""
        lengths, everyone = self.lengths(), np.arange(len(self))
        kinds = 0 * lengths if may_pad else lengths
        if self.adapters:
            kinds = kinds * len(self) + np.unique(self.adapters, return_inverse=True)[1]
        if (kinds == kinds[0]).all():
            if self.mask.all() or (may_pad and is_padded_on("left", self.mask)):
                return [(everyone, self)]
            if not self.has_history:
                return [(everyone, self.padded_on_the_left())]
        if not self.can_split:
            raise InputError(
                "this batch cannot be run with its padding or its adapters, and its cache or "
                "images keep it from being split. Pad it on the left, or run one prompt at a time"
            )
        groups = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
        return [
            (rows, self.select(torch.from_numpy(rows)).padded_on_the_left().with_new_cache(model))
            for rows in groups
        ]

    def with_new_cache(self, model: Any) -> "PromptBatch":
        """So that the same prompts can be run more than once."""
        if self.cache_name is None:
            return self
        config = text_config(model)
        cache = DynamicCache(config=config)
        if self.seq2seq:
            cache = EncoderDecoderCache(cache, DynamicCache(config=config))
        return replace(self, kwargs=self.kwargs | {self.cache_name: cache})

    def without_cache(self) -> "PromptBatch":
        config = copy(self.config)
        config.prefill_chunk_size = None  # Chunks need a cache.
        return replace(self, kwargs=_without_cache(self.kwargs), config=config)

    def followed_by(self, model: Any, tokens: Tensor) -> "PromptBatch":
        """tokens: [rows, count]."""
        prompts = self
        for _ in range(tokens.shape[1]):
            prompts = prompts.after(model, {})
        if "inputs_embeds" not in self.per_token:
            return replace(prompts, input_ids=torch.cat([self.input_ids, tokens], 1))
        embeds = torch.cat([self.kwargs["inputs_embeds"], model.get_input_embeddings()(tokens)], 1)
        return replace(prompts, kwargs=prompts.kwargs | {"inputs_embeds": embeds})

    def last_logits(self, model: Any, count: int) -> Tensor:
        """Run the prompts. Returns [rows, count, vocabulary]."""
        kept = {"logits_to_keep": count} if "logits_to_keep" in self.kwargs else {}
        # Nemotron-H and Falcon-H1 set that to 1 as they prepare their inputs, so it is set after.
        view, prepare = copy(model), model.prepare_inputs_for_generation
        view.prepare_inputs_for_generation = lambda *args, **kwargs: prepare(*args, **kwargs) | kept
        return view._prefill(self.input_ids, self.config, dict(self.kwargs)).logits[:, -count:]

    def prefill(self, model: Any) -> tuple[Tensor, "PromptBatch"]:
        """Run the prompts. Returns the logits after each row, and the inputs for the next token."""
        outputs = model._prefill(self.input_ids, self.config, kwargs := dict(self.kwargs))
        if not self.seq2seq:
            kwargs.pop("inputs_embeds", None)
        return outputs.logits[:, -1], replace(self, kwargs=kwargs).after(model, outputs)

    def after(self, model: Any, outputs: Any) -> "PromptBatch":
        """The next step's inputs: the cache of `outputs`, and one more mask entry and position."""
        kwargs = model._update_model_kwargs_for_generation(outputs, dict(self.kwargs), self.seq2seq)
        return replace(self, kwargs=kwargs)


def _without_cache(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in kwargs.items() if k not in _CACHE_NAMES} | {"use_cache": False}


def _forced_bos(config: Any) -> int | None:
    """The token that a generation config forces first. transformers also takes a list for it."""
    given = config.forced_bos_token_id
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple):
        return given
    if len(set(given)) != 1:
        raise InputError(
            f"forced_bos_token_id must be one token, for the item to follow, not {given!r:.60}"
        )
    return given[0]


def with_padding_on(side: str, batch: Tensor, mask: Tensor) -> Tensor:
    """Move the padding of [rows, length, ...] to one side, and drop columns that hold only that."""
    is_real, longest = (mask != 0).int(), int((mask != 0).sum(1).max())
    order = is_real.argsort(dim=1, stable=True, descending=side == "right").to(batch.device)
    order = order[:, -longest:] if side == "left" else order[:, :longest]
    return batch[torch.arange(len(batch), device=batch.device)[:, None], order]


def is_padded_on(side: str, mask: Tensor) -> bool:
    """Whether all of the padding, if any, is on that side."""
    steps = (mask != 0).int().diff(dim=1)
    return bool((steps >= 0 if side == "left" else steps <= 0).all())
