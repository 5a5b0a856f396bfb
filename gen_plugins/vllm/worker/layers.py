"""Which layers and caches the worker's search is known to be right for. Any other rules it out."""

import inspect
from typing import Any

import torch

from gen_plugins.vllm import wire
from gen_plugins.vllm.compat import AttentionLayerBase
from gen_plugins.vllm.compat.hooks import Original
from gen_plugins.vllm.compat.worker import LAYER_KINDS

FP8_CACHES = dict.fromkeys(("fp8", "fp8_e4m3"), torch.float8_e4m3fn)
FP8_CACHES["fp8_e5m2"] = torch.float8_e5m2
_PLAIN_CACHES = ("auto", "float16", "bfloat16")
# The backends whose cache is [blocks, key heads, block size, keys beside values].
_BACKENDS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "CPU_ATTN")
# The backends whose cache is [blocks, block size, a latent beside a rotary key].
_LATENT_BACKENDS = "CPU_MLA CUTLASS_MLA FLASHINFER_MLA FLASHMLA FLASH_ATTN_MLA TRITON_MLA".split()
_CACHE_KINDS = """
    AttentionSpec ChunkedLocalAttentionSpec FullAttentionSpec MLAAttentionSpec MambaSpec
    SlidingWindowSpec
    """.split()
# Any other model state gives the model inputs that the search does not know of.
_MODEL_STATES = ("DefaultModelState", "MambaHybridModelState")
# The arguments of either attention that the search applies, or whose effect is checked below. Every
# other one must be at its default, be it one of today's or of a later release.
# The two with `mm_prefix` only bear on the tokens of an image, and no node is one.
_COMMON = "attn_backend cache_config num_heads prefix quant_config scale"
_HANDLED = {
    "attention": f"""
        {_COMMON} head_size head_size_v kv_sharing_target_layer_name logits_soft_cap
        mm_prefix_clamp_sliding_window num_kv_heads per_layer_sliding_window sinks use_mm_prefix
        """.split(),
    "latent attention": f"""
        {_COMMON} kv_b_proj kv_lora_rank q_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim
        """.split(),
}

_ARGUMENTS = wire.AddedAttribute[set[str]]("arguments")  # On a layer: those off their defaults.


def note_arguments(original: Original, layer: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps an attention's `__init__`. A layer hands some arguments on without keeping them."""
    original(layer, *args, **kwargs)
    call = inspect.signature(original).bind(layer, *args, **kwargs)
    given = dict(list(call.arguments.items())[1:])
    for parameter in call.signature.parameters.values():
        if parameter.kind == parameter.VAR_KEYWORD:
            given |= given.pop(parameter.name, {})
    signatures = inspect.signature(type(layer.impl).__init__), call.signature
    defaults = {name: p.default for each in signatures for name, p in each.parameters.items()}
    _ARGUMENTS.set(layer, {k for k, v in given.items() if not _is_default(v, defaults.get(k))})


def _is_default(value: Any, default: Any) -> bool:
    if default is None:  # Models also turn such a setting off with False or 0.
        return value is None or (isinstance(value, int | float) and not value)
    return isinstance(value, int | float | str) and value == default


def layers_of(runner: Any) -> dict[str, Any]:
    """The layers that keep something from one token to the next, by name, without a drafter's."""
    drafter_s = getattr(runner.speculator, "draft_attn_layer_names", ())
    return {
        name: layer
        for name, layer in runner.compilation_config.static_forward_context.items()
        if isinstance(layer, AttentionLayerBase) and name not in drafter_s
    }


def kind_of(layer: Any) -> str | None:
    """Which kind of layer this is. A subclass may do anything, so it is of no known kind."""
    return LAYER_KINDS.get(f"{type(layer).__module__}.{type(layer).__name__}")


def unsupported_layer(runner: Any) -> str | None:
    if (state := type(runner.model_state).__name__) not in _MODEL_STATES:
        return f"its inputs are made by a {state}"
    if not (layers := layers_of(runner)):
        return "it has no attention layers"
    return next(filter(None, map(_unsupported, layers.values())), None)


def _unsupported(layer: Any) -> str | None:
    if (kind := kind_of(layer)) is None:
        return f"a layer is a {type(layer).__name__}"
    if kind not in _HANDLED:
        return None
    backend, arguments = layer.attn_backend, _ARGUMENTS.get(layer)
    if arguments is None:
        return "a layer was not seen as it was made"
    uses = {f"the setting {name}": name not in _HANDLED[kind] for name in sorted(arguments)}
    backends, caches = _LATENT_BACKENDS, [*_PLAIN_CACHES]
    if kind == "attention":
        backends, caches = [*_BACKENDS], [*caches, *FP8_CACHES]
        uses["keys and values of different sizes"] = layer.head_size != layer.head_size_v
        uses["cache writes fused with attention"] = (
            backend.forward_includes_kv_cache_update
            or getattr(layer, "kv_cache_update_bypass", False)  # Since 0.35.
        )
    uses[f"the {backend.get_name()} backend"] = backend.get_name() not in backends
    uses[f"a cache in {layer.kv_cache_dtype}"] = layer.kv_cache_dtype not in caches
    return next((f"a layer uses {name}" for name, applies in uses.items() if applies), None)


def cache_specs(group: Any) -> dict[str, Any]:
    """The spec of each layer in a group of the cache. Before 0.35, they share one."""
    specs = getattr(group, "kv_cache_specs", None)
    return specs or dict.fromkeys(group.layer_names, group.kv_cache_spec)


def block_sizes(runner: Any) -> list[int]:
    groups = runner.kv_cache_config.kv_cache_groups
    return [next(iter(cache_specs(group).values())).block_size for group in groups]


def splits(runner: Any) -> list[int]:
    """Into how many of its kernel's blocks each group of the cache cuts one of its own."""
    sizes = block_sizes(runner)
    return [own // kernel for own, kernel in zip(sizes, runner.kernel_block_sizes, strict=True)]


def unsupported_cache(runner: Any) -> str | None:
    """This can be asked only once vLLM has made its cache."""
    layers = layers_of(runner)
    for group in runner.kv_cache_config.kv_cache_groups:
        for name, spec in cache_specs(group).items():
            if name in layers and type(spec).__name__ not in _CACHE_KINDS:
                return f"it has a {type(spec).__name__}"
    return None
