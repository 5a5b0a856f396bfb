import itertools
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gen_plugins import Trie
from gen_plugins.beam import passes
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.passes import LookAhead
from gen_plugins.beam.query import Query
from gen_plugins.beam.request import Request
from gen_plugins.beam.sampling import mixed_with_prompt
from gen_plugins.beam.search import BeamSearch
from tests import oracles
from tests.oracles import assert_hits, catalogs, refused

EOS = (5, 6)


def model(seed, coarse=False):
    """Log-probabilities over seven tokens. Coarse ones make many ties."""

    def logprobs(prefix):
        rng = np.random.default_rng([seed, len(prefix), *prefix])
        values = -rng.integers(1, 3, 7) if coarse else np.log(rng.dirichlet([1] * 7))
        return values.astype(np.float32).astype(float)  # As a model gives them.

    return logprobs


def on_host(search, step, table):
    """Ranks a step from its float32 log-probabilities, a few rows at a time."""
    ranker = search.ranker(step)
    for part in np.array_split(table, 3):
        ranker.add_logits(part, np.zeros(len(part), np.float32), None)
    return ranker.finish()


def run_batch(queries, models, eos=EOS, rank=on_host, look_ahead=None, rounding=0.0):
    """The finished search, and the prefixes that each pass ran."""
    search, prefixes, ran = BeamSearch(queries, eos, rounding), {}, []

    def table_of(nodes):
        tables, ran[len(ran) :] = [], [[]]
        for prompt, node, parent, token, depth in np.transpose(nodes).tolist():
            assert (prompt, node) not in prefixes, "a node runs once"
            prefixes[prompt, node] = (*prefixes[prompt, parent], token) if depth else ()
            tables.append(models[prompt](prefixes[prompt, node]))
            ran[-1].append(prefixes[prompt, node])
        return np.array(tables, np.float32)

    while not search.done:
        if ahead := passes.plan(search, look_ahead):
            scores = table_of(ahead.nodes)[ahead.moves.rows(), ahead.moves.tokens]
            passes.advance(search, ahead, scores)
        else:
            search.advance(step := search.step(), *rank(search, step, table_of(search.live)))
    return search, ran


def boosted(queries, boost):
    """Queries with options of their own, each with its boost."""
    boosts = boost if isinstance(boost, list) else [boost] * len(queries)
    return [
        Request(query.options, seed=query.options.seed, boost=own).queries([query.trie])[0]
        for query, own in zip(queries, boosts, strict=True)
    ]


def hits_of(search, prompt=0):
    return search.found(prompt).hits(search.queries[prompt].trie)


def run(trie, logprobs, eos=EOS, rank=on_host, look_ahead=None, **options):
    query = Query(trie, SearchOptions(**options))
    return hits_of(run_batch([query], [logprobs], eos, rank, look_ahead)[0])


SCORE_EOS = st.sampled_from([None, True, False])
LOOK_AHEADS = st.none() | st.builds(LookAhead, st.integers(0, 8), st.integers(1, 60))


def check_against_the_plain_search(data, **how):
    """A batch in which each prompt has a trie, a model and options of its own."""
    eos, queries, models, expected = data.draw(st.sampled_from([EOS, EOS[:1]])), [], [], []
    for _ in range(data.draw(st.integers(1, 3))):
        sequences, gone = data.draw(catalogs()), data.draw(st.sets(st.integers(1, 30)))
        trie, catalog = Trie.from_sequences(sequences).filter(exclude=list(gone)), sequences
        sequences = [tokens for row, tokens in enumerate(sequences) if row not in gone]
        width, limit = data.draw(st.integers(1, 12)), data.draw(st.none() | st.integers(1, 7))
        penalty = data.draw(st.sampled_from([0, 1, 2, -0.5]))
        more = {"renormalize": data.draw(st.booleans()), "score_eos": data.draw(SCORE_EOS)}
        coarse = not more["renormalize"] and data.draw(st.booleans())
        models.append(model(data.draw(st.integers(0, 99)), coarse))
        more["beam_widths"] = data.draw(st.none() | st.lists(st.integers(1, 9), min_size=1))
        options = SearchOptions(
            num_beams=width, max_new_tokens=limit, length_penalty=penalty, **more
        )
        queries.append(Query(trie, options))
        expected.append(
            oracles.beam_search(
                sequences, models[-1], eos, width, limit, penalty, catalog=catalog, **more
            )
        )
        fitting = {tuple(tokens) for tokens in sequences if len(tokens) <= (limit or 9)}
        assert more["beam_widths"] or len(expected[-1]) == min(width, len(fitting))
    search, _ = run_batch(queries, models, eos, look_ahead=data.draw(LOOK_AHEADS), **how)
    assert search.hits() == [hits_of(search, prompt) for prompt in range(len(queries))]
    for prompt, (trie, *_) in enumerate(queries):
        hits, found = hits_of(search, prompt), search.found(prompt)
        assert_hits(hits, expected[prompt])
        for hit, tokens in zip(hits, found.rows(found.tokens), strict=True):
            assert hit.items == trie.lookup(hit.token_ids)
            assert tokens[: len(hit.token_ids)] == hit.token_ids
            assert len(hit.token_logprobs) == len(tokens)
            assert sum(hit.token_logprobs) == pytest.approx(hit.logprob)


@settings(max_examples=200)
@given(data=st.data())
def test_equals_the_plain_search(data):
    check_against_the_plain_search(data)


@given(catalogs())
def test_as_many_beams_as_items_rank_the_whole_catalog(sequences):
    logprobs, scores = model(0), {}
    for item in map(tuple, sequences):
        total = sum(logprobs(item[:n])[token] for n, token in enumerate(item))
        scores[item] = (total + logprobs(item)[5:].max()) / (len(item) + 1)
    options = {"num_beams": len(scores), "length_penalty": 1, "score_eos": True}
    hits = run(Trie.from_sequences(sequences), logprobs, **options)
    assert [tuple(hit.token_ids) for hit in hits] == sorted(scores, key=scores.get, reverse=True)


def test_both_survivors_may_descend_from_one_parent():
    trie = Trie.from_sequences([[0, 2, 1], [1, 3, 0], [1, 4, 2]])
    tables = {(): [-1, -2, -9, -9, -9, -9, -9], (0,): [-9] * 7}
    hits = run(trie, lambda prefix: tables.get(prefix, [-1] * 7), num_beams=2)
    assert [hit.token_ids for hit in hits] == [[1, 3, 0], [1, 4, 2]]


@pytest.mark.parametrize("options", [{}, {"renormalize": True}, {"do_sample": True}])
def test_an_item_is_never_lost_for_being_impossible(options):
    hits = run(
        Trie.from_sequences([[0, 1], [2]]), lambda _: [-math.inf] * 7, num_beams=5, **options
    )
    assert sorted(hit.token_ids for hit in hits) == [[0, 1], [2]]
    assert not any(math.isnan(hit.score) for hit in hits)


def test_sampling_draws_whole_items_without_replacement():
    items = [(0,), (0, 1), (0, 2, 1), (3, 1), (3, 4)]
    trie, logprobs, chance = Trie.from_sequences(items), model(3), {}
    for item in items:
        chance[item] = 1.0
        for n, token in enumerate((*item, 5)):
            weights = np.exp(logprobs(item[:n]) / 2)
            chance[item] *= weights[token] / weights[oracles.allowed(items, item[:n], [5])].sum()
    draws, options = 1500, {"num_beams": 2, "do_sample": True, "temperature": 2.0}
    table = {prefix: logprobs(prefix) for prefix in oracles.prefixes(items)}
    seen = Counter(
        frozenset(tuple(hit.token_ids) for hit in run(trie, table.get, (5,), seed=seed, **options))
        for seed in range(draws)
    )
    for a, b in itertools.combinations(items, 2):
        p = chance[a] * chance[b] * (1 / (1 - chance[a]) + 1 / (1 - chance[b]))
        assert abs(seen[frozenset((a, b))] - draws * p) < 4 * math.sqrt(draws * p * (1 - p))


@given(catalogs(), st.integers(-(2**63), 2**64 - 1), st.integers(1, 4))
def test_a_seed_repeats_its_distinct_draws(sequences, seed, width):
    trie, options = Trie.from_sequences(sequences), {"do_sample": True, "seed": seed}
    hits = run(trie, model(1), num_beams=width, **options)
    assert hits == run(trie, model(1), look_ahead=LookAhead(9, 99), num_beams=width, **options)
    assert len({tuple(hit.token_ids) for hit in hits}) == min(width, len(trie))


def test_a_model_without_eos_can_search_items_of_one_length():
    hits = run(Trie.from_sequences([[0, 1], [2, 3]]), lambda _: [-1] * 7, (), num_beams=3)
    assert_hits(hits, [([0, 1], -2, -2), ([2, 3], -2, -2)])
    with refused("need an EOS"):
        run(Trie.from_sequences([[0, 1], [2]]), model(0), (), num_beams=3)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"num_beams": 0}, ValueError),
        ({"num_beams": 65_537}, ValueError),
        ({"num_beams": 2.0}, TypeError),
        ({"max_new_tokens": 0}, ValueError),
        ({"length_penalty": math.nan}, ValueError),
        ({"seed": "x"}, TypeError),
        ({"renormalize": "catalogue"}, ValueError),
        ({"score_eos": "no"}, TypeError),
        ({"beam_widths": []}, ValueError),
        ({"beam_widths": [4, 0]}, ValueError),
        ({"beam_widths": 4}, TypeError),
        ({"exact": "yes"}, TypeError),
        ({"exact": True, "do_sample": True}, ValueError),
        ({"exact": True, "max_per_prefix": (1, 1)}, ValueError),
        ({"max_nodes": 5}, ValueError),
        ({"max_nodes": 0, "exact": True}, ValueError),
        ({"temperature": 0, "do_sample": True}, ValueError),
    ],
)
def test_bad_options_are_named(options, kind):
    with refused(next(iter(options)), kind):
        SearchOptions(**{"num_beams": 1} | options)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("options", [{}, {"renormalize": True}, {"do_sample": True}])
def test_a_score_that_is_no_number_fails_its_own_prompt_alone(value, options):
    query = Query(Trie.from_sequences([[0, 1], [0, 2]]), SearchOptions(num_beams=1, **options))
    models = [lambda prefix: [-1, -1, value if prefix else -1, *[-1] * 4], model(0)]
    search, _ = run_batch([query, query], models)
    assert len(hits_of(search, 1)) == 1
    with refused("NaN or infinite"):
        hits_of(search)


def test_a_node_that_no_beam_reaches_cannot_fail_the_search():
    def logprobs(prefix):
        return [math.nan] * 7 if prefix == (0, 2) else [-1, -1, -9, -1, -1, -1, -1]

    trie, ahead = Trie.from_sequences([[0, 1, 3], [0, 2, 3]]), LookAhead(9, 99)
    query = Query(trie, SearchOptions(num_beams=1, score_eos=True))
    search, ran = run_batch([query], [logprobs], look_ahead=ahead)
    assert (0, 2) in ran[1]
    assert hits_of(search)[0].token_ids == [0, 1, 3]


def test_looking_ahead_runs_small_subtrees_in_one_pass_and_large_ones_a_level_at_a_time():
    def sizes(items, most_nodes=99, graph_nodes=0):
        query = Query(Trie.from_sequences(items), SearchOptions(num_beams=2, score_eos=True))
        _, ran = run_batch([query], [model(0)], look_ahead=LookAhead(1, most_nodes, graph_nodes))
        return list(map(len, ran))

    chains = [[first, *[1] * 9] for first in range(4)]
    assert sizes(chains) == [1, 20]
    assert sizes(chains, most_nodes=8) == sizes(chains, graph_nodes=9) == [1, 8, 8, 4]
    assert sizes(chains, graph_nodes=1) == [1, 20]  # The live beams have no graph anyway.
    assert sizes(list(itertools.product(range(5), repeat=3))) == [1, 2, 2, 2]


def test_without_eos_an_item_is_drawn_as_often_as_the_longer_ones_that_it_begins():
    trie = Trie.from_sequences([[0], [0, 1], [0, 2], [3]])
    options = {"num_beams": 1, "do_sample": True, "score_eos": False}
    seen = Counter(
        tuple(run(trie, lambda _: [-2] * 7, seed=seed, **options)[0].token_ids)
        for seed in range(1200)
    )
    assert seen == pytest.approx({(0,): 400, (0, 1): 200, (0, 2): 200, (3,): 400}, abs=55)


def test_a_seed_is_mixed_with_its_prompt():
    def options(seed, prompts):
        request = Request.of({"num_beams": 1, "do_sample": True, "seed": seed})
        return [query.options for query in request.queries([Trie.from_sequences([[1]])] * prompts)]

    same, _, other = options([7, 7, 8], 3)
    assert options(7, 2) == [same, same]
    cases = (same, [1]), (same, [2]), (other, [1]), (same, [1], [b"image"]), (same, [1])
    seeds = [mixed_with_prompt(*case).seed for case in cases]
    assert len(set(seeds)) == 4 and seeds[0] == seeds[-1]
    with refused("2 seeds for 3 prompts"):
        options([1, 2], 3)
