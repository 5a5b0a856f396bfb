"""Drives the beam search of a batch of prompts with a transformers model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from gen_plugins.beam import passes
from gen_plugins.beam.hits import Finish
from gen_plugins.beam.search import BeamSearch, Query
from gen_plugins.errors import InputError
from gen_plugins.hf.abilities import Abilities
from gen_plugins.hf.common import OverruleWarning
from gen_plugins.hf.engine import Engine
from gen_plugins.hf.ledger import check_fit
from gen_plugins.hf.prompts import Prompts
from gen_plugins.hf.whole_rows import WholeRows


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


def with_torch_seeds(queries: Sequence[Query]) -> list[Query]:
    """Where there is no seed, one comes from torch, so that `set_seed` holds."""
    return [
        query._replace(options=replace(query.options, seed=int(torch.randint(2**62, ()))))
        if query.options.do_sample and query.options.seed is None
        else query
        for query in queries
    ]


def run_searches(
    model: Any,
    prompts: Prompts,
    queries: Sequence[Query],
    abilities: Abilities,
    whole_rows: WholeRows | None = None,
) -> list[list[Finish]]:
    """`whole_rows` is for logits processors and `generate`'s outputs, which see every logit."""
    search = BeamSearch(queries, prompts.eos_token_ids)
    if whole_rows is not None:
        reason = "logits processors or outputs need every logit of each step"
        abilities = abilities._replace(look_ahead=reason, narrow_head=reason)
    engine = Engine(model, prompts, search, abilities)
    with engine.running():
        if whole_rows is None:
            ahead = passes.LookAhead.on(model.device.type) if engine.looks_ahead else None
            passes.run(search, engine, ahead)
        while whole_rows is not None and not search.done:
            ran = passes.plan(search, None)
            logits = torch.cat([logits for _, logits in engine.logits(model, ran)])
            search.advance(whole_rows.step(search, engine.scorer, ran, logits))
    if search.overruled:
        OverruleWarning()()
    return [search.results(prompt) for prompt in range(len(queries))]
