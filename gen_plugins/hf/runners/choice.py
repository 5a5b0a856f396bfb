"""Chooses the fastest runner that holds for a model and its prompts."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.beam.search import BeamSearch
from gen_plugins.errors import InputError
from gen_plugins.hf.inputs.arguments import why_length_matters
from gen_plugins.hf.inputs.padding import is_padded_on
from gen_plugins.hf.inputs.prompts import Prompts
from gen_plugins.hf.runners import checkpointing
from gen_plugins.hf.runners.base import ModelRunner
from gen_plugins.hf.runners.capabilities import SWITCHED_OFF, Capabilities
from gen_plugins.hf.runners.forced import ForcedRunner
from gen_plugins.hf.runners.plain import PlainRunner
from gen_plugins.hf.runners.temperature import changes_temperature
from gen_plugins.hf.runners.tree import TreeModelRunner, why_inputs_miss_the_tree
from gen_plugins.rows.arrays import Array
from gen_plugins.runtime.runner import in_order

logger = logging.getLogger("gen_plugins.hf")
_warned: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def runner_for(
    model: Any,
    prompts: Prompts,
    search: BeamSearch,
    lacks: Capabilities,
    *,
    trains: bool = False,
    thought: int = 0,
) -> ModelRunner:
    """The runner for a search, or for the score that it stands for.

    Args:
        trains: For a score with gradients or dropout, which a cache per beam cannot give.
        thought: The most tokens that may stand between a prompt and its item.
    """
    longest = max(query.limit(search.eos_token_ids) for query in search.queries)
    needed = prompts.mask.shape[1] + thought + longest
    if reason := why_length_matters(model, needed):
        lacks = lacks._replace(tree=reason, padding=reason)
    if prompts.can_split and changes_temperature(model, needed):
        lacks = lacks._replace(padding="its attention's temperature counts the padding")
    lacks = lacks._replace(tree=lacks.tree or why_inputs_miss_the_tree(prompts))
    if search.is_exact.any() and lacks.look_ahead and not lacks.tree:
        lacks = lacks._replace(tree=f"an exact search mixes depths, and {lacks.look_ahead}")
    _report(model, lacks)
    is_forced = bool(lacks.tree) and (trains or search.is_exact.any())
    if is_forced and prompts.can_split:
        lacks = lacks._replace(padding="the self-check of padding does not cover teacher forcing")

    runners: list[tuple[Array, ModelRunner]] = []
    for numbers, own in _batches(model, prompts, lacks.padding):
        runner: ModelRunner
        if not lacks.tree:
            runner = TreeModelRunner(
                model,
                lacks.vocab_size,
                own,
                keeps=search.is_exact[numbers],
                looks_ahead=not lacks.look_ahead,
                with_graphs=not lacks.graphs and not trains,
            )
        else:
            runner = (ForcedRunner if is_forced else PlainRunner)(model, lacks.vocab_size, own)
        runners.append((numbers, runner))
    runner = runner if len(runners) == 1 else _Split(runners)
    runner.can_narrow = not lacks.narrow_head
    return runner


def running(runner: ModelRunner) -> AbstractContextManager[None]:
    """Passes run inside this, so that gradient checkpointing leaves them their cache."""
    if not runner.uses_cache or not runner.model.training:
        return nullcontext()
    return checkpointing.with_cache(runner.model)


def _report(model: Any, lacks: Capabilities) -> None:
    """Missing the tree is a warning, the first time for each model and reason."""
    name = type(model).__name__
    if lacks.tree:
        is_news = lacks.tree not in (known := _warned.setdefault(model, {SWITCHED_OFF}))
        known.add(lacks.tree)
        message = "%s takes the plain path, as %s. Each beam then has its own copy of the prompt"
        logger.log(logging.WARNING if is_news else logging.INFO, message, name, lacks.tree)
    elif lacks.look_ahead:
        logger.info("%s takes the tree path, but cannot look ahead, as %s", name, lacks.look_ahead)
    else:
        logger.info("%s takes the tree path, and looks ahead", name)


class _Split(ModelRunner):
    """Prompts that cannot share a batch: a runner for each group, with the group's numbers."""

    def __init__(self, runners: list[tuple[Array, ModelRunner]]) -> None:
        self._runners, first = runners, runners[0][1]
        super().__init__(first.model, first.vocab_size)
        self.look_ahead, self.shares_prompts = first.look_ahead, first.shares_prompts
        self.uses_cache = first.uses_cache

    def schedule(self, depths: Array, *, is_first: bool) -> Iterator[Array]:
        return self._runners[0][1].schedule(depths, is_first=is_first)

    def run_prompts(self, roots: NodeBatch, head: Any) -> Iterator[Tensor]:
        return self.run_nodes(roots, head)

    def run_nodes(self, nodes: NodeBatch, head: Any) -> Iterator[Tensor]:
        parts: list[Tensor] = []
        order = []
        for numbers, runner in self._runners:
            if len(rows := np.flatnonzero(np.isin(nodes.prompts, numbers))):
                own = nodes.take(rows)
                parts += runner.run(own._replace(prompts=numbers.searchsorted(own.prompts)), head)
                order.append(rows)
        yield in_order(parts, order)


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
