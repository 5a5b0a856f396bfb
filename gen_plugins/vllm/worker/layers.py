"""Which layers and caches the worker's search is known to be right for. Any other rules it out."""

import inspect
from collections.abc import Callable
from typing import Any

from gen_plugins.vllm import wire
from gen_plugins.vllm.compat import Attention, AttentionLayerBase

# The backends whose cache is [blocks, key heads, block size, keys beside values].
_BACKENDS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "CPU_ATTN")
_CACHE_KINDS = ("AttentionSpec", "FullAttentionSpec", "SlidingWindowSpec")
# The arguments of `Attention` that the search applies, or whose effect is checked below. Every
# other one must be at its default, be it one of today's or of a later release.
_HANDLED = frozenset(
    """
    attn_backend cache_config head_size head_size_v num_heads num_kv_heads per_layer_sliding_window
    prefix quant_config scale
    """.split()
)

_ARGUMENTS = wire.Attribute[dict[str, Any]]("arguments")  # On a layer: those not in `_HANDLED`.


def note_arguments(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps `Attention.__init__`. A layer hands some arguments on without keeping them."""
    original(layer, *args, **kwargs)
    call = inspect.signature(original).bind(layer, *args, **kwargs)
    given = dict(list(call.arguments.items())[1:])
    for parameter in call.signature.parameters.values():
        if parameter.kind == parameter.VAR_KEYWORD:
            given |= given.pop(parameter.name, {})
    signatures = inspect.signature(type(layer.impl).__init__), call.signature
    defaults = {name: p.default for each in signatures for name, p in each.parameters.items()}
    changed = {k: v for k, v in given.items() if not _is_default(v, defaults.get(k))}
    _ARGUMENTS.set(layer, {name: changed[name] for name in changed.keys() - _HANDLED})


def _is_default(value: Any, default: Any) -> bool:
    if default is None:  # Models also turn such a setting off with False or 0.
        return value is None or (isinstance(value, int | float) and not value)
    return isinstance(value, int | float | str) and value == default


def layers_of(runner: Any) -> dict[str, Any]:
    """The layers that keep something from one token to the next, by name."""
    context = runner.compilation_config.static_forward_context
    return {name: layer for name, layer in context.items() if isinstance(layer, AttentionLayerBase)}


def unsupported_layer(runner: Any) -> str | None:
    if not (layers := layers_of(runner)):
        return "it has no attention layers"
    return next(filter(None, map(_unsupported, layers.values())), None)


def _unsupported(layer: Any) -> str | None:
    if type(layer) is not Attention:
        return f"a layer is a {type(layer).__name__}"
    backend, arguments = layer.attn_backend, _ARGUMENTS.get(layer)
    if arguments is None:
        return "a layer was not seen as it was made"
    uses = {
        **dict.fromkeys((f"the setting {name}" for name in sorted(arguments)), True),
        f"the {backend.get_name()} backend": backend.get_name() not in _BACKENDS,
        "a quantized cache": layer.kv_cache_dtype not in ("auto", "float16", "bfloat16"),
        "another layer's cache": layer.kv_sharing_target_layer_name is not None,
        "cache writes fused with attention": backend.forward_includes_kv_cache_update
        or getattr(layer, "kv_cache_update_bypass", False),  # Since 0.35.
        "keys and values of different sizes": layer.head_size != layer.head_size_v,
    }
    return next((f"a layer uses {name}" for name, applies in uses.items() if applies), None)


def cache_specs(group: Any) -> dict[str, Any]:
    """The spec of each layer in a group of the cache. Before 0.35, they share one."""
    specs = getattr(group, "kv_cache_specs", None)
    return specs or dict.fromkeys(group.layer_names, group.kv_cache_spec)


def block_sizes(runner: Any) -> list[int]:
    groups = runner.kv_cache_config.kv_cache_groups
    return [next(iter(cache_specs(group).values())).block_size for group in groups]


def unsupported_cache(runner: Any) -> str | None:
    """This can be asked only once vLLM has made its cache."""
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
