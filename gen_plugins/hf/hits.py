"""`search`: prompts in, ranked catalog items out."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gen_plugins.beam.options import Options, check_count
from gen_plugins.beam.search import Hit
from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.hf.common import as_tries, check_generates, check_room, per_prompt
from gen_plugins.hf.decoder import Decoder
from gen_plugins.hf.driver import run_searches
from gen_plugins.trie.trie import Trie

# `generate` only prepares the encoder, the positions and the cache here. These settings keep a
# model's own defaults from changing that, or from drawing warnings about options that go unused.
_PLAIN = {
    "max_new_tokens": 2,
    "num_beams": 1,
    "num_return_sequences": 1,
    "use_cache": True,
    "cache_implementation": "dynamic",
    **dict.fromkeys(["max_length", "min_length", "min_new_tokens", "stop_strings"]),
    **dict.fromkeys(["early_stopping", "length_penalty", "token_healing"]),
}


def search(
    model: Any,
    trie: Trie | Sequence[Trie],
    input_ids: Tensor | Sequence[Sequence[int]],
    *,
    attention_mask: Tensor | Sequence[Sequence[int]] | None = None,
    num_beams: int = 10,
    max_new_tokens: int | None = None,
    length_penalty: float = 1.0,
    renormalize: bool = False,
    do_sample: bool = False,
    temperature: float = 1.0,
    seed: int | None = None,
    batch_size: int | None = None,
) -> list[list[Hit]]:
    """Up to `num_beams` distinct items for each prompt, best first.

    input_ids: [prompts, length], padded on either side, or lists of any lengths.
    Scores are the model's own: of its generation config, only the special tokens are read.
    `batch_size` is how many prompts run at once; by default, all.
    """
    options = Options(
        num_beams=num_beams,
        max_new_tokens=max_new_tokens,
        length_penalty=length_penalty,
        renormalize=renormalize,
        do_sample=do_sample,
        temperature=temperature,
        seed=seed,
    )
    if batch_size is not None:
        check_count("batch_size", batch_size)
    check_generates(model)
    prompts = _unpadded(input_ids, attention_mask)
    tries = per_prompt(as_tries(trie), len(prompts))
    for number, (prompt, each) in enumerate(zip(prompts, tries, strict=True)):
        _check_prompt(
            model, number, prompt, min(max_new_tokens or each.max_length + 1, each.max_length + 1)
        )
    hits: dict[int, list[Hit]] = {}
    for batch in _batches(model, prompts, batch_size or len(prompts)):
        own = [tries[n] for n in batch], [prompts[n] for n in batch]
        hits.update(zip(batch, _search_batch(model, *own, options), strict=True))
    return [hits[number] for number in range(len(prompts))]


def _batches(model: Any, prompts: list[Tensor], size: int) -> Iterator[list[int]]:
    """A decoder that takes no positions may count padding, so its prompts go by length."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # Of PEFT.
    takes_positions = "position_ids" in inspect.signature(inner.forward).parameters
    can_pad, groups = takes_positions or model.config.is_encoder_decoder, defaultdict(list)
    for number, prompt in enumerate(prompts):
        groups[None if can_pad else len(prompt)].append(number)
    for group in groups.values():
        yield from (group[at : at + size] for at in range(0, len(group), size))


def _search_batch(
    model: Any, tries: list[Trie], prompts: list[Tensor], options: Options
) -> list[list[Hit]]:
    def method(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> list[list[Hit]]:
        decoder = Decoder(model, input_ids, 1, generation_config, model_kwargs)
        found = run_searches(decoder, tries, generation_config.eos_token_id, options)
        return [[finish.hit for finish in finishes] for finishes in found]

    def padded(rows: list[Tensor]) -> Tensor:
        side = "right" if model.config.is_encoder_decoder else "left"
        return torch.nn.utils.rnn.pad_sequence(rows, True, padding_side=side).to(model.device)

    settings = _PLAIN | (
        {"pad_token_id": 0} if model.generation_config.pad_token_id is None else {}
    )
    mask = padded([torch.ones_like(prompt) for prompt in prompts])
    return model.generate(padded(prompts), attention_mask=mask, custom_generate=method, **settings)


def _unpadded(input_ids: Any, attention_mask: Any) -> list[Tensor]:
    if isinstance(input_ids, Sequence | Mapping) and isinstance(next(iter(input_ids), 0), str):
        raise InputTypeError(
            "input_ids must be rows of token ids, not text or a mapping: "
            'call search(model, trie, **tokenizer(prompts, padding=True, return_tensors="pt"))'
        )
    try:
        rows = [torch.as_tensor(row) for row in _on_host(input_ids)]
        if attention_mask is not None:
            masks = _on_host(attention_mask)
            rows = [row[torch.as_tensor(mask) != 0] for row, mask in zip(rows, masks, strict=True)]
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"input_ids must be rows of token ids, and attention_mask of the same shape: {error}"
        ) from None
    if any(row.ndim != 1 for row in rows):
        raise InputError("input_ids must have two dimensions: prompts x tokens")
    if any(len(row) and row.is_floating_point() for row in rows):
        raise InputTypeError("input_ids must be integers")
    return [row.long() for row in rows]


def _on_host(rows: Any) -> Any:
    return rows.cpu() if isinstance(rows, Tensor) else rows


def _check_prompt(model: Any, number: int, prompt: Tensor, new_tokens: int) -> None:
    if not len(prompt):
        raise InputError(f"prompt {number} is empty")
    vocab_size = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if prompt.min() < 0 or (vocab_size and prompt.max() >= vocab_size):
        raise InputError(f"prompt {number} holds a token id outside the model's vocabulary")
    check_room(model, f"prompt {number}", len(prompt), new_tokens)
