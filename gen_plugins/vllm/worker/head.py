"""The model's output layer, whole or for a few tokens."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Array


class Head:
    def __init__(self, runner: Any) -> None:
        self._runner, self.vocab_size = runner, runner.vllm_config.model_config.get_vocab_size()
        self.can_narrow = False  # The trial at start decides.
        banned = getattr(runner, "masked_token_ids", None)
        self._banned: Array = np.empty(0, np.int64) if banned is None else banned.cpu().numpy()

    def whole(self, hidden: Tensor) -> Tensor:
        logits = self._runner.model.compute_logits(hidden)[:, : self.vocab_size]
        return _without(logits, self._banned)

    def narrow(self, columns: Array) -> "NarrowHead":
        return NarrowHead(
            self._runner.model, columns, np.flatnonzero(np.isin(columns, self._banned))
        )


class NarrowHead:
    """Each rank has some of the tokens' rows. It puts zeros for the others, and all are summed."""

    def __init__(self, model: Any, columns: Array, banned: Array) -> None:
        head, self._processor = model.lm_head, model.logits_processor
        head, self._banned = getattr(head, "base_layer", head), banned
        first, end = (
            head.shard_indices.org_vocab_start_index,
            head.shard_indices.org_vocab_end_index,
        )
        rows = send((columns - first).clip(0, end - first - 1).astype(np.int64), head.weight.device)
        self._is_foreign = send((columns < first) | (columns >= end), rows.device)
        self._is_sharded = end - first < head.org_vocab_size
        bias = getattr(head, "bias", None)
        self._weight, self._bias = head.weight[rows], None if bias is None else bias[rows]

    def __call__(self, hidden: Tensor) -> Tensor:
        dtype = getattr(self._processor, "head_dtype", None) or hidden.dtype
        bias = None if self._bias is None else self._bias.to(dtype)
        logits = torch.nn.functional.linear(hidden.to(dtype), self._weight.to(dtype), bias)
        if self._is_sharded:
            logits = get_tp_group().all_reduce(logits.masked_fill_(self._is_foreign, 0))
        if cap := self._processor.soft_cap:
            logits = (logits / cap).tanh() * cap
        return _without(logits * self._processor.scale, self._banned)


def _without(logits: Tensor, banned: Array) -> Tensor:
    if len(banned):
        logits.index_fill_(1, send(banned.astype(np.int64), logits.device), -torch.inf)
    return logits
