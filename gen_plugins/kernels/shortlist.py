"""Picks each row's most likely candidates, at any fan-out, without leaving the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gen_plugins.kernels.device import row_numbers, send
from gen_plugins.rows.arrays import Array, starts_of


def shortlist(
    logits: Tensor,
    totals: Tensor,
    candidates: Sequence[Array],
    sure: Sequence[int],
    keep: int,
    at: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The places of each row's best `keep` among its `candidates`, and their log-probabilities.

    A row's first `sure` candidates are kept whatever they score.
    logits: [rows, vocabulary], or more rows, of which `at` picks these. totals: [rows], their
    log-sum-exp. Both results are [rows, keep], and past a row's candidates they mean nothing.
    Of equal candidates the earlier comes first, and NaN comes before all, so that it is noticed.
    """
    device, counts = logits.device, np.array(list(map(len, candidates)))
    firsts, sure_counts = send(np.array([starts_of(counts)[:-1], sure]), device)
    owners = row_numbers(counts, device)
    tokens = send(np.concatenate(candidates), device)
    logprobs = logits[owners if at is None else at[owners], tokens].float() - totals[owners]
    # Half precision makes ties common, so the sort is stable. It is by one integer: the row, and
    # below it the bits of -logprob, which order as it does.
    is_sure = torch.arange(len(tokens), device=logits.device) < (firsts + sure_counts)[owners]
    costs = logprobs.abs().view(torch.int32) + 1
    costs.masked_fill_(is_sure | logprobs.isnan(), 0)
    order = (owners << 32 | costs).argsort(stable=True)
    ranks = torch.arange(keep, device=logits.device)
    best = order[(firsts[:, None] + ranks).clip(max=len(tokens) - 1)]
    return best - firsts[:, None], logprobs[best]
