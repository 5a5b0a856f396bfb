"""The "triton" backend: launches the trie's kernels. Nothing here copies from the host or waits."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from gen_plugins.kernels import triton_kernels
from gen_plugins.kernels.bits import as_bits
from gen_plugins.kernels.device import on_device
from gen_plugins.trie.nodes import Nodes

INTERPRETED = not isinstance(triton_kernels.apply_bitmask, triton.runtime.JITFunction)
TILE = 4096  # Columns that one program masks, or sums at once.
LANES = 512  # Children that one program compares at once.


class Launch(NamedTuple):
    """A kernel call as data, so that it can also be compiled where there is no GPU."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]


def apply_bitmask(logits: Tensor, bitmask: Tensor, rows: Tensor | None) -> None:
    run_launches(logits.device, bitmask_launches(logits, bitmask, rows))


def mask_rows(
    logits: Tensor,
    nodes: Nodes,
    tokens: Tensor,
    lengths: Tensor,
    eos_token_ids: tuple[int, ...],
    rows: Tensor | None,
) -> int:
    run_launches(logits.device, trie_launches(logits, nodes, tokens, lengths, eos_token_ids, rows))
    return 0


def bitmask_launches(
    logits: Tensor, bitmask: Tensor, rows: Tensor | None, *, by_entry: bool = False
) -> Iterator[Launch]:
    programs = len(logits if rows is None else rows) * triton.cdiv(logits.shape[1], TILE)
    arguments = (*_shared_arguments(logits, bitmask, rows), by_entry and rows is not None, TILE)
    yield Launch(triton_kernels.apply_bitmask, (programs,), arguments)


def trie_launches(
    logits: Tensor,
    nodes: Nodes,
    tokens: Tensor,
    lengths: Tensor,
    eos_token_ids: tuple[int, ...],
    rows: Tensor | None,
) -> Iterator[Launch]:
    trie = on_device(nodes, logits.device)
    shape = (len(tokens), triton.cdiv(logits.shape[1], 32))
    bitmask = torch.empty(shape, dtype=torch.int32, device=logits.device)
    tokens = tokens if tokens.stride(1) == 1 else tokens.contiguous()
    arguments = (
        *_shared_arguments(logits, bitmask, rows),
        *(tokens, tokens.stride(0), tokens.shape[1], lengths.contiguous()),
        *(trie.tokens, trie.offsets, len(trie.offsets) - 1, trie.reach, len(trie.reach)),
        *(trie.changed, trie.changed_reach, len(trie.changed)),
        *(trie.eos(eos_token_ids), len(eos_token_ids), LANES),
    )
    yield Launch(triton_kernels.fill_bitmask, (len(tokens),), arguments)
    yield from bitmask_launches(logits, bitmask, rows, by_entry=True)


def score_launch(
    count: int,
    logits: Tensor,
    totals: Tensor | None,
    columns: Tensor | None,
    beams: Tensor,
    prompts: Tensor,
    scores: Tensor,
    keys: Tensor | None,
) -> Launch:
    """`score_moves` for `count` beams. Stand-ins, which are never used, spare more compilations."""
    arguments = (
        *(logits, logits.stride(0), logits.shape[1]),
        *((_stand_in(logits.device), 0) if totals is None else (totals, 1)),
        *((beams, 0) if columns is None else (columns, len(columns))),
        *(beams, prompts, prompts.stride(0), scores),
        *((_stand_in(logits.device), 0) if keys is None else (keys, 1)),
    )
    return Launch(triton_kernels.score_moves, (count,), (*arguments, TILE, LANES))


@cache
def _stand_in(device: torch.device) -> Tensor:
    return torch.empty(1, dtype=torch.float32, device=device)


def _shared_arguments(logits: Tensor, bitmask: Tensor, rows: Tensor | None) -> tuple[Any, ...]:
    bits, banned = as_bits(logits)
    return bits, bits.stride(0), *bits.shape, banned, rows, bitmask, bitmask.shape[1]


def run_launches(device: torch.device, launches: Iterable[Launch]) -> None:
    """Every launch of ours, attention's too, goes through here, so that a test can record them."""
    # The interpreter computes in NumPy, which would warn of each infinity and NaN.
    with torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore"):
        for kernel, grid, arguments in launches:
            kernel[grid](*arguments)
