"""Rough sizes, from which a search decides how much to run at once."""

from typing import Any

import torch

from gen_plugins.beam.search import Query
from gen_plugins.hf.abilities import Abilities
from gen_plugins.trie.walk import Walk

WAVE_BYTES_ON_CPU = 1 << 30  # On CUDA, it is half of what is free.
LOGIT_BYTES_ON_CPU, LOGIT_BYTES_ON_DEVICE = 1 << 27, 1 << 30
MOST_ROWS = 4096
_BYTES_OF_A_MOVE = 100


def wave_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return WAVE_BYTES_ON_CPU
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // 2


def most_rows(device: torch.device, vocab_size: int) -> int:
    """How many nodes one call of the model may run."""
    room = LOGIT_BYTES_ON_CPU if device.type == "cpu" else LOGIT_BYTES_ON_DEVICE
    return min(max(room // (4 * vocab_size), 1), MOST_ROWS)


class Footprint:
    """The bytes that a prompt adds to a wave."""

    def __init__(self, model: Any, abilities: Abilities) -> None:
        config, size = model.config.get_text_config(decoder=True), model.dtype.itemsize

        def read(name: str, default: int) -> int:
            value = getattr(config, name, None)
            return value if isinstance(value, int) and value > 0 else default

        hidden, heads = read("hidden_size", 1024), read("num_attention_heads", 16)
        keys = read("num_key_value_heads", heads) * read("head_dim", hidden // heads)
        self._cached = 2 * keys * read("num_hidden_layers", 24) * size
        self._working = (3 * read("intermediate_size", 4 * hidden) + 8 * hidden) * size
        # For each pair of tokens: a mask, or where scores or biases are spelled out, those.
        is_fused = model.config._attn_implementation != "eager"
        self._pair = size if is_fused and not model.config.is_encoder_decoder else 8 * heads
        self._logits, self._as_tree = 8 * (abilities.vocab_size or 0), not abilities.tree

    def of(self, prompt_tokens: int, query: Query) -> int:
        beams = min(query.options.num_beams, len(query.trie))
        token = self._cached + self._working + prompt_tokens * self._pair
        return prompt_tokens * token + self._logits + beams * self.of_a_beam(prompt_tokens, query)

    def of_a_beam(self, prompt_tokens: int, query: Query) -> int:
        beam = query.limit((0,)) * self._cached + Walk(query.trie, ()).widest * _BYTES_OF_A_MOVE
        if self._as_tree:
            return beam
        return beam + prompt_tokens * self._cached + self._working + self._logits
