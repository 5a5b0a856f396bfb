"""Makes vLLM's attention layers attend over a tree when they are handed one.

A layer looks its implementation up at each call, so this works in compiled models too. The nodes'
keys and values go into slots of our own: vLLM's cache is only read.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from gen_plugins.kernels.attention.choice import Attend, Variant
from gen_plugins.kernels.attention.inputs import Layer, Tree

# The backends whose cache is [blocks, key heads, block size, keys beside values].
_BACKENDS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "CPU_ATTN")
_CACHE_KINDS = ("AttentionSpec", "FullAttentionSpec", "SlidingWindowSpec")


@dataclass(eq=False)
class TreeMetadata:
    """Stands where a layer expects its backend's metadata."""

    tree: Tree
    table: Tensor  # The blocks of every request.
    slots: Tensor  # int64: where each node's keys and values go.
    attend: Attend
    errors: list[Exception] = field(default_factory=list)


def layers_of(runner: Any) -> dict[str, Any]:
    """The layers that keep something from one token to the next."""
    context = runner.compilation_config.static_forward_context
    return {name: layer for name, layer in context.items() if isinstance(layer, AttentionLayerBase)}


def obstacle(find: Callable[[Any], str | None], runner: Any) -> str | None:
    """A set-up that cannot even be inspected is one that is not known."""
    try:
        return find(runner)
    except Exception as error:
        return f"its set-up is not known ({error!r})"


def model_obstacle(runner: Any) -> str | None:
    if not (layers := layers_of(runner)):
        return "it has no attention layers"
    return next(filter(None, map(_layer_obstacle, layers.values())), None)


def _layer_obstacle(layer: Any) -> str | None:
    if type(layer) is not Attention:
        return f"a layer is a {type(layer).__name__}"
    impl, backend = layer.impl, layer.attn_backend
    obstacles = {
        f"the {backend.get_name()} backend": backend.get_name() not in _BACKENDS,
        "more than causal attention": layer.attn_type != "decoder",
        "a quantized cache": layer.kv_cache_dtype not in ("auto", "float16", "bfloat16"),
        "another layer's cache": layer.kv_sharing_target_layer_name is not None,
        "cache writes fused with attention": backend.forward_includes_kv_cache_update
        or getattr(layer, "kv_cache_update_bypass", False),
        "keys and values of different sizes": layer.head_size != layer.head_size_v,
        "ALiBi": getattr(impl, "alibi_slopes", None) is not None,
        "sinks": getattr(layer, "has_sink", False),
        "a soft cap": bool(getattr(impl, "logits_soft_cap", None)),
    }
    return next((f"a layer uses {name}" for name, present in obstacles.items() if present), None)


def cache_specs(group: Any) -> dict[str, Any]:
    """By layer. Before 0.35, the layers of a group share one."""
    specs = getattr(group, "kv_cache_specs", None)
    return specs or dict.fromkeys(group.layer_names, group.kv_cache_spec)


def block_sizes(runner: Any) -> list[int]:
    groups = runner.kv_cache_config.kv_cache_groups
    return [next(iter(cache_specs(group).values())).block_size for group in groups]


def cache_obstacle(runner: Any) -> str | None:
    """Once vLLM has made its cache."""
    layers, sizes = layers_of(runner), block_sizes(runner)
    if list(getattr(runner, "kernel_block_sizes", sizes)) != sizes:
        return "its kernel's blocks are smaller than its cache's"
    for group in runner.kv_cache_config.kv_cache_groups:
        for name, spec in cache_specs(group).items():
            if type(spec).__name__ not in _CACHE_KINDS:
                return f"its cache has a {type(spec).__name__}"
            layer, cache = layers[name], layers[name].kv_cache
            expected = layer.num_kv_heads, spec.block_size, 2 * layer.head_size
            if tuple(cache.shape[1:]) != expected or cache.stride(3) != 1:
                return f"its cache's blocks have the shape {tuple(cache.shape[1:])}"
    return None


def slot_bytes(runner: Any) -> int:
    sizes = (2 * layer.num_kv_heads * layer.head_size for layer in layers_of(runner).values())
    return sum(sizes) * runner.vllm_config.model_config.dtype.itemsize


def variants(runner: Any) -> set[Variant]:
    dtype = runner.vllm_config.model_config.dtype
    shapes = {
        (each.num_heads // each.num_kv_heads, each.head_size) for each in layers_of(runner).values()
    }
    return {Variant(runner.device, dtype, group, size, size, paged=True) for group, size in shapes}


def install(runner: Any, slots: int) -> None:
    """Takes the memory, too."""
    dtype = runner.vllm_config.model_config.dtype
    for layer in layers_of(runner).values():
        shape = 2, layer.num_kv_heads, slots, layer.head_size
        keys, values = torch.empty(shape, dtype=dtype, device=runner.device)
        layer.impl.forward = partial(_forward, layer.impl.forward, (keys, values))


def uninstall(runner: Any) -> None:
    for layer in layers_of(runner).values():
        if getattr(layer.impl.forward, "func", None) is _forward:
            layer.impl.forward = layer.impl.forward.args[0]


def _forward(
    original: Callable[..., Any],
    nodes: tuple[Tensor, Tensor],
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kv_cache: Tensor,
    attn_metadata: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if type(attn_metadata) is not TreeMetadata:
        return original(layer, query, key, value, kv_cache, attn_metadata, *args, **kwargs)
    output, count = args[0] if args else kwargs["output"], len(attn_metadata.slots)
    try:
        for held, new in zip(nodes, (key, value), strict=True):
            held.index_copy_(1, attn_metadata.slots, new[:count].transpose(0, 1))
        keys, values = _split(layer, kv_cache)
        inputs = Layer(
            keys, values, *nodes, layer.impl.scale, attn_metadata.table, window=layer.sliding_window
        )
        attn_metadata.attend(query, inputs, attn_metadata.tree, output)
    except Exception as error:  # The pass must go on, or the other ranks would wait for ever.
        attn_metadata.errors.append(error)
        count = 0
    if count < len(output):
        output[count:] = 0  # A graph's padding.
    return output


def _split(layer: Any, cache: Tensor) -> tuple[Tensor, ...]:
    if layer.attn_backend.get_name() == "CPU_ATTN":  # Each block has its keys, then its values.
        return cache.view(*cache.shape[:2], -1, layer.head_size).chunk(2, 2)
    return cache.split(layer.head_size, 3)
