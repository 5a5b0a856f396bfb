"""How an item's end is scored by default, and that an id is listed once."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from gen_plugins import Trie
from gen_plugins.beam.request import Request
from gen_plugins.trie.outline import from_outline, outline_of
from tests import oracles
from tests.beam.test_search import EOS, LOOK_AHEADS, model, run, run_batch
from tests.oracles import FILTER_FORMS, assert_hits, catalogs

WORDS, MARKS = ["a", "b", "c", ".", ",", "</s>", "<end>"], (3, 4)
TOKENIZER = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}))
TOKENIZER.pre_tokenizer = pre_tokenizers.Whitespace()


def text_trie(rows, **more):
    texts = [" ".join(WORDS[token] for token in row) for row in rows]
    return Trie.from_strings(texts, TOKENIZER, **{"item_ids": range(len(rows))} | more)


def narrowed(data, trie, ids):
    """The trie under some filter that keeps the first id, and the ids that it keeps."""
    kept = {ids[0], *data.draw(st.sets(st.sampled_from(ids)))}
    with data.draw(FILTER_FORMS):
        if data.draw(st.booleans()):
            return trie.filter(exclude=list(set(ids) - kept)), kept
        return trie.filter(include=[*kept, ids[-1]]).filter(exclude=list({ids[-1]} - kept)), kept


def searched(data, trie, catalog, logprobs, how, **options):
    """The hits, from the trie itself or from the outline that a server's worker would get."""
    ways = [trie, *(from_outline(outline_of(trie, own), own) for own in (catalog, None))]
    queries = Request.of(options).queries([data.draw(st.sampled_from(ways))])
    search, _ = run_batch(queries, [logprobs], look_ahead=data.draw(LOOK_AHEADS), **how)
    return search.found(0).hits(trie)


def check_marks(data, **how):
    rows, logprobs = data.draw(catalogs(longest=3)), model(data.draw(st.integers(0, 99)))
    trie, kept = narrowed(data, catalog := text_trie(rows), range(len(rows)))
    width, renormalize = data.draw(st.integers(1, 9)), data.draw(st.booleans())
    hits = searched(data, trie, catalog, logprobs, how, num_beams=width, renormalize=renormalize)
    more = {"renormalize": renormalize, "catalog": rows, "marks": MARKS}
    assert_hits(hits, oracles.beam_search([rows[n] for n in kept], logprobs, EOS, width, **more))


@settings(max_examples=150)
@given(data=st.data())
def test_text_ends_with_the_likeliest_mark_that_no_longer_item_goes_on_with(data):
    check_marks(data)


def test_the_catalog_before_any_filter_decides_and_a_file_keeps_that(tmp_path):
    def logprob(trie, **options):
        table = [-1, -1, -1, -2, -3, -5, -9]
        hits = run(trie, lambda _: table, num_beams=9, **options)
        return next(hit.logprob for hit in hits if hit.items == [0])

    text_trie([[0], [0, 3, 1]]).save(tmp_path / "text.trie")
    text_trie([[0], [0, 1]], suffix=" c").save(tmp_path / "suffix.trie")
    text, mixed = Trie.load(tmp_path / "text.trie"), Trie.from_sequences([[0], [1, 1]])
    assert logprob(text_trie([[0], [1]])) == -1 - 2
    assert logprob(text) == logprob(text.filter(include=[0])) == -1 - 3
    assert logprob(text.merge(text_trie([[1]], item_ids=[7]))) == -1 - 3
    assert logprob(text, score_eos=True) == logprob(text, do_sample=True) == -1 - 5
    assert logprob(text, score_eos=False) == -1
    assert logprob(Trie.load(tmp_path / "suffix.trie")) == -1 - 1
    assert logprob(Trie.from_sequences([[0, 1], [1, 1]])) == -1 - 1
    assert logprob(mixed) == logprob(mixed.filter(include=[0])) == -1 - 5


@pytest.mark.parametrize(
    ("trie", "options", "expected"),
    [
        (text_trie([[0]]), {}, [0, 5]),
        (text_trie([[0]]), {"score_eos": False}, [0]),
        (Trie.from_sequences([[0, 1]]), {}, [0, 1, 5]),
        (Trie.from_sequences([[0, 1]]), {"max_new_tokens": 2}, [0, 1]),
    ],
)
def test_an_answer_ends_with_eos_and_never_with_a_mark(trie, options, expected):
    queries = Request.of({"num_beams": 1} | options).queries([trie])
    search, _ = run_batch(queries, [lambda _: [-1, -1, -1, -1, -1, -5, -9]])
    assert search.found(0).generated(queries[0], EOS) == [expected]


def check_each_id_once(data, **how):
    rows, logprobs = data.draw(catalogs()), model(data.draw(st.integers(0, 99)))
    ids = [data.draw(st.integers(0, 7)) for _ in rows]
    trie, kept = narrowed(data, catalog := Trie.from_sequences(rows, item_ids=ids), ids)
    width, exact = data.draw(st.integers(1, 5)), data.draw(st.booleans())
    score_eos, limit = data.draw(st.booleans()), data.draw(st.none() | st.integers(1, 5))
    options = {"num_beams": width, "exact": exact, "score_eos": score_eos, "max_new_tokens": limit}
    found = searched(data, trie, catalog, logprobs, how, **options)
    hits = [(hit.items, hit.token_ids) for hit in found]

    shown, truth, listed = [row for row, n in zip(rows, ids, strict=True) if n in kept], [], set()
    for tokens, _, _ in oracles.beam_search(shown, logprobs, EOS, 99, limit, score_eos=score_eos):
        if new := [item for item in trie.lookup(tokens) if item not in listed]:
            truth.append((new, tokens))
            listed.update(new)
    named = [item for items, _ in hits for item in items]
    assert len(set(named)) == len(named) >= min(width, len(listed))
    proven = sum(hit.proven for hit in found)
    assert hits[:proven] == truth[:proven]
    assert not exact or (hits == truth[:width] and proven == len(hits))


@settings(max_examples=400)
@given(data=st.data())
def test_an_id_is_listed_once_and_the_list_still_fills(data):
    check_each_id_once(data)


def test_each_prefix_is_a_spelling_of_its_item():
    trie = text_trie([[0], [1]], prefix=["", "c "], attributes={"n": [7, 8]})
    assert list(trie.items()) == [(0, [0]), (0, [2, 0]), (1, [1]), (1, [2, 1])]
    assert list(trie.filter(where={"n": 8}).items()) == [(1, [1]), (1, [2, 1])]


def test_a_cap_counts_an_id_once():
    trie = Trie.from_sequences([[0, 0], [0, 1], [0, 2], [0, 3], [1, 0]], item_ids=list("aabcd"))
    hits = run(trie, lambda _: -np.arange(7.0), num_beams=3, max_per_prefix=(1, 2))
    assert [hit.items for hit in hits] == [["a"], ["d"], ["b"]]


def test_ids_are_drawn_by_the_sum_of_their_sequences_without_replacement():
    trie = Trie.from_sequences([[n, 0] for n in range(5)], item_ids=list("aaabc"))
    options = {"num_beams": 2, "do_sample": True}
    seen = Counter(
        "".join(sorted(hit.items[0] for hit in run(trie, lambda _: [-2] * 7, seed=n, **options)))
        for n in range(600)
    )
    assert seen.keys() == {"ab", "ac", "bc"}
    assert abs(seen["bc"] - 60) < 3 * math.sqrt(600 * 0.1 * 0.9)


def test_without_an_end_a_sequence_that_extends_another_of_its_id_adds_nothing():
    trie = Trie.from_sequences([[0], [0, 1], [2], [0, 1, 2]], item_ids=list("aaab"))
    for score_eos, counts in (False, [2, 1]), (True, [3, 1]):
        (query,) = Request.of({"num_beams": 1, "score_eos": score_eos}).queries([trie])
        assert query.scored_ends(None).lengths.tolist() == counts
