"""`score`: the exact log-probability of chosen items, with gradients."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.options import MAX_BEAMS, Renormalize, SearchOptions
from gen_plugins.beam.per_prompt import items_of_each
from gen_plugins.beam.query import Query
from gen_plugins.beam.search import BeamSearch
from gen_plugins.hf.inputs.model_inputs import ModelInputs
from gen_plugins.hf.inputs.prompts import PromptBatch
from gen_plugins.hf.model import check_searchable, tries_of
from gen_plugins.hf.runners import checkpointing
from gen_plugins.hf.waves import Waves
from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Ragged, spans
from gen_plugins.rows.ids import ItemId
from gen_plugins.runtime import budget
from gen_plugins.runtime.score import run_scores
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
    """The exact log-probability of chosen items after each prompt, with gradients.

    The prompt and each prefix that items share run once. Gradients flow unless they are turned off.

    Args:
        items: Item ids, or a list of them for each prompt, of any lengths. By default every id,
            in catalog order. An id with several sequences gets the sum of their probabilities.
        model, trie, input_ids, attention_mask, score_eos, renormalize, batch_size, progress,
        **model_inputs: As for `search`.

    Returns:
        float32 [prompts, items]: what `search` gives as each item's `logprob`. A shorter list's
        row is filled with -inf.

    Raises:
        GenPluginsError: For an id that the trie lacks, and whatever `search` refuses.

    Example:
        >>> from transformers import AutoModelForCausalLM, AutoTokenizer
        >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> trie = Trie.from_strings(["Paris", "Rome"], tokenizer, prefix=" ")
        >>> prompts = [tokenizer.encode("The capital of France is")]
        >>> score(model, trie, prompts, items=["Rome", "Paris"]).argmax(1).tolist()
        [1]
    """
    options = SearchOptions(num_beams=1, score_eos=score_eos, renormalize=renormalize)
    check_searchable(model)
    given = {"input_ids": input_ids, "attention_mask": attention_mask} | model_inputs
    inputs, gradients = ModelInputs("score", model, given), torch.is_grad_enabled()
    chosen = _chosen(tries_of(trie, len(inputs)), items, narrow=not options.over_allowed)
    counts = np.array([len(ends) for _, ends in chosen], np.int64)
    if not counts.any():
        return torch.empty(len(chosen), 0, device=model.device)
    # Each sequence takes the memory of a beam.
    as_wide = cache(lambda count: replace(options, num_beams=min(count or 1, MAX_BEAMS)))
    queries = [Query(own, as_wide(len(ends.values))) for own, ends in chosen]
    waves = Waves(inputs, queries, batch_size, trains=gradients or model.training)

    def run(model: Any, prompts: PromptBatch, numbers: list[int]) -> Tensor:
        state = BeamSearch([queries[number] for number in numbers], prompts.eos_token_ids)
        most_leaves = 1 << 62  # Gradients keep every node in memory anyway.
        if not gradients:
            longest = max(query.limit((0,)) for query in state.queries)
            each = waves.footprint.of_a_beam(prompts.mask.shape[1], longest)
            most_leaves = max(budget.wave_bytes(model.device) // each, 1)
        ends, runner = [chosen[n][1] for n in numbers], waves.plan.runner(model, prompts)
        needs_cache = model.training and not waves.plan.why_no_tree
        with checkpointing.with_cache(model) if needs_cache else nullcontext():
            return run_scores(state, ends, runner, most_leaves)

    done = list(waves.run(run, "Scoring" if progress else None, gradients=gradients))
    order = np.concatenate([numbers for numbers, _ in done])
    values, width = torch.cat([own for _, own in done]), int(counts.max())
    places = send(spans(order * width, counts[order]), values.device)
    table = values.new_full((len(counts) * width,), -torch.inf)
    return table.index_put((places,), values).view(-1, width)


def _chosen(tries: list[Trie], items: Any, *, narrow: bool) -> list[tuple[Trie, Ragged]]:
    """For each prompt, a trie, and for each of its ids the nodes where that id's sequences end.

    With `narrow`, the trie holds these items alone, so that no other moves are listed.
    """
    made: dict[tuple[int, int], tuple[Trie, Ragged]] = {}
    chosen = []
    for trie, (_, ids) in zip(tries, items_of_each(items, len(tries)), strict=True):
        if (key := (id(trie), id(ids))) not in made:
            if ids is not None:
                view_of(trie).check_known(ids, "items")
            own = trie.filter(include=ids) if narrow and ids else trie  # type: ignore[arg-type]
            made[key] = own, view_of(own).ends(ids)
        chosen.append(made[key])
    return chosen
