"""`score`: the exact log-probability of chosen items, with gradients."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gen_plugins.beam.options import MAX_BEAMS, Renormalize, SearchOptions
from gen_plugins.beam.per_prompt import items_of_each
from gen_plugins.beam.query import Query
from gen_plugins.beam.search import BeamSearch
from gen_plugins.hf.inputs.arguments import as_tries, per_prompt
from gen_plugins.hf.inputs.prompts import Prompts
from gen_plugins.hf.runners.capabilities import Capabilities, why_training_misses_the_tree
from gen_plugins.hf.runners.checkpointing import temporarily_set
from gen_plugins.hf.runners.choice import runner_for, running
from gen_plugins.hf.runners.footprint import Footprint
from gen_plugins.hf.runners.waves import Waves
from gen_plugins.rows.arrays import Ragged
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
    waves = Waves("score", model, input_ids, attention_mask, model_inputs, batch_size)
    chosen = _chosen(
        per_prompt(as_tries(trie), len(waves.inputs)), items, narrow=not options.over_allowed
    )
    if not any(len(ends) for _, ends in chosen):
        return torch.empty(len(chosen), 0, device=model.device)
    queries = [
        Query(own, replace(options, num_beams=min(len(ends.values) or 1, MAX_BEAMS)))
        for own, ends in chosen
    ]
    waves.check(queries)
    # Dropout would fail the self-check of the tree, which holds for a model in training too.
    with temporarily_set([part for part in model.modules() if part.training], "training", False):
        lacks = waves.capabilities()
    lacks = lacks._replace(tree=lacks.tree or why_training_misses_the_tree(model))

    def run(model: Any, prompts: Prompts, wave: list[int]) -> Iterable[Tensor]:
        own, ends = [queries[n] for n in wave], [chosen[n][1] for n in wave]
        return _score_wave(model, prompts, own, ends, lacks).split(list(map(len, ends)))

    rows = waves.run(
        run, queries, lacks, "Scoring" if progress else None, gradients=torch.is_grad_enabled()
    )
    return pad_sequence(rows, batch_first=True, padding_value=-torch.inf)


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


def _score_wave(
    model: Any, prompts: Prompts, queries: list[Query], ends: list[Ragged], lacks: Capabilities
) -> Tensor:
    search, with_gradients = BeamSearch(queries, prompts.eos_token_ids), torch.is_grad_enabled()
    runner = runner_for(model, prompts, search, lacks, trains=with_gradients or model.training)
    most_leaves = 1 << 62  # Gradients keep every node in memory anyway.
    if not with_gradients:
        footprint = Footprint(model, lacks.vocab_size, shares_prompts=runner.shares_prompts)
        each = max(footprint.of_a_beam(prompts.mask.shape[1], query) for query in queries)
        most_leaves = max(budget.wave_bytes(model.device) // each, 1)
    with running(runner):
        return run_scores(search, ends, runner, most_leaves)
