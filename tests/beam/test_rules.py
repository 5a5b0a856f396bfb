"""`boost` and `max_per_prefix`, against brute force."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gen_plugins import Trie
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.query import Query
from gen_plugins.beam.request import Request
from tests.beam.test_search import LOOK_AHEADS, boosted, model, run_batch
from tests.oracles import FILTER_FORMS, catalogs, filter_form, refused

BONUSES = st.sampled_from([-30, -1.5, 0, 0.25, 4, 50])
CAPS = st.none() | st.tuples(st.integers(1, 4), st.integers(1, 3))


def hits_of(trie, logprobs, boost=None, **options):
    search, _ = run_batch(Request.of(options | {"boost": boost}).queries([trie]), [logprobs])
    return search.found(0).hits(trie)


def brute_force(bonuses, logprobs, options):
    """`bonuses` has an entry for each sequence."""
    limit, found = options.max_new_tokens or 9, []
    for item in filter(lambda item: len(item) <= limit, bonuses):
        steps = [logprobs(item[:n])[token] for n, token in enumerate(item)]
        steps += [logprobs(item)[5:].max()] if options.score_eos and len(item) < limit else []
        found.append(
            ((sum(steps) + bonuses[item]) / len(steps) ** options.length_penalty, item, sum(steps))
        )
    (depth, count), seen, kept = options.max_per_prefix or (9, 1), Counter(), []
    for score, item, logprob in sorted(found, reverse=True):
        seen[item[:depth]] += 1
        kept += [(list(item), logprob, score)] * (seen[item[:depth]] <= count)
    return kept


def check_against_brute_force(data, **how):
    queries, models, boosts, expected = [], [], [], []
    with data.draw(FILTER_FORMS):
        for number in range(data.draw(st.integers(1, 2))):
            rows = data.draw(catalogs(most=14))
            lifts = [data.draw(BONUSES) for _ in rows]
            trie = Trie.from_sequences(rows, attributes={"lift": lifts, "row": range(len(rows))})
            hidden, gone = (data.draw(st.lists(st.integers(1, 14), max_size=3)) for _ in range(2))
            trie = trie.filter(where={"row": {"$nin": hidden}}, exclude=gone)
            by_id = {row: lift for row, lift in enumerate(lifts) if lift}
            boosts.append(data.draw(st.sampled_from(["lift", by_id, None])))
            bonuses = {}
            for row in set(range(len(rows))) - {*hidden, *gone}:
                own, item = lifts[row] * bool(boosts[-1]), tuple(rows[row])
                bonuses[item] = max(bonuses.get(item, own), own)
            options = SearchOptions(
                num_beams=len(bonuses),
                max_new_tokens=data.draw(st.none() | st.integers(1, 6)),
                length_penalty=data.draw(st.sampled_from([0, 1, 2])),
                score_eos=data.draw(st.booleans()),
                max_per_prefix=data.draw(CAPS),
            )
            queries.append(Query(trie, options))
            models.append(model(number))
            expected.append(brute_force(bonuses, models[-1], options))
        queries = boosted(queries, boosts)
    search, _ = run_batch(queries, models, look_ahead=data.draw(LOOK_AHEADS), **how)
    for prompt, own in enumerate(expected):
        found = [
            (h.token_ids, h.logprob, h.score)
            for h in search.found(prompt).hits(queries[prompt].trie)
        ]
        assert found == [
            (item, pytest.approx(logprob), pytest.approx(score)) for item, logprob, score in own
        ]


@settings(max_examples=300)
@given(data=st.data())
def test_as_many_beams_as_items_give_the_brute_force_ranking(data):
    check_against_brute_force(data)


@given(catalogs(), st.booleans(), st.booleans(), st.booleans())
def test_two_beams_lift_the_least_likely_item_to_the_top(rows, by_attribute, score_eos, do_sample):
    options = {"length_penalty": 0, "score_eos": score_eos}
    *_, last = hits_of(Trie.from_sequences(rows), model(0), num_beams=len(rows), **options)
    lifts = [1000 * (row == last.items[0]) for row in range(len(rows))]
    trie, boost = Trie.from_sequences(rows, attributes={"lift": lifts}), {last.items[0]: 1000}
    first, *_ = hits_of(
        trie,
        model(0),
        "lift" if by_attribute else boost,
        num_beams=2,
        do_sample=do_sample,
        seed=1,
        **options,
    )
    assert (first.token_ids, first.logprob) == (last.token_ids, pytest.approx(last.logprob))
    assert first.score == pytest.approx(last.logprob + 1000)


@given(catalogs(), st.integers(1, 3), st.integers(1, 3), st.integers(1, 8), st.booleans())
def test_a_cap_holds_and_the_list_still_fills(rows, depth, count, width, do_sample):
    rows = [(row * 4)[:4] for row in rows]
    groups = Counter(item[:depth] for item in set(map(tuple, rows)))
    hits = hits_of(
        Trie.from_sequences(rows),
        model(1),
        num_beams=width,
        max_per_prefix=(depth, count),
        do_sample=do_sample,
        seed=0,
    )
    assert max(Counter(tuple(hit.token_ids[:depth]) for hit in hits).values()) <= count
    assume(len(groups) >= width)
    assert len(hits) == width


@settings(max_examples=200)
@given(st.data(), catalogs(most=30), st.none() | st.integers(1, 4), st.booleans())
def test_a_shared_boost_steers_few_beams_as_it_does_in_a_catalog_without_the_excluded(
    data, rows, limit, score_eos
):
    ids, trie = st.integers(0, len(rows)), Trie.from_sequences(rows)
    boost = data.draw(st.dictionaries(ids, BONUSES, min_size=1))
    seen = [data.draw(st.sets(ids, max_size=4)) - {0} for _ in range(2)]
    options = {"num_beams": 2, "max_new_tokens": limit, "score_eos": score_eos}
    with filter_form(1, few_boosts=0):
        request = Request.of(options | {"boost": boost})
        queries = request.queries([trie.filter(exclude=own) for own in seen])
    assert len({id(query.bonuses and query.bonuses.shared) for query in queries}) == 1
    search, _ = run_batch(queries, [model(0)] * 2)
    for prompt, own in enumerate(seen):
        kept = [row for row in range(len(rows)) if row not in own]
        rebuilt = Trie.from_sequences([rows[row] for row in kept], item_ids=kept)
        found = search.found(prompt).hits(queries[prompt].trie)
        assert found == hits_of(rebuilt, model(0), boost, **options)


def test_a_boosted_item_that_is_hidden_or_too_long_draws_no_beam():
    trie, logprobs = (
        Trie.from_sequences([[0, 0], [1, 0], [1, 1, 1]]),
        lambda _: np.log([0.6, *[0.05] * 6]),
    )
    for each, limit in (trie.filter(exclude=[2]), None), (trie, 2):
        assert hits_of(each, logprobs, {2: 99}, num_beams=1, max_new_tokens=limit)[0].items == [0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"boost": {0: "2"}}, "the bonus of 0 is '2', not a number"),
        ({"boost": {0: float("nan")}}, "not within"),
        ({"boost": {1.5: 1}}, "an item id is an int or a string"),
        ({"boost": "kind"}, "kind holds strings, not numbers"),
        ({"boost": "lift"}, "unknown attribute 'lift'"),
        ({"boost": [{}, {}]}, "2 boosts for 1 prompts"),
        ({"boost": 3}, "boost must map"),
        ({"max_per_prefix": 2}, r"must be \(depth, count\)"),
        ({"max_per_prefix": (0, 1)}, "the depth of max_per_prefix"),
    ],
)
def test_bad_rules_are_refused(options, message):
    with refused(message, (ValueError, TypeError)):
        hits_of(
            Trie.from_sequences([[1]], attributes={"kind": ["a"]}), model(0), num_beams=1, **options
        )
