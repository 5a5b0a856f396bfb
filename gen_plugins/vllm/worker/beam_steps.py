"""In a worker: answers our beam steps with the exact log-probabilities of their best candidates."""

import copy
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.v1.outputs import LogprobsTensors

from gen_plugins.kernels.device import send
from gen_plugins.kernels.scoring import log_totals
from gen_plugins.kernels.shortlist import Candidates, shortlist
from gen_plugins.vllm import hooks
from gen_plugins.vllm.settings import ANSWERED, KEY


def install() -> None:
    for add, call in hooks.SAMPLERS:
        hooks.wrap(add, _add_request)
        hooks.wrap(call, _sample)


def _add_request(original: Callable[..., Any], sampler: Any, req_idx: int, params: Any) -> Any:
    slots = vars(sampler).setdefault(KEY, {})
    slots.pop(req_idx, None)
    if beam := (params.extra_args or {}).get(KEY, {}).get("beam"):
        slots[req_idx] = Candidates(np.frombuffer(beam[0], np.int32), *beam[1:3]), beam[3]
        params = copy.copy(params)
        params.logprobs = None  # vLLM's own top-k would only be thrown away.
    return original(sampler, req_idx, params)


def _sample(original: Callable[..., Any], sampler: Any, logits: Tensor, batch: Any) -> Any:
    slots = getattr(sampler, KEY, None)
    in_batch = enumerate(batch.idx_mapping_np.tolist()) if slots else ()
    asked = {row: slots[slot] for row, slot in in_batch if slots and slot in slots}
    if not asked:
        return original(sampler, logits, batch)
    rows = send(np.array(list(asked)), logits.device)
    own = logits if len(asked) == len(logits) else logits[rows]
    candidates, catalogs = zip(*asked.values(), strict=True)
    places, logprobs = shortlist(own, _totals(own, catalogs), candidates)
    output = original(sampler, logits, batch)
    tables = output.logprobs_tensors
    if tables is None:
        ranks = torch.ones(len(logits), dtype=torch.int32, device=logits.device)
        tables = LogprobsTensors(ranks[:, None], ranks[:, None].float(), ranks)
    # Other requests read only as many columns as they asked for. The first is the sampled token's.
    width = 1 + places.shape[1]
    ids, values = (pad(table, (0, max(width - table.shape[1], 0))) for table in tables[:2])
    ids[rows, :width] = pad(places, (1, 0), value=ANSWERED).to(ids.dtype)
    values[rows, :width] = pad(logprobs, (1, 0))
    output.logprobs_tensors = tables._replace(logprob_token_ids=ids, logprobs=values)
    return output


def _totals(logits: Tensor, catalogs: Sequence[bytes]) -> Tensor:
    """Each row's log-sum-exp, over its catalog's tokens if it has one."""
    totals, first = [], 0
    for catalog, run in groupby(catalogs):
        columns, end = None, first + len(list(run))
        if catalog:
            tokens = np.flatnonzero(np.unpackbits(np.frombuffer(catalog, np.uint8)))
            columns = send(tokens, logits.device)
        totals.append(log_totals(logits[first:end], columns))
        first = end
    return torch.cat(totals)
