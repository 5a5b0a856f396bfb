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
    for span in tree.spans:
        keys, values = (_prompt(part, layer, span).to(dtype) for part in (layer.keys, layer.values))
        numbers = queries.shape[1] * keys.shape[1] + tree.paths.shape[1] * key_heads * size
        step = max(chunk // max(numbers, 1), 1)
        for first in range(span.first_row, span.end_row, step):
            rows = slice(first, min(first + step, span.end_row))
            # [key heads, rows, heads of a group, head size]
            grouped = queries[rows].to(dtype).unflatten(1, (key_heads, -1)).transpose(0, 1)
            paths, depths = tree.paths[rows], tree.depths[rows]
            mixed = _mix(grouped * layer.scale, keys, values, layer, paths, depths)
            out[rows] = mixed.transpose(0, 1).flatten(1, 2)


def _prompt(blocks: Tensor, layer: Layer, span: Span) -> Tensor:
    """[key heads, positions, head size]"""
    first, end = layer.first_seen(span) - layer.dropped, span.end - layer.dropped
    if layer.table is None:
        return blocks[span.prompt, :, first:end]
    size = blocks.shape[2]
    own = blocks[layer.table[span.prompt, first // size : -(-end // size)]]
    return own.transpose(0, 1).flatten(1, 2)[:, first % size :][:, : end - first]


def _mix(
    queries: Tensor, keys: Tensor, values: Tensor, layer: Layer, paths: Tensor, depths: Tensor
) -> Tensor:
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
        _apply_distances(scores, layer, depths[:, None] + length - 1, length)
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


def _apply_distances(scores: Tensor, layer: Layer, own: Tensor, length: int) -> None:
    """Add the bias, and hide what is past a row's `own` column or outside its window."""
    distances = own - torch.arange(scores.shape[3], device=scores.device)
    if layer.bias is not None:
        bias = layer.bias[:, distances.clip(0, layer.bias.shape[1] - 1)]
        scores += bias.unflatten(0, (len(scores), -1)).transpose(1, 2)
    if layer.window:
        scores.masked_fill_(((distances < 0) | (distances >= layer.window))[:, None], -torch.inf)
    else:
        scores[..., length:].masked_fill_(distances[:, None, length:] < 0, -torch.inf)
