"""A rough size of what a prompt needs, from which a call decides how many to run at once."""

from typing import Any

from gen_plugins.beam.query import Query


class Footprint:
    """The bytes that a prompt adds to a wave."""

    def __init__(self, model: Any, vocab_size: int | None, *, shares_prompts: bool) -> None:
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
        self._logits, self._shares_prompts = 8 * (vocab_size or 0), shares_prompts

    def of(self, prompt_tokens: int, query: Query) -> int:
        beams = max(max(query.options.widths), query.options.node_budget // query.limit((0,)))
        beams = min(beams, len(query.trie))
        token = self._cached + self._working + prompt_tokens * self._pair
        return prompt_tokens * token + self._logits + beams * self.of_a_beam(prompt_tokens, query)

    def of_a_beam(self, prompt_tokens: int, query: Query) -> int:
        beam = query.limit((0,)) * self._cached
        if self._shares_prompts:
            return beam
        return beam + prompt_tokens * self._cached + self._working + self._logits
