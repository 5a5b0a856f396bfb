"""`score`: the exact log-probability of chosen items, with gradients."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.cover import Cover
from gen_plugins.beam.options import MAX_BEAMS, Renormalize, SearchOptions
from gen_plugins.beam.search import BeamSearch, Query
from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.hf import memory
from gen_plugins.hf.abilities import Abilities, training_obstacle
from gen_plugins.hf.checkpointing import set_for_now
from gen_plugins.hf.common import as_tries, per_prompt
from gen_plugins.hf.engine import Engine
from gen_plugins.hf.prompts import Prompts
from gen_plugins.hf.waves import Waves
from gen_plugins.kernels.device_ops import DeviceOps
from gen_plugins.kernels.logprobs import log_softmax, log_sums
from gen_plugins.rows.arrays import Array, Ragged
from gen_plugins.rows.ids import ItemId, as_ids
from gen_plugins.trie.trie import Trie, view_of


def score(
    model: Any,
    trie: Trie | Sequence[Trie],
    input_ids: Tensor | Sequence[Sequence[int]] | None = None,
    *,
    items: Iterable[ItemId] | Iterable[Iterable[ItemId]] | None = None,
    attention_mask: Tensor | Sequence[Sequence[int]] | None = None,
    score_eos: bool = True,
    renormalize: Renormalize = False,
    batch_size: int | None = None,
    progress: bool = False,
    **model_inputs: Any,
) -> Tensor:
    """float32 [prompts, items]: what `search` gives as each item's `logprob`.

    items: ids, or equally long lists of them, one for each prompt. By default every id, in catalog
        order. An id with several sequences gets the sum of their probabilities.
    The other arguments are those of `search`. Gradients flow unless they are turned off.
    """
    options = SearchOptions(num_beams=1, score_eos=score_eos, renormalize=renormalize)
    waves = Waves("score", model, input_ids, attention_mask, model_inputs, batch_size)
    chosen = _chosen(
        per_prompt(as_tries(trie), len(waves.inputs)), items, narrow=not options.over_allowed
    )
    if not chosen or not len(chosen[0][1]):
        return torch.empty(len(chosen), 0, device=model.device)
    queries = [
        Query(own, replace(options, num_beams=min(len(ends.values), MAX_BEAMS)))
        for own, ends in chosen
    ]
    waves.check(queries)
    # Dropout would fail the trial of the tree, which holds for a model in training too.
    with set_for_now([part for part in model.modules() if part.training], "training", False):
        abilities = waves.abilities()
    abilities = abilities._replace(tree=abilities.tree or training_obstacle(model))

    def run(model: Any, prompts: Prompts, wave: list[int]) -> Iterable[Tensor]:
        own, ends = [queries[n] for n in wave], [chosen[n][1] for n in wave]
        return _score_wave(model, prompts, own, ends, abilities).unbind()

    rows = waves.run(
        run, queries, abilities, "Scoring" if progress else None, gradients=torch.is_grad_enabled()
    )
    return torch.stack(rows)


def _chosen(tries: list[Trie], items: Any, *, narrow: bool) -> list[tuple[Trie, Ragged]]:
    """For each prompt, a trie, and for each of its ids the nodes where that id's sequences end.

    With `narrow`, the trie holds these items alone, so that no other moves are listed.
    """
    made: dict[tuple[int, int], tuple[Trie, Ragged]] = {}
    chosen = []
    for trie, ids in zip(tries, _lists(items, len(tries)), strict=True):
        if (key := (id(trie), id(ids))) not in made:
            if ids is not None:
                view_of(trie).check_known(ids, "items")
            own = trie.filter(include=ids) if narrow and ids else trie
            made[key] = own, view_of(own).ends(ids)
        chosen.append(made[key])
    if len(counts := sorted({len(ends) for _, ends in chosen})) > 1:
        raise InputError(
            f"each prompt needs as many items, but one has {counts[0]:,} and another {counts[-1]:,}"
        )
    return chosen


def _lists(items: Any, prompts: int) -> list[Any]:
    """The ids of each prompt."""
    if items is None:
        return [None] * prompts
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise InputTypeError(
            f"items must be a list of ids, or one for each prompt, not {items!r:.60}"
        )
    listed = [each.tolist() if hasattr(each, "tolist") else each for each in items]
    if not listed or isinstance(listed[0], str) or not isinstance(listed[0], Iterable):
        return [as_ids(listed, "items")] * prompts
    if len(listed) != prompts:
        raise InputError(f"there are {len(listed)} lists of items for {prompts} prompts")
    return [as_ids(own, f"items[{number}]") for number, own in enumerate(listed)]


def _score_wave(
    model: Any, prompts: Prompts, queries: list[Query], ends: list[Ragged], abilities: Abilities
) -> Tensor:
    search = BeamSearch(queries, prompts.eos_token_ids)
    cover = Cover(search, [own.values for own in ends])
    engine = Engine(model, prompts, search, abilities, knows_every_node=True)
    (places, moves), parts, first = cover.whole, [], 0
    sources = np.empty(len(moves.tokens), np.int64)
    with engine.running():
        for rows in _passes(cover, engine, _most_leaves(model, prompts, queries, engine)):
            parts.append(engine.scores(cover.whole.take(rows)))
            sources[moves.places(rows)] = first + np.arange(len(parts[-1]))
            first += len(parts[-1])
    ops, steps = DeviceOps(parts[0].device), cover.steps()
    logprobs = torch.cat(parts)[ops.send(sources)]
    if queries[0].options.over_allowed:
        logprobs = log_softmax(logprobs, ops.rows(moves.counts), len(places.nodes))
    of_steps = logprobs[ops.send(steps.moves)].amax(1)
    of_sequences = ops.row_sum(of_steps, ops.rows(steps.counts), len(steps.counts))
    sequences = np.concatenate([own.lengths for own in ends])
    return log_sums(of_sequences, ops.rows(sequences), len(sequences)).view(len(queries), -1)


def _most_leaves(model: Any, prompts: Prompts, queries: list[Query], engine: Engine) -> int:
    """How many items are run at a time. Gradients keep all of them in memory anyway."""
    if torch.is_grad_enabled():
        return 1 << 62
    footprint = memory.Footprint(model, engine.abilities)
    each = max(footprint.of_a_beam(prompts.mask.shape[1], query) for query in queries)
    return max(memory.wave_bytes(model.device) // each, 1)


def _passes(cover: Cover, engine: Engine, most_leaves: int) -> Iterator[Array]:
    """The rows of each pass, in the order that the engine's path needs."""
    for number, rows in enumerate(cover.parts(most_leaves)):
        if engine.is_forced:
            yield rows
            continue
        depths = cover.whole.places.depths
        if not number or engine.abilities.tree:  # The plain path has no prompt left to go back to.
            yield np.flatnonzero(depths == 0)
        levels = depths[rows].clip(max=1) if engine.looks_ahead else depths[rows]
        yield from (rows[levels == level] for level in range(1, levels.max() + 1))
