"""The model's output layer, whole or for a few tokens. Each turns hidden states into logits."""

from typing import Any

import torch
from torch import Tensor

from gen_plugins.runtime.columns import Columns
from gen_plugins.runtime.self_check import Unsupported, is_plain
from gen_plugins.vllm.compat import get_tp_group

# The `quant_method`s that leave the weight as [tokens, hidden size]. Others transpose or pack it.
_PLAIN_METHODS = "UnquantizedEmbeddingMethod", "UnquantizedLinearMethod"


class WholeHead:
    def __init__(self, runner: Any) -> None:
        self._runner, self.width = runner, runner.vllm_config.model_config.get_vocab_size()

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = self._runner.model.compute_logits(hidden)[:, : self.width]
        if (banned := _banned(self._runner)) is not None:
            logits.index_fill_(1, banned.long(), -torch.inf)
        return logits


class NarrowHead:
    """Each rank has some of the tokens' rows. It puts zeros for the others, and all are summed."""

    def __init__(self, runner: Any, columns: Columns) -> None:
        model = runner.model
        model = model if hasattr(model, "lm_head") else model.get_language_model()
        head, self._processor = model.lm_head, model.logits_processor
        head, self.width = getattr(head, "base_layer", head), len(columns)
        _check_plain(head)
        shard, tokens = head.shard_indices, columns.on(runner.device)
        first, end = shard.org_vocab_start_index, shard.org_vocab_end_index
        self._is_foreign = None
        if end - first < head.org_vocab_size:
            self._is_foreign = (tokens < first) | (tokens >= end)
        banned = _banned(runner)
        self._is_banned = None if banned is None else (tokens[:, None] == banned).any(1)
        rows, bias = (tokens - first).clip(0, end - first - 1), getattr(head, "bias", None)
        self._dtype = getattr(self._processor, "head_dtype", None) or head.weight.dtype
        self._weight = head.weight[rows].to(self._dtype)
        self._bias = None if bias is None else bias[rows].to(self._dtype)

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = torch.nn.functional.linear(hidden.to(self._dtype), self._weight, self._bias)
        if self._is_foreign is not None:
            logits = get_tp_group().all_reduce(logits.masked_fill_(self._is_foreign, 0))
        if cap := self._processor.soft_cap:
            logits = (logits / cap).tanh() * cap
        if self._processor.scale != 1:
            logits *= self._processor.scale
        banned = self._is_banned
        return logits if banned is None else logits.masked_fill_(banned, -torch.inf)


def _check_plain(head: Any) -> None:
    """On CUDA, an index out of range is an assertion on the device, which ends the engine."""
    if (method := type(getattr(head, "quant_method", None)).__name__) not in _PLAIN_METHODS:
        raise Unsupported(f"it is quantized, by {method}")
    rows, bias = head.num_embeddings_per_partition, getattr(head, "bias", None)
    for tensor, shape in (head.weight, (rows, head.embedding_dim)), (bias, (rows,)):
        if tensor is not None and (tensor.shape != shape or not is_plain(tensor.data)):
            raise Unsupported(f"it holds {tensor.dtype} {list(tensor.shape)}, not {list(shape)}")


def _banned(runner: Any) -> Tensor | None:
    """The tokens that the engine never generates. vLLM 0.34 has none."""
    return getattr(runner, "masked_token_ids", None)
