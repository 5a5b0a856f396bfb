"""Runs passes of nodes through a transformers model, on the fastest path that holds."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam import passes
from gen_plugins.beam.ops import Ops, Vector
from gen_plugins.beam.search import BeamSearch
from gen_plugins.errors import InputError
from gen_plugins.hf import checkpointing, memory
from gen_plugins.hf.abilities import Abilities
from gen_plugins.hf.common import length_obstacle
from gen_plugins.hf.forced_path import ForcedPath
from gen_plugins.hf.narrow_head import NarrowHead
from gen_plugins.hf.padding import is_padded_on
from gen_plugins.hf.plain_path import PlainPath
from gen_plugins.hf.prompts import Prompts
from gen_plugins.hf.tree_path import TreePath, input_obstacle
from gen_plugins.kernels.device import send
from gen_plugins.kernels.scoring import Scorer, for_ranking
from gen_plugins.rows.arrays import Array
from gen_plugins.trie.fit import check_model

logger = logging.getLogger("gen_plugins.hf")


class Engine:
    """Prompts that cannot share a batch each have a path."""

    def __init__(
        self,
        model: Any,
        prompts: Prompts,
        search: BeamSearch,
        abilities: Abilities,
        *,
        knows_every_node: bool = False,
    ) -> None:
        """A caller that `knows_every_node` beforehand can train where the tree does not hold."""
        needed = prompts.mask.shape[1] + max(q.limit(search.eos_token_ids) for q in search.queries)
        if reason := length_obstacle(model, needed):
            abilities = abilities._replace(tree=reason, padding=reason)
        self.abilities = abilities = abilities._replace(
            tree=abilities.tree or input_obstacle(prompts)
        )
        self.looks_ahead = not (abilities.tree or abilities.look_ahead)
        trains = knows_every_node and (torch.is_grad_enabled() or model.training)
        self.is_forced = bool(abilities.tree) and trains
        self._model, self._search = model, search
        self._report()
        self._head: NarrowHead | None = None
        self._checked = abilities.vocab_size is not None
        if abilities.vocab_size is not None:
            self._check(abilities.vocab_size)
        self.scorer = Scorer(search)
        cannot_pad = abilities.padding
        if self.is_forced and prompts.can_split:
            cannot_pad = "the trial of padding compares logits, and not gradients"
        self._paths = [
            (numbers, self._path(own)) for numbers, own in _batches(model, prompts, cannot_pad)
        ]

    def _path(self, prompts: Prompts) -> TreePath | PlainPath | ForcedPath:
        if self.abilities.tree:
            return ForcedPath(prompts) if self.is_forced else PlainPath(prompts)
        return TreePath(
            prompts, memory.most_rows(self._model.device, self.abilities.vocab_size or 1)
        )

    def _report(self) -> None:
        name, (tree, look_ahead, *_) = type(self._model).__name__, self.abilities
        if tree:
            logger.info("%s takes the plain path, as %s", name, tree)
        elif look_ahead:
            logger.info("%s takes the tree path, but cannot look ahead, as %s", name, look_ahead)
        else:
            logger.info("%s takes the tree path, and looks ahead", name)

    def running(self) -> AbstractContextManager[None]:
        """Passes run inside this, so that gradient checkpointing leaves them their cache."""
        if self.is_forced or not self._model.training:
            return nullcontext()
        return checkpointing.with_cache(self._model)

    def __call__(self, ran: passes.Pass) -> tuple[Vector, Ops]:
        return for_ranking(self.scores(ran))

    def scores(self, ran: passes.Pass) -> Tensor:
        """float32 [moves], as `Scorer.scores` gives them."""
        model, columns = self._narrowed(self.scorer.columns(ran))
        return torch.cat(
            [self.scorer.scores(logits, part, columns) for part, logits in self.logits(model, ran)]
        )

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
        vocab_size = self.abilities.vocab_size or 0
        if columns is None or 2 * len(columns) > vocab_size or self.abilities.narrow_head:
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
