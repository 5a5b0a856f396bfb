"""`exact`, `max_nodes` and `Hit.proven`, against the brute-force ranking."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gen_plugins import Hit, Trie
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.query import Query
from tests import oracles
from tests.beam.test_rules import BONUSES
from tests.beam.test_search import EOS, LOOK_AHEADS, boosted, hits_of, model, run, run_batch
from tests.oracles import FILTER_FORMS, assert_hits, catalogs


def ranking(items, bonuses, logprobs, options):
    """Every item that fits as `(tokens, logprob, score)`, best first."""
    limit, more = options.max_new_tokens, {"score_eos": options.score_eos}
    everything = oracles.beam_search(
        items, logprobs, EOS, 999, limit, 0, options.renormalize, **more
    )
    ranked = []
    for tokens, logprob, _ in everything:
        length = min(len(tokens) + options.score_eos, limit or 99)
        score = (logprob + bonuses.get(tuple(tokens), 0)) / length**options.length_penalty
        ranked.append((tokens, logprob, score))
    return sorted(ranked, key=lambda hit: (-hit[2], hit[0]))


def check_exact_and_proven(data, **how):
    """A batch in which some prompts are exact, some run out of nodes, and some are plain."""
    queries, models, boosts, truths = [], [], [], []
    with data.draw(FILTER_FORMS):
        for _ in range(data.draw(st.integers(1, 3))):
            rows, gone = data.draw(catalogs(most=40)), data.draw(st.sets(st.integers(1, 40)))
            boost = data.draw(st.dictionaries(st.integers(0, 40), BONUSES, max_size=3))
            bonuses = {}
            for row in set(range(len(rows))) - gone:
                own = boost.get(row, 0)
                bonuses[tuple(rows[row])] = max(bonuses.get(tuple(rows[row]), own), own)
            exact, renormalize = data.draw(st.booleans()), data.draw(st.booleans())
            options = SearchOptions(
                num_beams=data.draw(st.integers(1, 4)),
                max_new_tokens=data.draw(st.none() | st.integers(1, 6)),
                length_penalty=data.draw(st.sampled_from([0, 1, 2, -0.5])),
                renormalize=renormalize,
                score_eos=data.draw(st.booleans()),
                beam_widths=data.draw(st.sampled_from([None, (1,), (1, 5)])),
                exact=exact,
                max_nodes=data.draw(st.none() | st.integers(1, 15)) if exact else None,
            )
            queries.append(Query(Trie.from_sequences(rows).filter(exclude=list(gone)), options))
            coarse = not renormalize and data.draw(st.booleans())
            models.append(model(data.draw(st.integers(0, 99)), coarse))
            boosts.append(boost)
            truths.append(ranking(list(bonuses), bonuses, models[-1], options))
        queries = boosted(queries, boosts)
    search, _ = run_batch(queries, models, look_ahead=data.draw(LOOK_AHEADS), rounding=1e-9, **how)
    for prompt, (query, truth) in enumerate(zip(queries, truths, strict=True)):
        hits = hits_of(search, prompt)
        proven = [hit for hit in hits if hit.proven]
        assert_hits(proven, truth[: len(proven)])
        if query.options.exact and not search.found(prompt).ran_out_of_nodes:
            assert_hits(hits, truth[: query.options.num_beams])
            runner_up = truth[len(hits)][2] if len(truth) > len(hits) else -np.inf
            assert [hit.proven for hit in hits] == [hit.score > runner_up + 1e-7 for hit in hits]


@settings(max_examples=300)
@given(data=st.data())
def test_an_exact_search_is_the_brute_force_ranking_and_no_hit_is_proven_wrongly(data):
    check_exact_and_proven(data)


@given(catalogs(most=60), st.integers(1, 3), st.integers(1, 20), st.integers(0, 9))
def test_max_nodes_bounds_the_work_and_the_hits_are_no_worse_than_the_plain_search_s(
    rows, width, most, seed
):
    trie = Trie.from_sequences(rows)
    (plain, ran), (exact, ran_exactly) = (
        run_batch([Query(trie, SearchOptions(num_beams=width, **more))], [model(seed)])
        for more in ({}, {"exact": True, "max_nodes": most})
    )
    nodes, plain_nodes = (sum(map(len, each[1:])) for each in (ran_exactly, ran))
    assert nodes <= max(most, plain_nodes) and nodes <= exact.queries[0].most_nodes(EOS)
    assert nodes >= most or not exact.found(0).ran_out_of_nodes
    assert all(a.score >= b.score for a, b in zip(hits_of(exact), hits_of(plain), strict=True))


def test_a_plain_search_proves_what_no_pruned_beam_could_beat():
    tables = {(): [-0.1, -1, -3, -9, -9], (0,): [-9, -9, -9, -0.2, -2.95], (1,): [-9] * 5}
    trie = Trie.from_sequences(list(itertools.product(range(3), (3, 4))))
    hits = run(trie, lambda prefix: tables.get(prefix, [-0.01] * 5), (), num_beams=2)
    assert [(hit.token_ids, hit.proven) for hit in hits] == [([0, 3], True), ([0, 4], False)]


@pytest.mark.parametrize(("rounding", "proven"), [(0.02, True), (0.03, False), (np.inf, False)])
def test_a_lead_within_the_rounding_of_both_items_proves_nothing(rounding, proven):
    query = Query(Trie.from_sequences([[0], [1]]), SearchOptions(num_beams=1))
    search, _ = run_batch([query], [lambda _: [-1, -1.05]], (), rounding=rounding)
    assert hits_of(search)[0].proven == proven


@pytest.mark.parametrize(("rounding", "proven"), [(0.1, True), (0.2, False), (np.inf, False)])
def test_an_exact_search_counts_the_beams_that_it_leaves_unexplored(rounding, proven):
    """The hit has two tokens, and leads a pruned beam of one token by 0.5."""
    query = Query(Trie.from_sequences([[0, 0], [1, 0]]), SearchOptions(num_beams=1, exact=True))
    search, ran = run_batch([query], [lambda _: [-1, -2.5]], (), rounding=rounding)
    assert (hits_of(search)[0].proven, ran) == (proven, [[()], [(0,)]])


@pytest.mark.parametrize("options", [{"do_sample": True}, {"max_per_prefix": (1, 5)}])
def test_a_draw_or_a_capped_list_is_never_proven(options):
    hits = run(Trie.from_sequences([[0], [1]]), model(0), num_beams=5, **options)
    assert [hit.proven for hit in hits] == [False, False]


def test_a_hit_of_four_fields_equals_one_that_a_search_made():
    (hit,) = run(Trie.from_sequences([[0]]), lambda _: [-1.0], (), num_beams=1)
    assert hit == Hit([0], [0], -1.0, -1.0) and hit.proven and hit.token_logprobs == [-1.0]
