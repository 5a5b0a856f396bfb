"""Which kinds of layer the tree takes, and what takes over from each in a model's cache."""

from typing import Any

from transformers import DynamicCache, cache_utils

from gen_plugins.hf.layers.attention import Seams, TreeLayer
from gen_plugins.hf.layers.latent import LatentLayer, latent_seams
from gen_plugins.hf.layers.state import HybridLayer, StateLayer, state_seams
from gen_plugins.hf.model import text_config
from gen_plugins.runtime.self_check import Unsupported

# The names in a config's `layer_types`.
_PLAIN_KINDS = {"full_attention", "sliding_attention", "moe", "mlp"}
_KINDS = _PLAIN_KINDS | {"chunked_attention", "conv", "linear_attention", "hybrid"}
_ATTENTION = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer


def layer_kinds(model: Any) -> list[str]:
    """Each layer's kind, or nothing if the config lists none."""
    return getattr(text_config(model), "layer_types", None) or []


def is_latent(model: Any) -> bool:
    return bool(getattr(text_config(model), "kv_lora_rank", None))


def has_temperature(model: Any) -> bool:
    """Whether queries are scaled by their position, as in Llama 4 from 8,192 tokens on."""
    return bool(getattr(text_config(model), "attn_temperature_tuning", 0))


def is_plain_attention(model: Any) -> bool:
    is_plain = set(layer_kinds(model)) <= _PLAIN_KINDS
    return is_plain and not is_latent(model) and not has_temperature(model)


def why_layers_miss_the_tree(model: Any) -> str | None:
    kinds, config = layer_kinds(model), text_config(model)
    if not kinds and getattr(config, "attention_chunk_size", None):
        return "its config does not say which layers attend in chunks"
    unknown = sorted(set(kinds) - _KINDS)
    return f"it has layers of the kind {unknown[0]}" if unknown else None


def take_over(model: Any, cache: Any) -> Seams:
    """Replace each layer that holds the prompts by one that keeps nodes beside them.

    Returns:
        The seams that the new layers need, besides that of attention.
    """
    if type(cache) is not DynamicCache:
        raise Unsupported(f"its cache is a {type(cache).__name__}")
    seams = dict(latent_seams(list(model.modules())) if is_latent(model) else {})
    attention, kinds = LatentLayer if seams else TreeLayer, layer_kinds(model)
    for number, layer in enumerate(cache.layers):
        if type(layer) in _ATTENTION:
            if layer.get_seq_length():
                cache.layers[number] = ours = attention(layer)
                ours.is_chunked = kinds[number : number + 1] == ["chunked_attention"]
        elif type(layer) is cache_utils.LinearAttentionLayer:
            cache.layers[number] = StateLayer(layer)
        elif type(layer) is cache_utils.LinearAttentionAndFullAttentionLayer:
            cache.layers[number] = HybridLayer(layer)
        elif type(layer).__name__ != "DummyLayer":  # That of a layer with no keys of its own.
            raise Unsupported(f"its cache has a {type(layer).__name__}")
    if with_state := [layer for layer in cache.layers if isinstance(layer, StateLayer)]:
        seams |= state_seams(list(model.modules()), with_state)
    return seams
