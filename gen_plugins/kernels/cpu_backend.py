"""The "cpu" backend: hands torch's memory to the compiled loops."""

import numpy as np
from torch import Tensor

from gen_plugins.kernels import _cpu
from gen_plugins.kernels.bits import as_bits
from gen_plugins.rows.arrays import Array
from gen_plugins.trie.nodes import Nodes


def _row_list(rows: Tensor | None, count: int) -> Array:
    return np.arange(count) if rows is None else rows.numpy()


def apply_bitmask(logits: Tensor, bitmask: Tensor, rows: Tensor | None) -> None:
    bits, banned = as_bits(logits)
    _cpu.apply_bitmask(bits.numpy(), bitmask.numpy(), _row_list(rows, len(logits)), banned)


def mask_rows(
    logits: Tensor,
    nodes: Nodes,
    tokens: Tensor,
    lengths: Tensor,
    eos_token_ids: tuple[int, ...],
    rows: Tensor | None,
) -> int:
    bits, banned = as_bits(logits)
    history = tokens.long().numpy(), lengths.long().numpy()
    eos = np.array(eos_token_ids, np.int64)
    chosen = _row_list(rows, len(tokens))
    return _cpu.mask_rows(bits.numpy(), nodes.walker, *history, eos, chosen, banned)
