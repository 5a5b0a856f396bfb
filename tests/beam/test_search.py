import itertools
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gen_plugins import Trie
from gen_plugins.beam.ops import HOST
from gen_plugins.beam.options import Options
from gen_plugins.beam.search import BeamSearch
from tests import oracles
from tests.oracles import assert_hits, catalogs, refused

EOS = (5, 6)


def model(seed, coarse=False):
    """Log-probabilities over seven tokens. Coarse ones make many ties."""

    def logprobs(prefix):
        rng = np.random.default_rng([seed, len(prefix), *prefix])
        return -rng.integers(1, 3, 7).astype(float) if coarse else np.log(rng.dirichlet([1] * 7))

    return logprobs


def run(trie, logprobs, eos=EOS, ops=HOST, **options):
    search, beams = BeamSearch(trie, eos, Options(**options), ops), [()]
    while search.width:
        table = ops.floats(np.array([logprobs(beam) for beam in beams]))
        moves = search.step.score(lambda rows, tokens, table=table: table[rows, tokens])
        parents, tokens = search.advance(moves)
        beams = [(*beams[p], t) for p, t in zip(parents.tolist(), tokens.tolist(), strict=True)]
    return [finish.hit for finish in search.results()]


def check_against_the_plain_search(data, **how):
    sequences = data.draw(catalogs())
    gone = data.draw(st.sets(st.integers(1, 30)))
    trie = Trie.from_sequences(sequences).filter(exclude=list(gone))
    sequences = [tokens for row, tokens in enumerate(sequences) if row not in gone]
    width, limit = data.draw(st.integers(1, 12)), data.draw(st.none() | st.integers(1, 7))
    penalty, renormalize = data.draw(st.sampled_from([0, 1, 2, -0.5])), data.draw(st.booleans())
    logprobs = model(data.draw(st.integers(0, 99)), not renormalize and data.draw(st.booleans()))
    eos = data.draw(st.sampled_from([EOS, EOS[:1]]))
    options = dict(max_new_tokens=limit, length_penalty=penalty, renormalize=renormalize)  # noqa: C408
    hits = run(trie, logprobs, eos, num_beams=width, **options, **how)
    expected = oracles.beam_search(sequences, logprobs, eos, width, limit, penalty, renormalize)
    assert_hits(hits, expected)
    assert len(hits) == min(width, len({tuple(s) for s in sequences if len(s) <= (limit or 9)}))
    assert [hit.items for hit in hits] == [trie.lookup(hit.token_ids) for hit in hits]


@given(data=st.data())
def test_equals_the_plain_search(data):
    check_against_the_plain_search(data)


@given(catalogs())
def test_as_many_beams_as_items_rank_the_whole_catalog(sequences):
    logprobs, scores = model(0), {}
    for item in map(tuple, sequences):
        total = sum(logprobs(item[:n])[token] for n, token in enumerate(item))
        scores[item] = (total + logprobs(item)[5:].max()) / (len(item) + 1)
    hits = run(Trie.from_sequences(sequences), logprobs, num_beams=len(scores))
    assert [tuple(hit.token_ids) for hit in hits] == sorted(scores, key=scores.get, reverse=True)


def test_both_survivors_may_descend_from_one_parent():
    trie = Trie.from_sequences([[0, 2, 1], [1, 3, 0], [1, 4, 2]])
    tables = {(): [-1, -2, -9, -9, -9, -9, -9], (0,): [-9] * 7}
    hits = run(trie, lambda prefix: tables.get(prefix, [-1] * 7), num_beams=2)
    assert [hit.token_ids for hit in hits] == [[1, 3, 0], [1, 4, 2]]


@pytest.mark.parametrize("value", [-math.inf, math.nan])
@pytest.mark.parametrize("options", [{}, {"renormalize": True}, {"do_sample": True}])
def test_an_item_is_never_lost_for_being_impossible(value, options):
    hits = run(Trie.from_sequences([[0, 1], [2]]), lambda _: [value] * 7, num_beams=5, **options)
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
    assert hits == run(trie, model(1), num_beams=width, **options)
    assert len({tuple(hit.token_ids) for hit in hits}) == min(width, len(trie))


def test_a_model_without_eos_can_search_items_of_one_length():
    hits = run(Trie.from_sequences([[0, 1], [2, 3]]), lambda _: [-1] * 7, (), num_beams=3)
    assert_hits(hits, [([0, 1], -2, -1), ([2, 3], -2, -1)])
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
        ({"temperature": 0, "do_sample": True}, ValueError),
    ],
)
def test_bad_options_are_named(options, kind):
    with refused(next(iter(options)), kind):
        Options(**{"num_beams": 1} | options)
