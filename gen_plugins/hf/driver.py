"""Drives the beam search of a batch of prompts with a transformers model."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from gen_plugins.beam import passes
from gen_plugins.beam.hits import Finish
from gen_plugins.beam.ops import Ops, Vector
from gen_plugins.beam.search import BeamSearch, Query
from gen_plugins.errors import InputError
from gen_plugins.hf import memory
from gen_plugins.hf.abilities import Abilities
from gen_plugins.hf.common import OverruleWarning, length_obstacle
from gen_plugins.hf.ledger import check_fit
from gen_plugins.hf.narrow_head import NarrowHead
from gen_plugins.hf.padding import is_padded_on
from gen_plugins.hf.plain_path import PlainPath
from gen_plugins.hf.prompts import Prompts
from gen_plugins.hf.tree_path import TreePath, input_obstacle
from gen_plugins.hf.whole_rows import WholeRows
from gen_plugins.kernels.device import send
from gen_plugins.kernels.scoring import Scorer, for_ranking
from gen_plugins.rows.arrays import Array
from gen_plugins.trie.fit import as_eos_ids, check_model

logger = logging.getLogger("gen_plugins.hf")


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
            "a beam search cannot run on a model sharded by FSDP or ZeRO-3: ranks would make "
            "different numbers of passes, and hang. Search with an unsharded copy, or sample "
            "with TrieLogitsProcessor"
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
    eos = () if prompts.config.eos_token_id is None else as_eos_ids(prompts.config.eos_token_id)
    search = BeamSearch(queries, eos)
    needed = prompts.mask.shape[1] + max(query.limit(eos) for query in queries)
    if reason := length_obstacle(model, needed):
        abilities = abilities._replace(tree=reason, padding=reason)
    abilities = abilities._replace(tree=abilities.tree or input_obstacle(prompts))
    if whole_rows is not None:
        reason = "logits processors or outputs need every logit of each step"
        abilities = abilities._replace(look_ahead=reason, narrow_head=reason)
    _report(model, abilities)
    engine = _Engine(model, prompts, search, abilities)
    if whole_rows is None:
        looks_ahead = not (abilities.tree or abilities.look_ahead)
        passes.run(search, engine, passes.LookAhead.on(model.device.type) if looks_ahead else None)
    while whole_rows is not None and not search.done:
        ran = passes.plan(search, None)
        logits = torch.cat([logits for _, logits in engine.logits(model, ran)])
        search.advance(whole_rows.step(search, engine.scorer, ran, logits))
    if search.overruled:
        OverruleWarning()()
    return [search.results(prompt) for prompt in range(len(queries))]


def _report(model: Any, abilities: Abilities) -> None:
    name = type(model).__name__
    if abilities.tree:
        logger.info("%s takes the plain path, as %s", name, abilities.tree)
    elif abilities.look_ahead:
        logger.info(
            "%s takes the tree path, but cannot look ahead, as %s", name, abilities.look_ahead
        )
    else:
        logger.info("%s takes the tree path, and looks ahead", name)


class _Engine:
    """Runs the passes of a search. Prompts that cannot share a batch each have a path."""

    def __init__(
        self, model: Any, prompts: Prompts, search: BeamSearch, abilities: Abilities
    ) -> None:
        self._model, self._search, self._abilities = model, search, abilities
        self._head: NarrowHead | None = None
        self._checked = abilities.vocab_size is not None
        if abilities.vocab_size is not None:
            self._check(abilities.vocab_size)
        self.scorer = Scorer(search)
        most_rows = memory.most_rows(model.device, abilities.vocab_size or 1)
        self._paths = [
            (numbers, PlainPath(own) if abilities.tree else TreePath(own, most_rows))
            for numbers, own in _batches(model, prompts, abilities.padding)
        ]

    def __call__(self, ran: passes.Pass) -> tuple[Vector, Ops]:
        model, columns = self._narrowed(self.scorer.columns(ran))
        scores = [
            self.scorer.scores(logits, part, columns) for part, logits in self.logits(model, ran)
        ]
        return for_ranking(torch.cat(scores))

    def logits(self, model: Any, ran: passes.Pass) -> Iterator[tuple[passes.Pass, Tensor]]:
        """The pass in one or more parts, each with a row of logits for each of its nodes."""
        alone = len(self._paths) == 1
        for part, logits in (
            self._paths[0][1].logits(model, ran) if alone else self._merged(model, ran)
        ):
            if not self._checked:
                self._check(logits.shape[1])
            yield part, logits

    def _merged(self, model: Any, ran: passes.Pass) -> list[tuple[passes.Pass, Tensor]]:
        tables, order = [], []
        for numbers, path in self._paths:
            if len(rows := np.flatnonzero(np.isin(ran.places.prompts, numbers))):
                places, moves = ran.take(rows)
                places = places._replace(prompts=np.searchsorted(numbers, places.prompts))
                tables += [logits for _, logits in path.logits(model, passes.Pass(places, moves))]
                order.append(rows)
        table = torch.cat(tables)
        return [(ran, table[send(np.argsort(np.concatenate(order)), table.device)])]

    def _narrowed(self, columns: Array | None) -> tuple[Any, Array | None]:
        vocab_size = self._abilities.vocab_size or 0
        if columns is None or 2 * len(columns) > vocab_size or self._abilities.narrow_head:
            return self._model, None
        self._head = self._head or NarrowHead(self._model, vocab_size)
        return self._head.view(columns), columns

    def _check(self, vocab_size: int) -> None:
        self._checked = True
        for query in self._search.queries:
            check_model(query.trie, query.eos(self._search.eos_token_ids), vocab_size)


def _batches(model: Any, prompts: Prompts, cannot_pad: str | None) -> list[tuple[Array, Prompts]]:
    """The numbers and inputs of the prompts that run together, padded on the left if at all."""
    mask, everyone = prompts.mask, np.arange(len(prompts))
    if mask.all():
        return [(everyone, prompts)]
    lengths = prompts.lengths()
    if not lengths.all():
        raise InputError(f"prompt {lengths.argmin()} is empty")
    if not cannot_pad and is_padded_on("left", mask):
        return [(everyone, prompts)]
    if not prompts.has_history and (not cannot_pad or lengths.min() == lengths.max()):
        return [(everyone, prompts.padded_on_the_left())]
    if not prompts.can_split:
        raise InputError(
            "this batch cannot be run with its padding, and its cache or images keep it from "
            "being split. Pad it on the left, or give prompts of one length"
        )
    groups = [np.flatnonzero(lengths == length) for length in np.unique(lengths)]
    return [
        (rows, prompts.select(torch.from_numpy(rows)).padded_on_the_left().with_new_cache(model))
        for rows in groups
    ]
