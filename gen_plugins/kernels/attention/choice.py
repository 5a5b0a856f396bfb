"""Which attention runs. The Triton kernel must first agree with the torch twin."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gen_plugins.errors import require
from gen_plugins.kernels.attention import torch_twin
from gen_plugins.kernels.attention.inputs import Layer, Tree

Attend = Callable[[Tensor, Layer, Tree, Tensor], None]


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


def attend(queries: Tensor, layer: Layer, tree: Tree, out: Tensor) -> None:
    """With the Triton kernel on CUDA, if it is right there, and otherwise with the twin."""
    chosen: Attend = torch_twin.attend
    is_alike = queries.is_cuda and all(part.dtype == queries.dtype for part in layer[:4])
    if is_alike and not _is_training(queries, layer):
        sizes = queries.shape[1] // layer.keys.shape[1], queries.shape[2], out.shape[2]
        options = (
            part is not None for part in (layer.table, layer.softcap, layer.sinks, layer.bias)
        )
        chosen = checked(Variant(queries.device, queries.dtype, *sizes, *options))
    chosen(queries, layer, tree, out)


def _is_training(queries: Tensor, layer: Layer) -> bool:
    """The Triton kernel has neither dropout nor a backward pass."""
    tensors = (part for part in (queries, *layer) if isinstance(part, Tensor))
    return bool(layer.dropout) or (
        torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    )


def triton_attend() -> Attend:
    require("triton", "triton")
    from gen_plugins.kernels.attention import triton_kernel

    return triton_kernel.attend


@cache
def checked(variant: Variant) -> Attend:
    """The Triton kernel if it agrees with the twin on a sample, and otherwise the twin."""
    try:
        queries, layer, tree, out = sample(variant)
        expected = torch.empty_like(out)
        torch_twin.attend(queries, layer, tree, expected)
        triton_attend()(queries, layer, tree, out)
        tolerance = max(8 * torch.finfo(variant.dtype).eps, 2e-3)
        torch.testing.assert_close(out, expected, atol=tolerance, rtol=tolerance)
    except Exception as error:  # A missing compiler, driver or package can raise anything.
        warnings.warn(
            f"gen-plugins cannot use its Triton attention on {variant.device}, so it uses the "
            f"slower torch one: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return torch_twin.attend
    return triton_attend()


def sample(variant: Variant) -> tuple[Tensor, Layer, Tree, Tensor]:
    """Arguments for `attend`: two padded prompts of several tiles, a window, and mixed depths."""
    rng, heads = np.random.default_rng(0), 2 * variant.group

    def noise(*shape: int) -> Tensor:
        return torch.from_numpy(rng.standard_normal(shape)).to(variant.device, variant.dtype)

    blocks, size = (20, 16) if variant.paged else (2, 160)
    table = torch.from_numpy(rng.permutation(20).reshape(2, 10)).to(variant.device, torch.int32)
    layer = Layer(
        noise(blocks, 2, size, variant.key_size),
        noise(blocks, 2, size, variant.value_size),
        noise(2, 16, variant.key_size),
        noise(2, 16, variant.value_size),
        scale=variant.key_size**-0.5,
        table=table if variant.paged else None,
        window=140,
        softcap=2.0 if variant.capped else None,
        sinks=noise(heads) if variant.with_sinks else None,
        bias=noise(heads, 170) if variant.with_bias else None,
    )
    prompts, ranges = np.repeat([0, 1], [70, 3]), np.array([[0, 150], [9, 37]])
    paths, depths = rng.integers(0, 16, (73, 3)), rng.integers(1, 4, 73)
    tree = Tree.of(prompts, ranges, paths, depths, variant.device)
    return noise(73, heads, variant.key_size), layer, tree, noise(73, heads, variant.value_size)
