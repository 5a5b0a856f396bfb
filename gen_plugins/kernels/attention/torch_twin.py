"""Attention over a tree in plain torch, for any device. It has gradients, and never waits."""

import torch
from torch import Tensor

from gen_plugins.kernels.attention.inputs import Layer, Span, Tree

# Rows are taken in chunks, so that their scores and ancestors are at most this many numbers.
CHUNK_ON_CPU, CHUNK_ON_DEVICE = 1 << 20, 1 << 24


def attend(queries: Tensor, layer: Layer, tree: Tree, out: Tensor) -> None:
    """queries: [rows, heads, head size]. out: the same, with the values' head size."""
    chunk = CHUNK_ON_CPU if queries.is_cpu else CHUNK_ON_DEVICE
    dtype = torch.promote_types(queries.dtype, torch.float32)
    key_heads, size = layer.keys.shape[1], layer.keys.shape[3]
    count = tree.spans[-1].end_row if tree.spans else 0
    if count < tree.shape.rows:
        out[count : tree.shape.rows] = 0
    for nodes, new in (layer.node_keys, layer.new_keys), (layer.node_values, layer.new_values):
        if new is not None and count:
            slots = tree.paths[:count, -1].long()
            nodes.index_copy_(1, slots, new[:count].transpose(0, 1).to(nodes.dtype))
    for span in tree.spans:
        keys = _scaled(_prompt(layer.keys, layer, span).to(dtype), layer.key_scale)
        values = _scaled(_prompt(layer.values, layer, span).to(dtype), layer.value_scale)
        numbers = queries.shape[1] * keys.shape[1] + tree.paths.shape[1] * key_heads * size
        step = max(chunk // max(numbers, 1), 1)
        for first in range(span.first_row, span.end_row, step):
            rows = slice(first, min(first + step, span.end_row))
            # [key heads, rows, heads of a group, head size]
            grouped = queries[rows].to(dtype).unflatten(1, (key_heads, -1)).transpose(0, 1)
            paths, depths = tree.paths[rows], tree.depths[rows]
            mixed = _mix(grouped * layer.scale, keys, values, layer, span, paths, depths)
            out[rows] = mixed.transpose(0, 1).flatten(1, 2)


def _scaled(prompt: Tensor, scale: Tensor | None) -> Tensor:
    return prompt if scale is None else prompt * scale.view(-1, 1, 1)


def _prompt(blocks: Tensor, layer: Layer, span: Span) -> Tensor:
    """Gather what the nodes can see of one prompt: [key heads, positions, head size]."""
    first, end = layer.first_seen(span) - layer.dropped, span.end - layer.dropped
    if layer.table is None:
        return blocks[span.prompt, :, first:end]
    size = blocks.shape[2]
    own = blocks[layer.table[span.prompt, first // size : -(-end // size)]]
    return own.transpose(0, 1).flatten(1, 2)[:, first % size :][:, : end - first]


def _mix(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    layer: Layer,
    span: Span,
    paths: Tensor,
    depths: Tensor,
) -> Tensor:
    """Attend to one prompt and to the rows' paths: [key heads, rows, group, head size]."""
    key_heads, rows, group, _ = queries.shape
    length, depth = keys.shape[1], paths.shape[1]

    def ancestors(slots: Tensor) -> Tensor:
        return slots.index_select(1, paths.flatten()).unflatten(1, (rows, depth)).to(queries.dtype)

    scores = (queries.flatten(1, 2) @ keys.mT).unflatten(1, (rows, group))
    if depth:
        scores = torch.cat([scores, queries @ ancestors(layer.node_keys).mT], 3)
    if layer.softcap:
        scores = (scores / layer.softcap).tanh() * layer.softcap
    if depth:
        _apply_distances(scores, layer, span, depths[:, None], length)
    if layer.sinks is not None:
        sinks = layer.sinks.view(key_heads, 1, group, 1).expand(-1, rows, -1, -1)
        scores = torch.cat([scores, sinks.to(scores.dtype)], 3)
    weights = scores.softmax(3)
    if layer.dropout:
        weights = torch.nn.functional.dropout(weights, layer.dropout)
    mixed = (weights[..., :length].flatten(1, 2) @ values).unflatten(1, (rows, group))
    if depth:
        mixed += weights[..., length : length + depth] @ ancestors(layer.node_values)
    return mixed


def _apply_distances(scores: Tensor, layer: Layer, span: Span, depths: Tensor, length: int) -> None:
    """Add the bias, and hide what is past a row's own column, or outside its window or chunk."""
    distances = depths + (length - 1) - torch.arange(scores.shape[3], device=scores.device)
    if layer.bias is not None:
        bias = layer.bias[:, distances.clip(0, layer.bias.shape[1] - 1)]
        scores += bias.unflatten(0, (len(scores), -1)).transpose(1, 2)
    if layer.chunk:
        place_in_chunk = (depths + (span.end - span.first - 1)) % layer.chunk
        scores.masked_fill_((distances > place_in_chunk)[:, None], -torch.inf)
    if layer.window:
        scores.masked_fill_(((distances < 0) | (distances >= layer.window))[:, None], -torch.inf)
    else:
        scores[..., length:].masked_fill_(distances[:, None, length:] < 0, -torch.inf)
