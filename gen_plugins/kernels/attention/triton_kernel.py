"""Attention over a tree as one Triton kernel, and its launch.

A program serves one key head and one tile of queries that hang from the same prompt. It reads the
prompt once for the whole tile, with matrix products, and then each query's own ancestors.
"""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from gen_plugins.kernels.attention.inputs import Layer, Tree
from gen_plugins.kernels.device import send
from gen_plugins.kernels.triton_backend import Launch, run_launches

NO_WINDOW = 2**30


@triton.jit
def _adjusted(
    scores: tl.tensor,
    distances: tl.tensor,
    seen: tl.tensor,
    softcap: tl.tensor,
    bias: tl.tensor,
    distance_count: tl.tensor,
    CAPPED: tl.constexpr,
) -> tl.tensor:
    """`bias` points at each query's own row of the bias."""
    if CAPPED:  # tanh, which the interpreter lacks.
        scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
    if bias is not None:
        scores += tl.load(bias + distances, seen & (distances < distance_count), 0.0).to(tl.float32)
    return tl.where(seen, scores, float("-inf"))


@triton.jit(
    do_not_specialize=["table_row", "block_size", "dropped", "window", "depth", "distance_count"],
    do_not_specialize_on_alignment=["table", "tiles", "paths", "depths", "sinks", "bias"],
)
def attend_tree(
    queries: tl.tensor,
    query_row: tl.tensor,  # After each tensor come its strides, named for their dimensions.
    query_head: tl.tensor,
    out: tl.tensor,
    out_row: tl.tensor,
    out_head: tl.tensor,
    keys: tl.tensor,
    key_block: tl.tensor,
    key_head: tl.tensor,
    key_position: tl.tensor,
    values: tl.tensor,
    value_block: tl.tensor,
    value_head: tl.tensor,
    value_position: tl.tensor,
    node_keys: tl.tensor,
    node_key_head: tl.tensor,
    node_key_slot: tl.tensor,
    node_values: tl.tensor,
    node_value_head: tl.tensor,
    node_value_slot: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    block_size: tl.tensor,
    dropped: tl.tensor,
    tiles: tl.tensor,
    paths: tl.tensor,
    depths: tl.tensor,
    depth: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    softcap: tl.tensor,
    sinks: tl.tensor,
    bias: tl.tensor,
    distance_count: tl.tensor,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CAPPED: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    TILE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    # Queries are numbered row by row, and within a row by their place in the head's group.
    tile, head = tiles + 5 * tl.program_id(0), tl.program_id(1).to(tl.int64)
    numbers = tl.load(tile) + tl.arange(0, TILE)
    real = numbers < tl.load(tile + 1)
    prompt, first, end = tl.load(tile + 2).to(tl.int64), tl.load(tile + 3), tl.load(tile + 4)
    rows, heads = (numbers // GROUP).to(tl.int64), head * GROUP + numbers % GROUP
    key_lanes, value_lanes = tl.arange(0, KEY_LANES)[None, :], tl.arange(0, VALUE_LANES)[None, :]
    in_key, in_value = key_lanes < KEY_SIZE, value_lanes < VALUE_SIZE
    at = queries + (rows * query_row + heads * query_head)[:, None] + key_lanes
    query = tl.load(at, real[:, None] & in_key, 0.0)
    own_depth = tl.load(depths + rows, real, 1)
    own_bias = None
    if bias is not None:
        own_bias = bias + (heads * distance_count)[:, None]

    # A running softmax: the largest score so far, and the sums relative to it.
    top, total = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, VALUE_LANES], tl.float32)
    if sinks is not None:
        top, total = tl.load(sinks + heads).to(tl.float32), total + 1

    for start in range(tl.maximum(tl.maximum(first, dropped), end - window + 1), end, STRIDE):
        positions = start + tl.arange(0, STRIDE)
        inside, places = positions < end, positions - dropped
        if table is None:
            blocks = prompt
        else:
            blocks = tl.load(table + prompt * table_row + places // block_size, inside, 0)
            blocks, places = blocks.to(tl.int64), places % block_size
        key_at = keys + (blocks * key_block + head * key_head + places * key_position)[:, None]
        key = tl.load(key_at + key_lanes, inside[:, None] & in_key, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        distances = (end + own_depth - 1)[:, None] - positions[None, :]
        seen = inside[None, :] & (distances < window)
        scores = _adjusted(scores, distances, seen, softcap, own_bias, distance_count, CAPPED)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        offsets = blocks * value_block + head * value_head + places * value_position
        value = tl.load(values + offsets[:, None] + value_lanes, inside[:, None] & in_value, 0.0)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], "ieee")
        top, total = higher, total * decay + tl.sum(weights, 1)

    for level in range(depth):
        back = (own_depth - 1 - level)[:, None]
        visible = real[:, None] & (back >= 0) & (back < window)
        slots = tl.load(paths + rows * depth + level, real, 0).to(tl.int64)[:, None]
        node_key_at = node_keys + head * node_key_head + slots * node_key_slot + key_lanes
        node_key = tl.load(node_key_at, visible & in_key, 0.0).to(tl.float32)
        score = tl.sum(query.to(tl.float32) * node_key, 1)[:, None] * scale
        score = tl.max(
            _adjusted(score, back, visible, softcap, own_bias, distance_count, CAPPED), 1
        )
        new_top = tl.maximum(top, score)
        weight, shrink = tl.exp(score - new_top), tl.exp(top - new_top)
        node_value_at = node_values + head * node_value_head + slots * node_value_slot + value_lanes
        node_value = tl.load(node_value_at, visible & in_value, 0.0).to(tl.float32)
        mixed = mixed * shrink[:, None] + weight[:, None] * node_value
        top, total = new_top, total * shrink + weight

    mixed = (mixed / tl.where(real, total, 1.0)[:, None]).to(out.dtype.element_ty)
    out_at = out + (rows * out_row + heads * out_head)[:, None] + value_lanes
    tl.store(out_at, mixed, real[:, None] & in_value)


def attend(queries: Tensor, layer: Layer, tree: Tree, out: Tensor) -> None:
    """As the torch twin does. Nothing here waits for the device."""
    run_launches(queries.device, [launch(queries, layer, tree, out)])


def launch(queries: Tensor, layer: Layer, tree: Tree, out: Tensor) -> Launch:
    _, key_heads, block_size, key_size = layer.keys.shape
    value_size, group = layer.values.shape[3], queries.shape[1] // key_heads
    lanes = [max(triton.next_power_of_2(size), 16) for size in (key_size, value_size)]
    # Smaller tiles for large heads, so that three stages of keys and values fit shared memory.
    row_bytes = max(lanes) * queries.element_size()
    tile, stride = (64, 64) if row_bytes <= 256 else (32, 32) if row_bytes <= 512 else (16, 16)
    tiles, bias = _tiles(tree, group, tile), layer.bias
    arguments = (
        *(queries, *queries.stride()[:2], out, *out.stride()[:2]),
        *(layer.keys, *layer.keys.stride()[:3], layer.values, *layer.values.stride()[:3]),
        *(layer.node_keys, *layer.node_keys.stride()[:2]),
        *(layer.node_values, *layer.node_values.stride()[:2]),
        *(layer.table, 0 if layer.table is None else layer.table.stride(0)),
        *(block_size, layer.dropped, tiles, tree.paths, tree.depths, tree.paths.shape[1]),
        *(float(layer.scale), layer.window or NO_WINDOW, float(layer.softcap or 0), layer.sinks),
        *((None, 0) if bias is None else (bias.contiguous(), bias.shape[1])),
        *(group, key_size, value_size, bool(layer.softcap), *lanes, tile, stride),
    )
    return Launch(attend_tree, (len(tiles), key_heads), arguments)


def _tiles(tree: Tree, group: int, size: int) -> Tensor:
    """int32 [tiles, 5]: a span for each tile, with its queries' numbers in place of rows."""
    if (group, size) not in tree.tiles:
        tiles = [
            (number, span.end_row * group, span.prompt, span.first, span.end)
            for span in tree.spans
            for number in range(span.first_row * group, span.end_row * group, size)
        ]
        tree.tiles[group, size] = send(np.array(tiles, np.int32), tree.depths.device)
    return tree.tiles[group, size]
