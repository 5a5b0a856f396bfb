"""Attention over a tree in plain torch, for any device. It has gradients, and never waits.

The rows are cut into *tiles* of one size, each of one prompt. Many tiles then attend as one batch
of matrix products, so the number of operations grows with the memory and not with the prompts.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gen_plugins.kernels.attention.inputs import Layer, Tree
from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Array, spans

# The tiles of one batch have at most about this many scores, keys and ancestors' keys together.
CHUNK_ON_CPU, CHUNK_ON_DEVICE = 1 << 21, 1 << 25
# With fewer multiplications than this, torch's product of matrices is a slow plain loop on a CPU.
_LEAST_FOR_BLAS = 400


class _Tiles(NamedTuple):
    """Tiles that attend together. All layers of one kind share this."""

    rows: slice  # The tree's rows that the tiles hold.
    shape: tuple[int, int]  # How many tiles there are, and how many rows each has.
    # If some tile is short, it repeats its last row. These go from the rows to the tiles and back.
    padded: Tensor | None
    real: Tensor | None
    # What picks the prompts' keys. Tensors are int64: [tiles], and [tiles, positions].
    prompts: slice | Tensor
    positions: slice | Tensor
    slots: Tensor  # int64 [tiles * rows * depth]: the paths.
    # [tiles, 1, rows, 1, positions + depth]: how far back each key is, and whether it is hidden.
    distances: Tensor
    is_hidden: Tensor | None


def attend(queries: Tensor, layer: Layer, tree: Tree, out: Tensor) -> None:
    """queries: [rows, heads, head size]. out: the same, with the values' head size."""
    count = tree.spans[-1].end_row if tree.spans else 0
    if count < tree.shape.rows:
        out[count : tree.shape.rows] = 0
    if not count:
        return
    for nodes, new in (layer.node_keys, layer.new_keys), (layer.node_values, layer.new_values):
        if new is not None:
            slots = tree.paths[:count, -1].long()
            nodes[:, slots] = new[:count].transpose(0, 1).to(nodes.dtype)
    sizes = queries.shape[1], layer.keys.shape[1] * layer.keys.shape[3]
    kind = *sizes, layer.table is None, layer.dropped, layer.window, layer.chunk
    if kind not in tree.derived:
        tree.derived[kind] = _cut(layer, tree, *sizes)
    dtype = torch.promote_types(queries.dtype, torch.float32)
    for tiles in tree.derived[kind]:
        own = queries[tiles.rows].to(dtype) * layer.scale
        own = own if tiles.padded is None else own.index_select(0, tiles.padded)
        grouped = own.view(*tiles.shape, layer.keys.shape[1], -1, own.shape[2]).transpose(1, 2)
        mixed = _mix(grouped, layer, tiles).transpose(1, 2).flatten(0, 1).flatten(1, 2)
        out[tiles.rows] = mixed if tiles.real is None else mixed.index_select(0, tiles.real)


def _cut(layer: Layer, tree: Tree, heads: int, key_numbers: int) -> list[_Tiles]:
    first_rows, end_rows, prompts, firsts, ends = np.array(tree.spans).T
    counts, seen = end_rows - first_rows, layer.first_seen(firsts, ends)
    chunk, length = CHUNK_ON_CPU if tree.paths.is_cpu else CHUNK_ON_DEVICE, (ends - seen).max()
    row_numbers = max(heads * length + tree.shape.depth * key_numbers, 1)
    size = counts.max() if counts.max() <= 1.5 * counts.mean() else np.ceil(counts.mean() / 2)
    size = -(-counts.max() // -(-counts.max() // int(np.clip(chunk // row_numbers, 1, size))))
    each = -(-counts // size)
    owners = np.arange(len(counts)).repeat(each)
    starts = first_rows[owners] + size * spans(0 * each, each)
    table = np.array([starts, np.minimum(starts + size, end_rows[owners])])
    table = np.vstack([table, np.array([prompts, firsts, seen, ends])[:, owners]])
    step = max(chunk // (size * row_numbers + length * key_numbers), 1)
    return [_tiles(layer, tree, table[:, at : at + step]) for at in range(0, len(owners), step)]


def _tiles(layer: Layer, tree: Tree, table: Array) -> _Tiles:
    """`table` has a column for each tile."""
    (starts, stops, prompts, firsts, seen, ends), device = table, tree.paths.device
    rows, size = slice(int(starts[0]), int(stops[-1])), int((stops - starts).max())
    paths, depths, padded, real = tree.paths[rows], tree.depths[rows], None, None
    if len(starts) * size > len(paths):
        places = starts[:, None] + np.arange(size)
        padded = send(np.minimum(places, stops[:, None] - 1).ravel() - rows.start, device)
        real = send(np.flatnonzero(places < stops[:, None]), device)
        paths, depths = paths[padded], depths[padded]

    # Distances count back from a prompt's end, so the prompts are lined up by their ends. A batch
    # that a model has padded is used as it lies: its padding is hidden, but holds numbers.
    length, depth = int((ends - seen).max()), paths.shape[1]
    is_lined_up = ends.min() == ends.max() or (not depth and seen.min() == seen.max())
    of_prompts: slice | Tensor = slice(int(prompts[0]), int(prompts[-1]) + 1)
    positions: slice | Tensor
    if is_lined_up and layer.table is None:
        lefts = np.full(len(seen), first := int(seen.min()))
        positions = slice(first - layer.dropped, first - layer.dropped + length)
    else:  # A shorter prompt repeats its first position, since what lies before it may be NaN.
        lefts = ends - length
        places = np.maximum(lefts[:, None] + np.arange(length), seen[:, None])
        positions = send((np.minimum(places, ends[:, None] - 1) - layer.dropped).clip(0), device)
    if isinstance(positions, Tensor) or (np.diff(prompts) != 1).any():
        of_prompts = send(prompts.copy(), device)

    depths, columns = depths.view(-1, 1, size, 1, 1), torch.arange(length + depth, device=device)
    distances, hidden = depths + (length - 1) - columns, []
    bounds = send(np.array([seen - lefts, ends - lefts, ends - firsts - 1]), device)
    first_column, end_column, last_place = bounds.view(3, -1, 1, 1, 1, 1)
    if (ends - seen).min() < length:
        hidden += [columns < first_column] + ([] if depth else [columns >= end_column])
    if depth:
        hidden.append(distances < 0)
        hidden += [distances >= layer.window] if layer.window else []
        hidden += [distances > (depths + last_place) % layer.chunk] if layer.chunk else []
    is_hidden = reduce(torch.logical_or, hidden) if hidden else None
    slots, shape = paths.flatten().long(), (len(starts), size)
    return _Tiles(rows, shape, padded, real, of_prompts, positions, slots, distances, is_hidden)


def _of_prompts(blocks: Tensor, scale: Tensor | None, layer: Layer, tiles: _Tiles) -> Tensor:
    """The keys or the values that the tiles can see: [tiles, key heads, positions, head size]."""
    prompts, positions = tiles.prompts, tiles.positions
    if isinstance(positions, slice):
        found = blocks[:, :, positions]
        found = found[prompts] if isinstance(prompts, slice) else found.index_select(0, prompts)
    else:
        owners, size = torch.as_tensor(prompts)[:, None], blocks.shape[2]
        if layer.table is not None:
            owners, positions = layer.table[owners, positions // size], positions % size
        found = blocks[owners, :, positions].transpose(1, 2)
    return found if scale is None else found.float() * scale.view(-1, 1, 1)


def _ancestors(slots: Tensor, tiles: _Tiles) -> Tensor:
    """The keys or the values on each row's path: [key heads, tiles, rows, depth, head size]."""
    return slots.index_select(1, tiles.slots).unflatten(1, (*tiles.shape, -1))


def _mix(queries: Tensor, layer: Layer, tiles: _Tiles) -> Tensor:
    """Attend to the prompts and the paths. queries: [tiles, key heads, rows, group, head size]."""
    _, key_heads, rows, group, _ = queries.shape
    keys = _of_prompts(layer.keys, layer.key_scale, layer, tiles).to(queries.dtype)
    values = _of_prompts(layer.values, layer.value_scale, layer, tiles).to(queries.dtype)
    length, has_paths = keys.shape[2], len(tiles.slots) > 0

    scores = (queries.flatten(2, 3) @ keys.mT).unflatten(2, (rows, group))
    if has_paths:
        own, above = queries.transpose(0, 1), _ancestors(layer.node_keys, tiles).to(queries.dtype)
        is_tiny = group * above.shape[3] * above.shape[4] < _LEAST_FOR_BLAS
        on_paths = (own[..., None, :] * above[:, :, :, None]).sum(5) if is_tiny else own @ above.mT
        scores = torch.cat([scores, on_paths.transpose(0, 1)], 4)
    if layer.softcap:
        scores = (scores / layer.softcap).tanh() * layer.softcap
    if has_paths and layer.bias is not None:
        bias = layer.bias[:, tiles.distances[:, 0, :, 0].clip(0, layer.bias.shape[1] - 1)]
        scores += bias.unflatten(0, (key_heads, group)).permute(2, 0, 3, 1, 4)
    if tiles.is_hidden is not None:
        scores.masked_fill_(tiles.is_hidden, -torch.inf)
    end = scores.shape[4]
    if layer.sinks is not None:
        sinks = layer.sinks.view(key_heads, 1, group, 1).expand(*scores.shape[:4], 1)
        scores = torch.cat([scores, sinks.to(scores.dtype)], 4)
    weights = scores.softmax(4)
    if layer.dropout:
        weights = torch.nn.functional.dropout(weights, layer.dropout)
    mixed = (weights[..., :length].flatten(2, 3) @ values).unflatten(2, (rows, group))
    if has_paths:
        own, above = weights[..., length:end], _ancestors(layer.node_values, tiles).to(mixed.dtype)
        if is_tiny:
            for weight, value in zip(own.unbind(4), above.transpose(0, 1).unbind(3), strict=True):
                mixed.addcmul_(weight[..., None], value[:, :, :, None])
        else:
            mixed += (own.transpose(0, 1) @ above).transpose(0, 1)
    return mixed
