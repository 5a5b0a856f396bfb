"""Samples the thoughts of a batch of prompts with a transformers model, and searches after each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from gen_plugins.beam.bounds import rounding_of
from gen_plugins.beam.hits import Found
from gen_plugins.beam.query import Query
from gen_plugins.beam.sampling import mixed_with_prompt
from gen_plugins.beam.search import BeamSearch
from gen_plugins.beam.thinking import Think
from gen_plugins.hf.inputs.prompts import Prompts
from gen_plugins.hf.runners import driver
from gen_plugins.hf.runners.capabilities import Capabilities
from gen_plugins.hf.runners.choice import runner_for, running
from gen_plugins.runtime.search import run_search
from gen_plugins.runtime.thoughts import AfterThoughts, Thought, sample_thoughts
from gen_plugins.runtime.tree import TreeRunner


def run_thoughts(
    model: Any,
    prompts: Prompts,
    queries: Sequence[Query],
    lacks: Capabilities,
    think: Think,
    seeds: Sequence[Sequence[int]],
) -> list[list[tuple[list[int], Found]]]:
    """For each prompt, each of its distinct thoughts, with what the search after it found."""
    eos = prompts.eos_token_ids
    # Sampling never comes back to an earlier node, so it needs no runner that can.
    plain = [q._replace(options=replace(q.options, exact=False, max_nodes=None)) for q in queries]
    no_graphs = lacks._replace(graphs="a thought's depth changes with every token")
    runner = runner_for(model, prompts, BeamSearch(plain, eos), no_graphs, thought=think.longest)
    with running(runner):
        thoughts = sample_thoughts(runner, think, seeds, eos)
        each = [_after(queries[thought.prompt], thought) for thought in thoughts]
        found = None
        if isinstance(runner, TreeRunner) and runner.look_ahead is not None:
            search = BeamSearch(each, eos, rounding_of(runner.dtype))
            run_search(search, AfterThoughts(runner, thoughts, keeps=any(search.is_exact)))
            found = [search.found(number) for number in range(len(each))]
    del runner  # With its cache.
    if found is None:
        pairs = zip(thoughts, each, strict=True)
        found = [_from_the_start(model, prompts, *pair, lacks) for pair in pairs]
    results: list[list[tuple[list[int], Found]]] = [[] for _ in queries]
    for thought, own in zip(thoughts, found, strict=True):
        results[thought.prompt].append((thought.tokens, own))
    return results


def _after(query: Query, thought: Thought) -> Query:
    return query._replace(options=mixed_with_prompt(query.options, thought.tokens))


def _from_the_start(
    model: Any, prompts: Prompts, thought: Thought, query: Query, lacks: Capabilities
) -> Found:
    """Where the tree does not hold, the prompt and its thought run again, as one prompt."""
    prompts, row, device = prompts.with_new_cache(model), thought.prompt, prompts.input_ids.device
    if prompts.can_split:  # If not, as with images, the other rows run too, and are thrown away.
        prompts, row = prompts.select(torch.tensor([row], device=device)), 0
    tokens = torch.tensor(thought.tokens, device=device).expand(len(prompts), -1)
    longer = prompts.followed_by(model, tokens)
    return driver.run_searches(model, longer, [query] * len(prompts), lacks)[row]
