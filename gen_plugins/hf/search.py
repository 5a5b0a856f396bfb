"""`search`: prompts in, ranked catalog items out."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.hits import Found, Hit, warn_if_out_of_nodes
from gen_plugins.beam.options import Renormalize
from gen_plugins.beam.query import Query, warn_if_nothing_fits
from gen_plugins.beam.request import Request
from gen_plugins.beam.sampling import mixed_with_prompt
from gen_plugins.beam.search import BeamSearch
from gen_plugins.beam.thinking import Think, merged
from gen_plugins.hf.inputs.model_inputs import ModelInputs
from gen_plugins.hf.inputs.prompts import PromptBatch
from gen_plugins.hf.inputs.texts import as_tokenizer
from gen_plugins.hf.model import check_searchable, check_tries, in_eval_mode, text_config
from gen_plugins.hf.plan import RunPlan
from gen_plugins.hf.waves import Waves
from gen_plugins.runtime.calls import seeds_of, tries_of, with_seeds
from gen_plugins.runtime.search import run_search
from gen_plugins.runtime.thoughts import AfterThoughts, Thought, sample_thoughts
from gen_plugins.runtime.tree import TreeRunner
from gen_plugins.trie.bonuses import Boost
from gen_plugins.trie.trie import Trie


def search(
    model: Any,
    trie: Trie | Sequence[Trie],
    input_ids: Any = None,
    *,
    tokenizer: Any = None,
    attention_mask: Tensor | Sequence[Sequence[int]] | None = None,
    num_beams: int = 10,
    max_new_tokens: int | None = None,
    length_penalty: float = 0.0,
    renormalize: Renormalize = False,
    score_eos: bool | None = None,
    do_sample: bool = False,
    temperature: float = 1.0,
    seed: int | Sequence[int] | None = None,
    boost: Boost | Sequence[Boost | None] | None = None,
    max_per_prefix: tuple[int, int] | None = None,
    beam_widths: Sequence[int] | None = None,
    exact: bool = False,
    max_nodes: int | None = None,
    think: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    progress: bool = False,
    **model_inputs: Any,
) -> list[list[Hit]]:
    """Find the catalog's best items after each prompt, by beam search.

    Scores are the model's own: of its generation config, only the special tokens are read, and
    dropout is off even in training mode. A forced BOS, as BART has, counts as part of the prompt.

    Args:
        model: A transformers model that generates, or a PEFT model around one.
        trie: The catalog, or a list with one for each prompt.
        input_ids: The prompts: [prompts, length] padded on either side, or lists of any lengths.
            With `tokenizer`, also texts or chats, one or several. A chat is a list of messages, or
            `{"messages": [...]}` with any of `chat_template_kwargs`, `chat_template`, `tools`,
            `add_generation_prompt` and `continue_final_message`.
        tokenizer: The model's tokenizer, or its name. The trie is checked against it.
        attention_mask: The same shape as `input_ids`, with 0 for padding.
        num_beams: How many hits to return and, without `beam_widths`, how many beams stay live.
            At most 65,536.
        max_new_tokens: Longer items are left out, and no end is scored for one of just this
            length. By default every item fits. If none fits, there are no hits, with a warning.
        length_penalty: A hit's score is its log-probability over `length ** length_penalty`, where
            a scored end counts as a token. From -50 to 50.
        renormalize: What each softmax is over: the whole vocabulary (False), the tokens allowed
            there (True), or the unfiltered trie's tokens and those that end an item ("catalog").
            The last two run only those rows of the output layer.
        score_eos: True scores EOS after each item, and False nothing. By default, the end is scored
            as suits the catalog: after a text, a full stop, a comma or a newline may stand for EOS.
        do_sample: Draw distinct items without replacement (Gumbel top-k), each step among the
            allowed tokens. An id with several sequences is drawn by their sum, and takes a beam for
            each. Where no end is scored, an item that starts longer items is drawn as often as all
            of those together.
        temperature: From 1e-6 to 1e6. It changes the draw, but not the reported scores.
        seed: For the draws and the thoughts. One, or a list with one for each prompt. It is mixed
            with the prompt, so a prompt draws the same items in any batch and in both engines, and
            different prompts draw independently.
        boost: `{item id: bonus}`, or a numeric attribute's name. Or a list, one for each prompt.
        max_per_prefix: `(depth, count)`. At most `count` hits share their first `depth` tokens.
        beam_widths: How many beams stay live after 1, 2, ... tokens. The last value repeats.
        exact: Go on until the hits are provably the best of the catalog.
        max_nodes: The most nodes that `exact` may run for a prompt or a thought, after which it
            warns. By default 64 times `num_beams`, and at least 4,096.
        think: Sample free thoughts, and search after each. It is a dict with these keys:

            - `max_tokens` (required): the most tokens to sample for a thought.
            - `until` (required): the token id that ends a thought. It is added if `max_tokens` or
              EOS comes first, and that EOS is dropped.
            - `then`: token ids that follow `until`. With `tokenizer`, both may be text.
            - `n`: how many thoughts to sample, from 1 (the default) to 256.
            - `temperature`: from 0 (greedy) to 2, and by default 1. There is no top-k or top-p.
        batch_size: The most prompts that run at once. By default, prompts of like lengths run
            together, within 1 GiB on a CPU or half of a GPU's free memory.
        progress: Show a bar on standard error.
        **model_inputs: The model's other inputs, such as `pixel_values`, `input_features`,
            `inputs_embeds`, `encoder_outputs` or `decoder_input_ids`. If one lacks a row for each
            prompt, as joined image patches do, all prompts run in one batch. `adapter_names` gives
            each prompt's LoRA adapter or `"__base__"`; activated LoRA is refused. `eos_token_id`,
            `forced_bos_token_id`, `decoder_start_token_id` and `use_cache` replace the config's.

    Returns:
        For each prompt, up to `num_beams` distinct `Hit`s, best first.

    Raises:
        GenPluginsError: For a bad option or input, a trie that does not fit the model, or a logit
            that is NaN.

    Examples:
        >>> from transformers import AutoModelForCausalLM, AutoTokenizer
        >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> trie = Trie.from_strings(["Paris", "Rome"], tokenizer, prefix=" ")
        >>> (hits,) = search(model, trie, "The capital of France is", tokenizer=tokenizer)
        >>> [hit.items for hit in hits]
        [['Paris'], ['Rome']]
    """
    arguments = dict(locals())
    check_searchable(model)
    tokenizer = as_tokenizer(tokenizer)
    encode = None if tokenizer is None else partial(tokenizer.encode, add_special_tokens=False)
    request = Request.of(arguments, text_config(model).vocab_size if think else 0, encode)
    given = {"input_ids": input_ids, "attention_mask": attention_mask} | model_inputs
    inputs = ModelInputs("search", model, given, tokenizer)
    check_tries(model, tries := tries_of(trie, len(inputs)), tokenizer)
    if not (queries := request.queries(tries)):
        return []
    waves = Waves(inputs, queries, batch_size, think=request.think)
    seeds = seeds_of(queries) if do_sample or request.think else []
    if do_sample:
        queries = with_seeds(queries, seeds, inputs.content)
    warn_if_nothing_fits(queries)
    out_of_nodes: list[bool] = []

    def run(model: Any, prompts: PromptBatch, numbers: list[int]) -> list[list[Hit]]:
        own = [queries[number] for number in numbers]
        if request.think is None:
            done = run_searches(model, prompts, own, waves.plan)
            out_of_nodes.extend(done.ran_out_of_nodes.tolist())
            return done.hits()
        of_thoughts = [request.think.seeds(seeds[n], *inputs.content(n)) for n in numbers]
        results = _think_and_search(model, prompts, own, waves.plan, request.think, of_thoughts)
        out_of_nodes.extend(any(f.ran_out_of_nodes for _, f in each) for each in results)
        return [
            merged([(thought, found.hits(trie)) for thought, found in each], options)
            for each, (trie, options, _) in zip(results, own, strict=True)
        ]

    hits: dict[int, list[Hit]] = {}
    with in_eval_mode(model):
        for numbers, own in waves.run(run, "Searching" if progress else None):
            hits.update(zip(numbers, own, strict=True))
    warn_if_out_of_nodes(np.array(out_of_nodes))
    return [hits[number] for number in range(len(queries))]


def run_searches(
    model: Any, prompts: PromptBatch, queries: list[Query], plan: RunPlan, run: Any = run_search
) -> BeamSearch:
    """Run the searches of one batch of prompts to their end."""
    state = BeamSearch(queries, prompts.eos_token_ids, plan.rounding(model))
    run(state, plan.runner(model, prompts, state.is_exact))
    return state


def _think_and_search(
    model: Any,
    prompts: PromptBatch,
    queries: list[Query],
    plan: RunPlan,
    think: Think,
    seeds: list[list[int]],
) -> list[list[tuple[list[int], Found]]]:
    """For each prompt, each of its distinct thoughts, with what the search after it found."""

    def from_the_start(thought: Thought, query: Query) -> Found:
        own, row = prompts.with_new_cache(model), thought.prompt
        if own.can_split:  # If not, as with images, the other rows run too, and are thrown away.
            own, row = own.select(torch.tensor([row])), 0
        tokens = own.input_ids.new_tensor(thought.tokens).expand(len(own), -1)
        own = own.followed_by(model, tokens)
        return run_searches(model, own, [query] * len(own), plan).found(row)

    runner = plan.runner(model, prompts)
    thoughts = sample_thoughts(runner, think, seeds, prompts.eos_token_ids)
    after = [queries[thought.prompt] for thought in thoughts]
    after = [
        query._replace(options=mixed_with_prompt(query.options, thought.tokens))
        for query, thought in zip(after, thoughts, strict=True)
    ]
    if isinstance(runner, TreeRunner) and runner.look_ahead is not None:
        state = BeamSearch(after, prompts.eos_token_ids, plan.rounding(model))
        run_search(state, AfterThoughts(runner, thoughts, keeps=any(state.is_exact)))
        found = list(map(state.found, range(len(after))))
    else:  # The prompt and each thought run again, as one prompt.
        del runner  # Frees its cache.
        found = list(map(from_the_start, thoughts, after))
    results: list[list[tuple[list[int], Found]]] = [[] for _ in queries]
    for thought, own in zip(thoughts, found, strict=True):
        results[thought.prompt].append((thought.tokens, own))
    return results
