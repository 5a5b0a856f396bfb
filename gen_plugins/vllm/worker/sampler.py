"""Answers beam steps with the exact log-probabilities of their best candidates."""

import copy
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gen_plugins.kernels.device import send
from gen_plugins.kernels.shortlist import shortlist
from gen_plugins.kernels.totals import log_totals
from gen_plugins.vllm import wire
from gen_plugins.vllm.compat import LogprobsTensors
from gen_plugins.vllm.compat.hooks import Original

# On a sampler: each request's message, by its row in the model runner's tables.
MESSAGES = wire.AddedAttribute[dict[int, wire.Message]]("messages")


def add_request(
    original: Original, sampler: Any, req_idx: int, sampling_params: Any, *args: Any, **kwargs: Any
) -> Any:
    """Notes each request's beam step or search by its row in the runner's tables."""
    if (known := MESSAGES.get(sampler)) is None:
        MESSAGES.set(sampler, known := {})
    known.pop(req_idx, None)
    if isinstance(message := wire.received(sampling_params), wire.BeamStep | wire.Search):
        known[req_idx] = message
        sampling_params = copy.copy(sampling_params)
        sampling_params.logprobs = None  # vLLM's own top-k would only be thrown away.
    return original(sampler, req_idx, sampling_params, *args, **kwargs)


def sample(
    original: Original, sampler: Any, logits: Tensor, input_batch: Any, *args: Any, **kwargs: Any
) -> Any:
    """Wraps the sampler, and the one that checks drafts, which holds the first."""
    known = MESSAGES.get(getattr(sampler, "sampler", sampler)) or {}
    messages = enumerate(map(known.get, input_batch.idx_mapping_np.tolist())) if known else ()
    asked = {row: step for row, step in messages if isinstance(step, wire.BeamStep)}
    if not asked:
        return original(sampler, logits, input_batch, *args, **kwargs)
    # With drafts, a request has several rows of logits. Its first follows its own last token.
    requests = len(input_batch.idx_mapping_np)
    firsts = input_batch.cu_num_logits_np.tolist() if len(logits) > requests else None
    if firsts is not None:
        asked = {firsts[place]: step for place, step in asked.items()}
    rows = send(np.array(list(asked)), logits.device)
    steps = asked.values()
    candidates = [np.frombuffer(step.tokens, np.int32) for step in steps]
    sure, keep = [step.sure for step in steps], max(step.keep for step in steps)
    totals = _totals(logits, list(asked), [step.catalog for step in steps])
    places, logprobs = shortlist(logits, totals, candidates, sure, keep, rows)
    output = original(sampler, logits, input_batch, *args, **kwargs)
    tables = output.logprobs_tensors
    if tables is None:
        ranks = torch.ones(len(logits), dtype=torch.int32, device=logits.device)
        tables = LogprobsTensors(ranks[:, None], ranks[:, None].float(), ranks, firsts)
    # Other requests read only as many columns as they asked for. The first is the sampled token's.
    width = 1 + places.shape[1]
    ids, values = (pad(table, (0, max(width - table.shape[1], 0))) for table in tables[:2])
    ids[rows, :width] = pad(places, (1, 0), value=wire.ANSWERED).to(ids.dtype)
    values[rows, :width] = pad(logprobs, (1, 0))
    output.logprobs_tensors = tables._replace(logprob_token_ids=ids, logprobs=values)
    return output


def _totals(logits: Tensor, rows: list[int], catalogs: Sequence[bytes]) -> Tensor:
    """The log-sum-exp of each of `rows`, over its catalog's tokens if it has one."""
    totals = []
    # Runs of adjacent rows are views, so nothing is copied.
    for (_, catalog), run in groupby(range(len(rows)), lambda n: (rows[n] - n, catalogs[n])):
        numbers, columns = list(run), None
        if catalog:
            tokens = np.flatnonzero(np.unpackbits(np.frombuffer(catalog, np.uint8)))
            columns = send(tokens, logits.device)
        totals.append(log_totals(logits[rows[numbers[0]] : rows[numbers[-1]] + 1], columns))
    return torch.cat(totals)
