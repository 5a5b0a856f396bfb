"""Which attention runs. The Triton kernel must first agree with the torch twin."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gen_plugins.errors import require
from gen_plugins.kernels.attention import torch_twin
from gen_plugins.kernels.attention.inputs import Layer, Tree, TreeShape, pack, spans_of
from gen_plugins.kernels.device import send
from gen_plugins.kernels.fallback import warn_on_failure
from gen_plugins.switches import enabled

Attend = Callable[[Tensor, Layer, Tree, Tensor], None]
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class Variant(NamedTuple):
    """What makes Triton compile the kernel anew."""

    device: torch.device
    dtype: torch.dtype
    group: int
    key_size: int
    value_size: int
    paged: bool = False
    capped: bool = False
    with_sinks: bool = False
    with_bias: bool = False
    block_size: int = 16  # It matters only if the cache is paged.
    cache_dtype: torch.dtype | None = None  # The prompts' keys' and values', if not `dtype`.
    scaled: bool = False

    @staticmethod
    def of(queries: Tensor, layer: Layer) -> "Variant":
        _, key_heads, block_size, key_size = layer.keys.shape
        return Variant(
            queries.device,
            queries.dtype,
            queries.shape[1] // key_heads,
            key_size,
            layer.values.shape[3],
            layer.table is not None,
            bool(layer.softcap),
            layer.sinks is not None,
            layer.bias is not None,
            16 if layer.table is None else block_size,
            None if layer.keys.dtype == queries.dtype else layer.keys.dtype,
            layer.key_scale is not None or layer.value_scale is not None,
        )


def attend(queries: Tensor, layer: Layer, tree: Tree, out: Tensor) -> None:
    """Store the layer's new keys and values, if it has any, and attend.

    The Triton kernel runs on CUDA, or anywhere with GEN_PLUGINS_ENABLE=triton, once it has agreed
    with the twin there. The tree's padding rows store nothing, and their `out` is zero. Rows past
    the tree's are left alone.

    queries: [rows, heads, key size]. out: [rows, heads, value size].
    """
    if (queries.is_cuda or enabled("triton")) and _suits_triton(queries, layer):
        checked(Variant.of(queries, layer))(queries, layer, tree, out)
    else:
        torch_twin.attend(queries, layer, tree, out)


def _suits_triton(queries: Tensor, layer: Layer) -> bool:
    """The kernel takes one dtype, but for an FP8 cache. It has no dropout and no backward pass."""
    dtype, cache_dtype = queries.dtype, layer.keys.dtype
    if layer.dropout or layer.values.dtype != cache_dtype:
        return False
    if cache_dtype != dtype and cache_dtype not in FP8:
        return False
    for part in layer.node_keys, layer.node_values, layer.new_keys, layer.new_values:
        if part is not None and part.dtype != dtype:
            return False
    return not torch.is_grad_enabled() or not any(
        isinstance(part, Tensor) and part.requires_grad for part in (queries, *layer)
    )


def triton_attend() -> Attend:
    require("triton", "triton")
    from gen_plugins.kernels.attention import triton_launch

    return triton_launch.attend


@cache
def checked(variant: Variant) -> Attend:
    """The Triton kernel if it agrees with the twin on a sample, and otherwise the twin."""
    with warn_on_failure("attention", variant.device, "uses the slower torch one"):
        tolerance = max(8 * torch.finfo(variant.dtype).eps, 2e-3)
        found, expected = (_outcome(way, variant) for way in (triton_attend(), torch_twin.attend))
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
        return triton_attend()
    return torch_twin.attend


def _outcome(way: Attend, variant: Variant) -> list[Tensor]:
    """All that `way` writes, for a flat sample and for a nested one."""
    written = []
    for is_nested in False, True:
        queries, layer, tree, out = sample(variant, is_nested)
        way(queries, layer, tree, out)
        written += [out, layer.node_keys, layer.node_values]
    return written


def sample(variant: Variant, is_nested: bool = False) -> tuple[Tensor, Layer, Tree, Tensor]:
    """Arguments for `attend`: two padded prompts, a window, mixed depths and padding rows.

    On CUDA the first prompt has several tiles. The interpreter is slow, and gets a smaller one.
    """
    rng, device = np.random.default_rng(0), variant.device
    key_heads, rows = (2, 73) if device.type == "cuda" else (1, 9)
    heads, sizes = key_heads * variant.group, (variant.key_size, variant.value_size)

    def noise(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
        numbers = torch.from_numpy(rng.standard_normal(shape, np.float32))
        return numbers.to(dtype or variant.dtype).to(device)

    block_size = variant.block_size if variant.paged else 176
    blocks = 2 * -(-176 // block_size)
    table = torch.from_numpy(rng.permutation(blocks).reshape(2, -1)).to(device, torch.int32)
    scales = 0.5 + noise(2, key_heads, dtype=torch.float32).sigmoid()
    keys, values = (
        noise(blocks, key_heads, block_size, size, dtype=variant.cache_dtype) for size in sizes
    )
    layer = Layer(
        keys,
        values,
        noise(key_heads, 96, variant.key_size),
        noise(key_heads, 96, variant.value_size),
        scale=variant.key_size**-0.5,
        table=table if variant.paged else None,
        window=160,
        softcap=2.0 if variant.capped else None,
        sinks=noise(heads) if variant.with_sinks else None,
        bias=noise(heads, 180) if variant.with_bias else None,
        new_keys=noise(rows + 2, key_heads, variant.key_size),
        new_values=noise(rows + 2, key_heads, variant.value_size),
        key_scale=scales[0] if variant.scaled else None,
        value_scale=scales[1] if variant.scaled else None,
    )
    prompts, ranges = np.repeat([0, 1], [rows - 3, 3]), np.array([[0, 170], [9, 37]])
    depths, own = rng.integers(1, 4, rows), 16 + rng.permutation(rows)
    ancestors = rng.integers(0, 16 + rows * is_nested, (rows, 3))
    paths = np.where(np.arange(3) < depths[:, None] - 1, ancestors, own[:, None])
    shape = TreeShape.padded(rows + 2, 3, 2, is_nested)
    buffer = send(pack(shape, prompts, ranges, paths, depths), device)
    tree = Tree.over(buffer, shape, spans_of(prompts, ranges))
    return noise(rows + 2, heads, sizes[0]), layer, tree, noise(rows + 2, heads, sizes[1])
