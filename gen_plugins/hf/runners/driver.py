"""Drives the beam search of a batch of prompts with a transformers model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from gen_plugins.beam.bounds import rounding_of
from gen_plugins.beam.hits import Found
from gen_plugins.beam.query import Query
from gen_plugins.beam.search import BeamSearch
from gen_plugins.errors import InputError
from gen_plugins.hf.inputs.prompts import Prompts
from gen_plugins.hf.ledger import check_fit
from gen_plugins.hf.runners.base import dtype_of
from gen_plugins.hf.runners.capabilities import Capabilities
from gen_plugins.hf.runners.choice import runner_for, running
from gen_plugins.hf.runners.whole_rows import WholeRows
from gen_plugins.runtime.search import run_search


def check_searchable(model: Any) -> None:
    check_fit()
    _refuse_sharded(model)


def _refuse_sharded(model: Any) -> None:
    """Each pass of such a model needs every rank, and the ranks' searches differ in length."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return
    if torch.distributed.get_world_size() > 1 and (
        is_deepspeed_zero3_enabled() or any(map(is_fsdp_managed_module, model.modules()))
    ):
        raise InputError(
            "a search or a score cannot run on a model sharded by FSDP or ZeRO-3: ranks would make "
            "different numbers of passes, and hang. Use an unsharded copy, or "
            "TrieLogitsProcessor and token_logprobs"
        )


def torch_seed() -> int:
    """A seed from torch's own generator, so that `set_seed` holds."""
    return int(torch.randint(2**62, ()))


def with_torch_seeds(queries: Sequence[Query]) -> list[Query]:
    """Give each query that samples without a seed a `torch_seed`."""
    return [
        query._replace(options=replace(query.options, seed=torch_seed()))
        if query.options.do_sample and query.options.seed is None
        else query
        for query in queries
    ]


def run_searches(
    model: Any,
    prompts: Prompts,
    queries: Sequence[Query],
    lacks: Capabilities,
    whole_rows: WholeRows | None = None,
) -> list[Found]:
    """`whole_rows` is for logits processors and `generate`'s outputs, which see every logit."""
    search = BeamSearch(queries, prompts.eos_token_ids, rounding_of(dtype_of(model)))
    if whole_rows is not None:
        reason = "logits processors or outputs need every logit of each step"
        lacks = lacks._replace(look_ahead=reason, narrow_head=reason)
    runner = runner_for(model, prompts, search, lacks)
    with running(runner):
        (run_search if whole_rows is None else whole_rows.run_search)(search, runner)
    return [search.found(prompt) for prompt in range(len(queries))]
