"""`score`: the exact log-probability of chosen items, with gradients."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.cover import scored_items
from gen_plugins.beam.options import Renormalize, SearchOptions
from gen_plugins.beam.search import BeamSearch
from gen_plugins.hf.inputs.model_inputs import ModelInputs
from gen_plugins.hf.inputs.prompts import PromptBatch
from gen_plugins.hf.inputs.texts import as_tokenizer
from gen_plugins.hf.model import check_searchable, check_tries
from gen_plugins.hf.runners import checkpointing
from gen_plugins.hf.waves import Waves
from gen_plugins.rows.ids import ItemId
from gen_plugins.runtime import budget
from gen_plugins.runtime.calls import table_of_scores, tries_of
from gen_plugins.runtime.score import run_scores
from gen_plugins.trie.trie import Trie


def score(
    model: Any,
    trie: Trie | Sequence[Trie],
    input_ids: Any = None,
    *,
    tokenizer: Any = None,
    items: Iterable[ItemId] | Iterable[Iterable[ItemId]] | None = None,
    attention_mask: Tensor | Sequence[Sequence[int]] | None = None,
    score_eos: bool | None = None,
    renormalize: Renormalize = False,
    batch_size: int | None = None,
    progress: bool = False,
    **model_inputs: Any,
) -> Tensor:
    """The exact log-probability of chosen items after each prompt, with gradients.

    The prompt and each prefix that items share run once. Gradients flow unless they are turned off.
    The other arguments are those of `search`.

    Args:
        items: Item ids, or a list of them for each prompt, of any lengths. By default every id,
            in catalog order. An id with several sequences gets the sum of their probabilities;
            where no end is scored, a sequence that extends another of its id adds nothing. Ids that
            share a sequence each get its whole probability.

    Returns:
        float32 [prompts, items]: what `search` gives as each item's `logprob`. A shorter list's
        row is filled with -inf.

    Raises:
        GenPluginsError: For an id that the trie lacks, and whatever `search` refuses.

    Examples:
        >>> from transformers import AutoModelForCausalLM, AutoTokenizer
        >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> trie = Trie.from_strings(["Paris", "Rome"], tokenizer, prefix=" ")
        >>> score(model, trie, ["The capital of France is"], tokenizer=tokenizer).argmax(1).tolist()
        [0]
    """
    options = SearchOptions(num_beams=1, score_eos=score_eos, renormalize=renormalize)
    check_searchable(model)
    given = {"input_ids": input_ids, "attention_mask": attention_mask} | model_inputs
    tokenizer, gradients = as_tokenizer(tokenizer), torch.is_grad_enabled()
    inputs = ModelInputs("score", model, given, tokenizer)
    check_tries(model, tries := tries_of(trie, len(inputs)), tokenizer)
    queries, ends = scored_items(tries, items, options)
    counts = np.array(list(map(len, ends)), np.int64)
    if not counts.any():
        return torch.empty(len(queries), 0, device=model.device)
    waves = Waves(inputs, queries, batch_size, trains=gradients or model.training)

    def run(model: Any, prompts: PromptBatch, numbers: list[int]) -> Tensor:
        state = BeamSearch([queries[number] for number in numbers], prompts.eos_token_ids)
        most_leaves = 1 << 62  # Gradients keep every node in memory anyway.
        if not gradients:
            longest = max(query.longest_answer for query in state.queries)
            each = waves.footprint.of_a_beam(prompts.mask.shape[1], longest)
            most_leaves = max(budget.wave_bytes(model.device) // each, 1)
        own, runner = [ends[number] for number in numbers], waves.plan.runner(model, prompts)
        needs_cache = model.training and not waves.plan.why_no_tree
        with checkpointing.with_cache(model) if needs_cache else nullcontext():
            return run_scores(state, own, runner, most_leaves)

    title = "Scoring" if progress else None
    return table_of_scores(waves.run(run, title, gradients=gradients), counts)
