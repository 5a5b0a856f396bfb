"""What a caller gives `search` or `score` for the model: checked once, and cut into waves."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.hf.inputs.arguments import check_room, unwrapped
from gen_plugins.hf.inputs.padding import PER_TOKEN, padded

# The fields of a generation config that `search` takes from its caller. It reads no others.
_SPECIAL_TOKENS = ("decoder_start_token_id", "eos_token_id", "forced_bos_token_id")
_NOT_INPUTS = frozenset(
    """
    assistant_model cache cache_params custom_generate generation_config labels logits_processor
    past_key_values prefix_allowed_tokens_fn stopping_criteria streamer synced_gpus
    """.split()
)
_FOR_ALL_PROMPTS = ("prompt_ids", *_SPECIAL_TOKENS)
_ENCODER_POSITIONS = 1024  # A guess, for memory alone, where an encoder is given no tokens.


class ModelInputs:
    def __init__(
        self, caller: str, model: Any, input_ids: Any, attention_mask: Any, others: dict[str, Any]
    ) -> None:
        self._caller, self._model = caller, model
        others = {
            name: _as_tensor(name, value) for name, value in others.items() if value is not None
        }
        _check_names(caller, unwrapped(model), others)
        # The inputs that have an entry for each token, without their padding.
        self._rows: dict[str, list[Tensor]] = {}
        if input_ids is not None:
            self._rows["input_ids"] = _token_rows(caller, input_ids, attention_mask)
        if input_ids is not None or "inputs_embeds" in others:
            for name in others.keys() & set(PER_TOKEN):
                self._rows[name] = _unpadded(name, others.pop(name), attention_mask)
        elif attention_mask is not None:
            others["attention_mask"] = torch.as_tensor(attention_mask)
        self._others = others
        self.lengths = self._lengths()
        self._own = [name for name in others if self._is_per_prompt(name)]
        tensors = (name for name, value in others.items() if isinstance(value, Tensor))
        # Patches of images may be joined in one tensor, in a way that only the model knows.
        self.can_split = all(name in (*self._own, *_FOR_ALL_PROMPTS) for name in tensors)
        self.can_split &= self._has_an_image_each()
        self._check_audio()

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def kind(self) -> frozenset[str]:
        return frozenset((*self._rows, *self._others))

    def check(self, number: int, new_tokens: int) -> None:
        if not self._rows:
            return
        if not self.lengths[number]:
            raise InputError(f"prompt {number} is empty")
        if "input_ids" in self._rows:
            prompt = self._rows["input_ids"][number]
            vocab_size = getattr(self._model.get_input_embeddings(), "num_embeddings", None)
            if prompt.min() < 0 or (vocab_size and not self._others and prompt.max() >= vocab_size):
                raise InputError(f"prompt {number} holds a token id outside the model's vocabulary")
        check_room(self._model, f"prompt {number}", self.lengths[number], new_tokens)

    def token_ids(self, number: int) -> list[int]:
        return self._rows["input_ids"][number].tolist() if "input_ids" in self._rows else []

    def media(self, number: int) -> Iterator[bytes]:
        """What sets a prompt apart besides its tokens."""
        if "inputs_embeds" in self._rows:
            yield as_bytes(self._rows["inputs_embeds"][number])
        for name, value in sorted(self._others.items()):
            if isinstance(value, Tensor) and "mask" not in name and name not in _FOR_ALL_PROMPTS:
                yield as_bytes(value[number] if self.can_split else torch.tensor([number]))

    def batch(self, numbers: Sequence[int], *, last_tokens: int | None = None) -> dict[str, Any]:
        """Arguments for `generate`. Prompts that cannot be split must all be taken."""
        side = "right" if self._model.config.is_encoder_decoder else "left"
        tail = slice(None if self._others or last_tokens is None else -last_tokens, None)
        batch = {name: [rows[n][tail] for n in numbers] for name, rows in self._rows.items()}
        if batch:
            rows = next(iter(batch.values()))
            batch["attention_mask"] = [torch.ones(len(row), dtype=torch.long) for row in rows]
        inputs = self._others | {name: padded(rows, side) for name, rows in batch.items()}
        for name in self._own if self.can_split else ():
            value = self._others[name]
            inputs[name] = (
                value[list(numbers)] if isinstance(value, Tensor) else [value[n] for n in numbers]
            )
        return {name: self._on_device(value) for name, value in inputs.items()}

    def _on_device(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(
            self._model.device, self._model.dtype if value.is_floating_point() else None
        )

    def _lengths(self) -> list[int]:
        if self._rows:
            lengths = {tuple(map(len, rows)) for rows in self._rows.values()}
            if len(lengths) > 1:
                raise InputError(f"{' and '.join(sorted(self._rows))} must have the same lengths")
            return list(lengths.pop())
        main = self._others.get(self._model.main_input_name)
        if not isinstance(main, Tensor):
            raise InputTypeError(
                f"{self._caller} needs the model's input, {self._model.main_input_name}"
            )
        return [getattr(self._model.config, "max_source_positions", _ENCODER_POSITIONS)] * len(main)

    def _is_per_prompt(self, name: str) -> bool:
        value = self._others[name]
        is_batch = isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim > 0)
        return is_batch and len(value) == len(self) and name not in _FOR_ALL_PROMPTS

    def _has_an_image_each(self) -> bool:
        """Whether each prompt has an image. Equal counts may hide two in one, none in another."""
        token = getattr(self._model.config, "image_token_id", None)
        if token is None or "pixel_values" not in self._own or "input_ids" not in self._rows:
            return True
        return all(token in row for row in self._rows["input_ids"])

    def _check_audio(self) -> None:
        features, config = self._others.get("input_features"), self._model.config
        if features is not None and config.model_type == "whisper":
            frames = 2 * config.max_source_positions
            if features.shape[-1] > frames:
                raise InputError(
                    f"input_features has {features.shape[-1]:,} frames, and Whisper reads "
                    f"{frames:,} at a time. Cut the audio into parts"
                )


def as_bytes(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()


def _as_tensor(name: str, value: Any) -> Any:
    """Arrays and lists of ids become tensors. Options such as Whisper's `language` stay."""
    is_ids = name.endswith(("_ids", "_mask")) and isinstance(value, list | tuple)
    if name in PER_TOKEN or not (is_ids or hasattr(value, "__array__")):
        return value
    try:
        return torch.as_tensor(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} must be a tensor, with rows of one length: {error}") from None


def _check_names(caller: str, model: Any, others: dict[str, Any]) -> None:
    methods = [model.forward, model.generate, model.base_model.forward]
    if model.config.is_encoder_decoder:
        methods.append(model.get_encoder().forward)
    known = {name for method in methods for name in inspect.signature(method).parameters}
    for name in others.keys() - {*_SPECIAL_TOKENS, "task_ids"}:
        if name in _NOT_INPUTS or hasattr(GenerationConfig(), name):
            advice = ": use generate with TrieBeamSearch" if caller == "search" else ""
            raise InputTypeError(f"{caller} does not take {name}{advice}")
        if name not in known and name not in PER_TOKEN:
            raise InputTypeError(
                f"{name} is neither an option of {caller} nor an input of {type(model).__name__}"
            )


def _token_rows(caller: str, input_ids: Any, attention_mask: Any) -> list[Tensor]:
    if isinstance(input_ids, Sequence | Mapping) and isinstance(next(iter(input_ids), 0), str):
        raise InputTypeError(
            "input_ids must be rows of token ids, not text or a mapping: "
            f'call {caller}(model, trie, **tokenizer(prompts, padding=True, return_tensors="pt"))'
        )
    rows = _unpadded("input_ids", _on_host(input_ids), attention_mask)
    if any(row.ndim != 1 for row in rows):
        raise InputError("input_ids must have two dimensions: prompts x tokens")
    if any(len(row) and row.is_floating_point() for row in rows):
        raise InputTypeError("input_ids must be integers")
    return [row.long() for row in rows]


def _unpadded(name: str, batch: Any, attention_mask: Any) -> list[Tensor]:
    try:
        rows = [torch.as_tensor(row) for row in batch]
        if attention_mask is None:
            return rows
        masks = _on_host(attention_mask)
        return [row[torch.as_tensor(mask) != 0] for row, mask in zip(rows, masks, strict=True)]
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        what = "token ids" if name == "input_ids" else "one entry for each token"
        raise InputError(
            f"{name} must be rows of {what}, and attention_mask of the same shape: {error}"
        ) from None


def _on_host(rows: Any) -> Any:
    return rows.cpu() if isinstance(rows, Tensor) else rows
