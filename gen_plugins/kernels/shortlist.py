"""Picks each row's most likely candidates, at any fan-out, without leaving the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gen_plugins.kernels.device import row_numbers, send
from gen_plugins.rows.arrays import Array, starts_of


class Candidates(NamedTuple):
    tokens: Array
    sure: int  # This many, at the start of `tokens`, are kept whatever they score.
    keep: int  # How many to keep in all.


def shortlist(
    logits: Tensor, totals: Tensor, rows: Sequence[Candidates], at: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The places in its `tokens` of each row's first `keep`, and their log-probabilities.

    logits: [rows, vocabulary], or more rows, of which `at` picks these. totals: [rows], their
    log-sum-exp. Both results are [rows, the largest keep], and past a row's own they mean nothing.
    Of equal candidates the earlier comes first, and NaN comes before all, so that it is noticed.
    """
    device, counts = logits.device, np.array([len(row.tokens) for row in rows])
    firsts, sure = send(np.array([starts_of(counts)[:-1], [row.sure for row in rows]]), device)
    owners = row_numbers(counts, device)
    tokens = send(np.concatenate([row.tokens for row in rows]), device)
    logprobs = logits[owners if at is None else at[owners], tokens].float() - totals[owners]
    # Half precision makes ties common, so the sort is stable. It is by one integer: the row, and
    # below it the bits of -logprob, which order as it does.
    is_sure = torch.arange(len(tokens), device=logits.device) < (firsts + sure)[owners]
    costs = logprobs.abs().view(torch.int32) + 1
    costs.masked_fill_(is_sure | logprobs.isnan(), 0)
    order = (owners << 32 | costs).argsort(stable=True)
    ranks = torch.arange(max(row.keep for row in rows), device=logits.device)
    best = order[(firsts[:, None] + ranks).clip(max=len(tokens) - 1)]
    return best - firsts[:, None], logprobs[best]
