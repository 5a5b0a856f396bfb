"""Picks each row's most likely candidates, at any fan-out, without leaving the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gen_plugins.kernels.device import send
from gen_plugins.trie.arrays import Array


class Candidates(NamedTuple):
    tokens: Array
    sure: int  # This many, at the end of `tokens`, are kept whatever they score.
    keep: int  # How many to keep in all.


def shortlist(logits: Tensor, totals: Tensor, rows: Sequence[Candidates]) -> tuple[Tensor, Tensor]:
    """The places in its `tokens` of each row's first `keep`, and their log-probabilities.

    logits: [rows, vocabulary]. totals: [rows], their log-sum-exp. Both results are
    [rows, the largest keep]. Of equal candidates, the earlier comes first.
    """
    width = max(len(row.tokens) for row in rows)
    table = np.zeros((len(rows), width + 2), np.int32)
    for line, (tokens, sure, _) in zip(table, rows, strict=True):
        line[: len(tokens)], line[width:] = tokens, (len(tokens) - sure, len(tokens))
    wanted, first_sure, count = send(table, logits.device).long().split([width, 1, 1], 1)
    logprobs = logits.gather(1, wanted).float() - totals[:, None]
    logprobs = torch.where(logprobs < torch.inf, logprobs, -torch.inf)
    # Half precision makes ties common, and topk breaks them as it likes. So rank by one integer:
    # the bits of -logprob, which order as it does, and below them the place.
    places = torch.arange(width, device=logits.device)
    costs = logprobs.abs().view(torch.int32).long()
    costs = costs.masked_fill_(places >= first_sure, -1).masked_fill_(places >= count, 2**31 - 1)
    best = (costs << 32 | places).topk(max(row.keep for row in rows), largest=False).indices
    return best, logprobs.gather(1, best)
