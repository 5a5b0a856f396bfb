"""What a caller gives `search` or `score` for the model: checked once, and cut into batches."""

import inspect
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.modeling_outputs import BaseModelOutput

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.hf.inputs.prompts import PER_TOKEN
from gen_plugins.hf.inputs.texts import encoded
from gen_plugins.hf.model import unwrapped
from gen_plugins.rows.arrays import Array, Ragged, starts_of
from gen_plugins.runtime.calls import as_bytes

# The fields of a generation config that `search` takes from its caller. It reads no others.
_FIELDS = ("decoder_start_token_id", "eos_token_id", "forced_bos_token_id", "use_cache")
_NOT_INPUTS = frozenset(
    """
    assistant_model cache cache_params custom_generate generation_config labels logits_processor
    past_key_values prefix_allowed_tokens_fn stopping_criteria streamer synced_gpus
    """.split()
)
_FOR_ALL_PROMPTS = ("prompt_ids", *_FIELDS)
_ENCODER_POSITIONS = 1024  # A guess, used only to size waves, where an encoder is given no tokens.


class ModelInputs:
    """The prompts of one call. Nothing is copied until a batch is gathered from them."""

    def __init__(self, caller: str, model: Any, given: dict[str, Any], tokenizer: Any) -> None:
        given = given | {"input_ids": encoded(given["input_ids"], tokenizer)}
        others = {name: value for name, value in given.items() if value is not None}
        _check_names(caller, unwrapped(model), others.keys() - {"input_ids", "attention_mask"})
        self.model = model
        # An encoder's output takes the place of its input, and is batched in the same way.
        if (output := others.pop("encoder_outputs", None)) is not None:
            others["encoder_outputs"] = output if isinstance(output, Tensor) else output[0]
        mains = {"input_ids", "inputs_embeds"}
        if model.main_input_name == "input_ids":
            mains.add("encoder_outputs")
        self.use_cache = others.pop("use_cache", model.generation_config.use_cache) is not False
        # Each input that has an entry for each token, as [tokens of all prompts, ...].
        self._flat: dict[str, Tensor] = {}
        self.has_tokens = bool(others.keys() & mains)
        if self.has_tokens:
            self._places = self._take_rows(others, {*mains, "attention_mask", *PER_TOKEN})
        self._others = others = {name: _as_tensor(name, value) for name, value in others.items()}
        self.lengths = self._places.lengths if self.has_tokens else self._encoder_lengths(caller)
        self._per_prompt = [name for name in others if self._is_per_prompt(name)]
        tensors = {name for name, value in others.items() if isinstance(value, Tensor)}
        self._media = sorted(tensors - set(_FOR_ALL_PROMPTS))
        # Patches of images may be joined in one tensor, in a way that only the model knows.
        self.can_split = set(self._media) <= set(self._per_prompt)
        self.kind = frozenset((*self._flat, *others))
        if "input_ids" in self._flat:
            self._read_ids(self._flat["input_ids"].numpy()[self._places.values])
        self._check_audio()
        self._check_adapters()

    def __len__(self) -> int:
        return len(self.lengths)

    def content(self, number: int) -> tuple[list[int], Iterator[bytes]]:
        """What sets a prompt apart: its token ids, and the bytes of its other inputs."""
        places = self._places.take(np.array([number])).values if self.has_tokens else None
        own = {name: flat[places] for name, flat in self._flat.items()}
        media = [own[name] for name in sorted(own) if own[name].is_floating_point()]
        for name in self._media:
            if "mask" not in name:
                media += [self._others[name][number] if self.can_split else torch.tensor([number])]
        return own["input_ids"].tolist() if "input_ids" in own else [], map(as_bytes, media)

    def batch(self, numbers: Array, *, last_tokens: int | None = None) -> dict[str, Any]:
        """Arguments for `generate`. Prompts that cannot be split must all be taken."""
        inputs = dict(self._others)
        if self.has_tokens:
            inputs |= self._padded(numbers, None if self._media else last_tokens)
        for name in self._per_prompt if self.can_split else ():
            own = inputs[name]
            inputs[name] = own[numbers] if isinstance(own, Tensor) else [own[n] for n in numbers]
        device, dtype = self.model.device, self.model.dtype
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                inputs[name] = value.to(device, dtype if value.is_floating_point() else None)
        if "encoder_outputs" in inputs:
            inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=inputs["encoder_outputs"])
        return inputs

    def _padded(self, numbers: Array, last_tokens: int | None) -> dict[str, Tensor]:
        """An encoder's rows are padded on the right, and a decoder's on the left."""
        lengths = self.lengths[numbers, None].clip(max=last_tokens or self.lengths[numbers].max())
        columns = np.arange(width := lengths.max()) + 0 * lengths
        if not self.model.config.is_encoder_decoder:
            columns -= width - lengths
        is_real = (columns >= 0) & (columns < lengths)
        firsts = self._places.starts[numbers + 1, None] - lengths
        places = torch.from_numpy(self._places.values[firsts + columns * is_real])
        padded = {"attention_mask": torch.from_numpy(is_real).long()}
        for name, flat in self._flat.items():
            padded[name] = flat[places]
            padded[name][torch.from_numpy(~is_real)] = 0
        return padded

    def _take_rows(self, others: dict[str, Any], per_token: set[str]) -> Ragged:
        """Move the inputs for each token to `_flat`. Returns where each prompt's are in there."""
        names, lengths = sorted(others.keys() & per_token), []
        for name in names:
            self._flat[name], own = _joined(name, others.pop(name))
            lengths.append(own)
        if not all(np.array_equal(own, lengths[0]) for own in lengths):
            raise InputError(f"{' and '.join(names)} must have the same lengths")
        places = Ragged(np.arange(lengths[0].sum()), starts_of(lengths[0]))
        mask = self._flat.pop("attention_mask", None)
        return places if mask is None else places.where((mask != 0).numpy())

    def _read_ids(self, ids: Array) -> None:
        size = getattr(self.model.get_input_embeddings(), "num_embeddings", None)
        # The placeholder of an image may be beyond the embeddings.
        is_outside = (ids < 0) | (ids >= (size if size and not self._media else np.inf))
        if is_outside.any():
            number = self._places.row_at(int(is_outside.argmax()))
            raise InputError(f"prompt {number} holds a token id outside the model's vocabulary")
        image = getattr(self.model.config, "image_token_id", None)
        if image is not None and "pixel_values" in self._per_prompt:
            # As many images as prompts may still mean two in one prompt, and none in another.
            self.can_split &= bool(self._places.where(ids == image).lengths.all())

    def _encoder_lengths(self, caller: str) -> Array:
        name = self.model.main_input_name
        main = self._others.get("encoder_outputs", self._others.get(name))
        if not isinstance(main, Tensor):
            raise InputTypeError(f"{caller} needs the model's input, {name}")
        positions = getattr(self.model.config, "max_source_positions", _ENCODER_POSITIONS)
        return np.full(len(main), positions)

    def _is_per_prompt(self, name: str) -> bool:
        value = self._others[name]
        is_batch = isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim > 0)
        return is_batch and len(value) == len(self) and name not in _FOR_ALL_PROMPTS

    def _check_adapters(self) -> None:
        if (names := self._others.get("adapter_names")) is None:
            return
        if "adapter_names" not in self._per_prompt:
            raise InputError(f"adapter_names must be a list of {len(self)}, one for each prompt")
        known = getattr(self.model, "peft_config", {})
        if not known or any(name != "__base__" and name not in list(known) for name in names):
            raise InputError(f"adapter_names has {names!r:.60}, and the model has {list(known)}")

    def _check_audio(self) -> None:
        features, config = self._others.get("input_features"), self.model.config
        if features is not None and config.model_type == "whisper":
            frames = 2 * config.max_source_positions
            if features.shape[-1] > frames:
                raise InputError(
                    f"input_features has {features.shape[-1]:,} frames, and Whisper reads "
                    f"{frames:,} at a time. Cut the audio into parts"
                )


def _as_tensor(name: str, value: Any) -> Any:
    """Arrays and lists of ids become tensors. Options such as Whisper's `language` stay."""
    is_ids = name.endswith(("_ids", "_mask")) and isinstance(value, list | tuple)
    if not (is_ids or hasattr(value, "__array__")):
        return value
    try:
        return torch.as_tensor(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} must be a tensor, with rows of one length: {error}") from None


def _check_names(caller: str, model: Any, names: set[str]) -> None:
    methods = [model.forward, model.generate, model.base_model.forward]
    if model.config.is_encoder_decoder:
        methods.append(model.get_encoder().forward)
    for name in names - {*_FIELDS, *PER_TOKEN, "task_ids", "adapter_names"}:
        if name in _NOT_INPUTS or hasattr(GenerationConfig(), name):
            advice = ": use generate with TrieBeamSearch" if caller == "search" else ""
            raise InputTypeError(f"{caller} does not take {name}{advice}")
        if not any(name in inspect.signature(method).parameters for method in methods):
            raise InputTypeError(
                f"{name} is neither an option of {caller} nor an input of {type(model).__name__}"
            )


def _joined(name: str, rows: Any) -> tuple[Tensor, Array]:
    """Rows of any lengths, laid end to end as [tokens, ...], and the length of each."""
    try:
        if getattr(rows, "ndim", 1) > 1:
            flat, lengths = torch.as_tensor(rows).flatten(0, 1), np.full(len(rows), rows.shape[1])
        else:
            lengths = np.array(list(map(len, rows := list(rows))), np.int64)
            if rows and all(isinstance(row, Tensor) for row in rows):
                flat = torch.cat(rows)
            else:
                flat = torch.from_numpy(np.array(list(chain.from_iterable(rows))))
    except (RuntimeError, TypeError, ValueError) as error:
        what = "rows of token ids" if name == "input_ids" else "rows of one entry for each token"
        raise InputError(f"{name} must be {what}, in two dimensions: {error}") from None
    if name not in ("input_ids", "attention_mask"):
        return flat, lengths
    if flat.ndim != 1:
        raise InputError(f"{name} must have two dimensions: prompts x tokens")
    if name == "input_ids" and len(flat) and flat.is_floating_point():
        raise InputTypeError("input_ids must be integers")
    return flat.cpu().long(), lengths
