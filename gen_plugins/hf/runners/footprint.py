"""A rough size of what a prompt needs, from which a call decides how many to run at once."""

from typing import Any

from gen_plugins.beam.query import Query
from gen_plugins.hf.runners.tree_layers import is_latent, layer_kinds

_WITHOUT_KEYS = ("conv", "linear_attention", "moe", "mlp")
_STATE_SIZES = "linear_key_head_dim ssm_state_size mamba_d_state state_size"


class Footprint:
    """The bytes that a prompt adds to a wave."""

    def __init__(self, model: Any, vocab_size: int | None, *, shares_prompts: bool) -> None:
        config, size = model.config.get_text_config(decoder=True), model.dtype.itemsize

        def read(names: str, default: int) -> int:
            values = (getattr(config, name, None) for name in names.split())
            return next((v for v in values if isinstance(v, int) and v > 0), default)

        hidden, heads = read("hidden_size", 1024), read("num_attention_heads", 16)
        kinds = layer_kinds(model) or [""] * read("num_hidden_layers", 24)
        cached = 2 * read("num_key_value_heads", heads) * read("head_dim", hidden // heads)
        self._working = (3 * read("intermediate_size", 4 * hidden) + 8 * hidden) * size
        if is_latent(model):  # A layer expands the latents for as long as it runs.
            cached = read("kv_lora_rank", 0) + read("qk_rope_head_dim", 0)
            self._working += 4 * heads * read("v_head_dim", 128) * size
        self._cached = cached * sum(kind not in _WITHOUT_KEYS for kind in kinds) * size
        # A recurrence is in float32. Its values, over all heads, are about twice the hidden size.
        values = read("linear_num_value_heads", 0) * read("linear_value_head_dim", 0) or 2 * hidden
        recurrences = kinds.count("linear_attention") + kinds.count("hybrid")
        inputs = (3 * values * recurrences + hidden * kinds.count("conv")) * size  # To convolve.
        self._state = 4 * values * read(_STATE_SIZES, 128) * recurrences + 4 * inputs
        self._node = self._cached + inputs + 8 * values * recurrences
        self._working += 64 * values * bool(recurrences)
        # For each pair of tokens: a mask, or where scores or biases are spelled out, those.
        is_fused = model.config._attn_implementation != "eager"
        self._pair = size if is_fused and not model.config.is_encoder_decoder else 8 * heads
        self._logits, self._shares_prompts = 8 * (vocab_size or 0), shares_prompts

    def of(self, prompt_tokens: int, query: Query) -> int:
        beams = max(max(query.options.widths), query.options.node_budget // query.limit((0,)))
        beams = min(beams, len(query.trie))
        token = self._cached + self._working + prompt_tokens * self._pair
        prompt = prompt_tokens * token + self._state + self._logits
        return prompt + beams * self.of_a_beam(prompt_tokens, query)

    def of_a_beam(self, prompt_tokens: int, query: Query) -> int:
        if self._shares_prompts:
            return query.limit((0,)) * self._node
        cached = (prompt_tokens + query.limit((0,))) * self._cached
        return cached + self._state + self._working + self._logits
