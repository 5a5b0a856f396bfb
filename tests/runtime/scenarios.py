"""What every runner must do. A new runner is covered by adding an `Engine` for it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from gen_plugins import Trie
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.query import Query
from gen_plugins.beam.search import BeamSearch
from gen_plugins.runtime import budget
from gen_plugins.runtime.score import run_scores
from gen_plugins.runtime.search import run_search
from gen_plugins.runtime.self_check import ProbeTree
from gen_plugins.trie.trie import view_of
from tests import oracles
from tests.hf.models import MIXED, PROMPT, Subject, random_ids

ITEMS = MIXED + random_ids(14, length=4, codes=3)
TRIE = Trie.from_sequences(ITEMS)
PROMPTS = [PROMPT, PROMPT[::-1]]


class Engine(NamedTuple):
    subject: Subject  # The same weights in transformers, as the oracle.
    run: Callable  # `run(prompts, keeps, work)` returns `work(runner)`. `work` is a partial.
    returns_to_nodes: bool = True  # Whether it can run an exact search.


def check_search(engine, width=3, **options):
    query = Query(TRIE, SearchOptions(num_beams=width, **options))
    search, it = BeamSearch([query] * 2, tuple(engine.subject.eos)), engine.subject
    engine.run(PROMPTS, search.is_exact, partial(run_search, search))
    oracle_width = 99 if options.pop("exact", False) else width
    for number, prompt in enumerate(PROMPTS):
        expected = oracles.beam_search(ITEMS, it.logprobs(prompt), it.eos, oracle_width, **options)
        oracles.assert_hits(search.found(number).hits(TRIE), expected[:width], 1e-3)


def check_scores(engine, most_leaves=99, **options):
    it, query = engine.subject, Query(TRIE, SearchOptions(num_beams=1, **options))
    search, ends = BeamSearch([query] * 2, tuple(it.eos)), [view_of(TRIE).ends(None)] * 2
    found = engine.run(PROMPTS, None, partial(run_scores, search, ends, most_leaves=most_leaves))
    for prompt, own in zip(PROMPTS, found.view(2, -1), strict=True):
        ranking = oracles.beam_search(ITEMS, it.logprobs(prompt), it.eos, 99, **options)
        expected = {tuple(tokens): logprob for tokens, logprob, _ in ranking}
        np.testing.assert_allclose(own, [expected[tuple(item)] for item in ITEMS], atol=1e-3)


def searches(engine):
    check_search(engine)
    check_search(engine, beam_widths=[1, 4], score_eos=False)


def searches_with_a_narrow_output_layer(engine):
    check_search(engine, renormalize=True)
    check_search(engine, renormalize="catalog")


def searches_exactly(engine):
    if engine.returns_to_nodes:
        check_search(engine, width=2, exact=True)
    check_search(engine, width=len(ITEMS))


def ranks_on_the_device_with_logits_in_parts(engine):
    with (
        patch("gen_plugins.runtime.search.ranks_on", lambda _: True),
        patch("gen_plugins.runtime.search.passes.plan", lambda *_: None),
        patch.object(budget, "rows_of_logits", lambda *_: 2),
    ):
        check_search(engine)
        check_search(engine, renormalize=True)


def scores(engine):
    check_scores(engine)
    check_scores(engine, renormalize=True, score_eos=False)


def scores_in_parts(engine):
    check_scores(engine, most_leaves=5, renormalize="catalog")


def passes_the_self_check(engine):
    probe, after = ProbeTree(300), engine.subject.logprobs()
    expected = torch.tensor(np.array([after(tuple(prefix)) for prefix in probe.prefixes]))
    engine.run([PROMPT], None, lambda runner: probe.check(runner, expected))


SCENARIOS = [
    searches,
    searches_with_a_narrow_output_layer,
    searches_exactly,
    ranks_on_the_device_with_logits_in_parts,
    scores,
    scores_in_parts,
    passes_the_self_check,
]
