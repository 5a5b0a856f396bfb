"""The "torch" backend, for any device. Its shapes are fixed, so it never waits for the device."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gen_plugins.kernels.device import DeviceNodes, on_device
from gen_plugins.trie._walk import CLOSED
from gen_plugins.trie.nodes import Nodes


def apply_bitmask(logits: Tensor, bitmask: Tensor, rows: Tensor | None) -> None:
    count, columns = logits.shape
    places = torch.arange(32, dtype=torch.int32, device=logits.device)
    allowed = (bitmask[:count, :, None] >> places & 1).flatten(1)[:, :columns]
    banned = pad(allowed, (0, columns - allowed.shape[1])) == 0
    if rows is not None:
        banned &= _flags(rows[None], (rows[None] >= 0) & (rows[None] < count), count).T
    logits.masked_fill_(banned, -torch.inf)


def mask_rows(
    logits: Tensor,
    nodes: Nodes,
    tokens: Tensor,
    lengths: Tensor,
    eos_token_ids: tuple[int, ...],
    rows: Tensor | None,
) -> int:
    device = logits.device
    arrays, at = on_device(nodes, device), walk(nodes, tokens, lengths)
    _, wanted, chosen = candidates(arrays, at, max(nodes.fan_outs), arrays.eos(eos_token_ids))
    allowed = _flags(wanted, chosen & (wanted < logits.shape[1]), logits.shape[1])
    banned = ~allowed
    if rows is not None:  # Give each listed row its own mask, and the others an empty one.
        targets = torch.where((rows >= 0) & (rows < len(logits)), rows, len(logits))
        entries = torch.full((len(logits) + 1,), len(rows), device=device)
        entries.scatter_(0, targets, torch.arange(len(rows), device=device))
        allowed, banned = (pad(flags, (0, 0, 0, 1))[entries[:-1]] for flags in (allowed, banned))
    logits.masked_fill_(banned, -torch.inf)
    is_stuck = logits.amax(1, keepdim=True) == -torch.inf
    logits.masked_fill_(allowed & is_stuck, 0)
    return int(is_stuck.sum()) if logits.is_cpu else 0


def candidates(
    arrays: DeviceNodes, at: Tensor, fan_out: int, eos: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """List what may follow each node of `at`, padded to `fan_out` children.

    Returns the children [nodes, fan_out], their tokens followed by `eos` [nodes, fan_out + eos],
    and whether each of those tokens is allowed.
    """
    first, counts = arrays.children(at)
    places = torch.arange(fan_out, device=at.device)
    children = (first[:, None] + places).clip(max=len(arrays.tokens) - 1)
    is_open = (places < counts[:, None]) & (arrays.reach_of(children) < CLOSED)
    ends, eos = (at < 0) | (arrays.reach_of(at) == 0), eos.expand(len(at), -1)
    wanted = torch.cat([arrays.tokens[children], eos], 1)
    return children, wanted, torch.cat([is_open, ends[:, None].expand_as(eos)], 1)


def walk(nodes: Nodes, tokens: Tensor, lengths: Tensor) -> Tensor:
    """The node of each row, or -1 off the trie."""
    arrays, last = on_device(nodes, tokens.device), len(nodes.tokens) - 1
    depths = min(tokens.shape[1], len(nodes.fan_outs))
    at = torch.where((lengths >= 0) & (lengths <= depths), 0, -1)
    for depth in range(depths):
        token, (child, counts) = tokens[:, depth], arrays.children(at)
        end = child + counts
        for bit in reversed(range((nodes.fan_outs[depth] - 1).bit_length())):
            probe = child + (1 << bit)
            onward = (probe < end) & (arrays.tokens[probe.clip(max=last)] <= token)
            child = torch.where(onward, probe, child)
        found = (counts > 0) & (arrays.tokens[child.clip(max=last)] == token)
        at = torch.where(depth < lengths, torch.where(found, child, -1), at)
    return torch.where(arrays.reach_of(at) < CLOSED, at, -1)


def _flags(indices: Tensor, chosen: Tensor, width: int) -> Tensor:
    """[rows, width], true at the chosen indices of each row."""
    flags = torch.zeros(len(indices), width + 1, dtype=torch.bool, device=indices.device)
    return flags.scatter_(1, torch.where(chosen, indices, width), True)[:, :width]
