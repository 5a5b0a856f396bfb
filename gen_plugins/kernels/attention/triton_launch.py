"""Launches the attention kernel. Only the tree's shape and the layer decide a launch.

So a launch can be captured in a CUDA graph, and replayed once the tree's buffer is refilled.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from gen_plugins.kernels import triton_backend
from gen_plugins.kernels.attention.inputs import TILE_ROWS, Layer, Tree
from gen_plugins.kernels.attention.triton_kernel import attend_tree
from gen_plugins.kernels.triton_backend import Launch

UNLIMITED = 2**30  # Stands for no window, and for no chunks.
# A prompt is split until there are about this many programs: two for each processor of an H100.
PROGRAMS = 256
# One program joins the splits, reading each in turn, so more or shorter ones would cost time.
MOST_SPLITS, FEWEST_KEYS = 16, 128


class Blocking(NamedTuple):
    """The sizes of the matrices that one program holds. Each is a power of two."""

    key_lanes: int
    tail_lanes: int  # A key of 576 numbers is read as 512 and 64, not as 1,024. 0 for no tail.
    value_lanes: int
    queries: int
    keys: int


@cache
def blocking(key_size: int, value_size: int, itemsize: int) -> Blocking:
    """Sizes with which a program fits its registers. Steps of 64 keys spill some on sm_80."""

    def lanes(size: int) -> int:
        return max(1 << (size - 1).bit_length(), 16)

    key_lanes, tail_lanes = lanes(key_size), 0
    if key_lanes > 32 and key_size <= key_lanes * 3 // 4:
        key_lanes, tail_lanes = key_lanes // 2, lanes(key_size - key_lanes // 2)
    row_bytes = max(key_lanes, lanes(value_size)) * itemsize
    queries = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16
    keys = 32 if row_bytes <= 512 else 16
    return Blocking(key_lanes, tail_lanes, lanes(value_size), queries, keys)


def attend(queries: Tensor, layer: Layer, tree: Tree, out: Tensor) -> None:
    """Does what `choice.attend` says. Nothing here waits for the device."""
    triton_backend.run_launches(queries.device, launches(queries, layer, tree, out))


def launches(queries: Tensor, layer: Layer, tree: Tree, out: Tensor) -> list[Launch]:
    """One launch, or two if nodes read keys that others of the batch store. Both are one kernel."""
    rows, depth, tiles, is_nested = tree.shape
    if not rows:
        return []
    _, key_heads, block_size, key_size = layer.keys.shape
    heads, value_size = queries.shape[1], layer.values.shape[3]
    group = heads // key_heads
    sizes = blocking(key_size, value_size, queries.element_size())
    parts = -(-min(rows, TILE_ROWS) * group // sizes.queries)
    splits = 1
    if tiles * parts * key_heads <= len(tree.counters):
        busy = -(-rows * group // sizes.queries) * key_heads
        splits = min(max(PROGRAMS // busy, 1), MOST_SPLITS)
    # Written before it is read, so it may hold anything. A graph's pool keeps it for replays.
    partial_count = splits * rows * heads if splits > 1 else 1
    partials = queries.new_empty(partial_count * (sizes.value_lanes + 2), dtype=torch.float32)

    # Stand-ins, which are never read, spare a second compilation.
    stores = layer.new_keys is not None
    new_keys = layer.node_keys if layer.new_keys is None else layer.new_keys
    new_values = layer.node_values if layer.new_values is None else layer.new_values
    table, bias = layer.table, layer.bias
    arguments = (
        *(queries, *queries.stride()[:2], out, *out.stride()[:2]),
        *(layer.keys, *layer.keys.stride()[:3], layer.values, *layer.values.stride()[:3]),
        *(layer.node_keys, *layer.node_keys.stride()[:2]),
        *(layer.node_values, *layer.node_values.stride()[:2]),
        *(new_keys, *new_keys.stride()[:2], new_values, *new_values.stride()[:2]),
        *(table, 0 if table is None else table.stride(0), layer.dropped),
        *(tree.count, tree.tiles, tree.depths, tree.paths, rows, depth, parts),
        *(tree.counters, partials, float(layer.scale), float(layer.softcap or 0)),
        *(layer.window or UNLIMITED, layer.chunk or UNLIMITED, layer.sinks),
        *((None, 0) if bias is None else (bias.contiguous(), bias.shape[1])),
        *(*_by_head(layer.key_scale), *_by_head(layer.value_scale)),
        *(group, key_size, value_size, 0 if table is None else block_size, bool(layer.softcap)),
        *(TILE_ROWS, FEWEST_KEYS, *sizes),
    )
    grid = tiles * parts, key_heads, splits
    if stores and is_nested:
        return [
            Launch(attend_tree, (*grid[:2], 1), (1, 0, *arguments)),
            Launch(attend_tree, grid, (0, 1, *arguments)),
        ]
    return [Launch(attend_tree, grid, (int(stores), 1, *arguments))]


def _by_head(scale: Tensor | None) -> tuple[Tensor | None, int]:
    """A scale, and its stride from one key head to the next."""
    return scale, 0 if scale is None or scale.numel() == 1 else scale.stride(0)
