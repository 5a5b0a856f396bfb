"""`evaluate`, which `gen-plugins eval` also uses, against trec_eval's."""

import numpy as np
import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st

from gen_plugins import GenPluginsError, Hit, evaluate

IDS = st.integers(0, 12)
HITS = st.lists(st.lists(IDS, min_size=1, max_size=3, unique=True), min_size=1, max_size=8)


def hits_of(*items):
    return [Hit(own, [n], -n, -n) for n, own in enumerate(items)]


@given(st.lists(st.tuples(HITS, st.sets(IDS, min_size=1)), min_size=1, max_size=4), IDS)
def test_recall_ndcg_and_mrr_are_trec_eval_s(cases, k):
    k, judged, run = k + 1, {}, {}
    means = evaluate([hits_of(*items) for items, _ in cases], [t for _, t in cases], k=k)
    for number, (items, targets) in enumerate(cases):
        judged[str(number)] = dict.fromkeys(map(str, targets), 1)
        listed = [str(item) for own in items for item in own]
        top = sorted(set(listed), key=listed.index)[:k]  # trec_eval's MRR has no cut-off.
        run[str(number)] = {item: -float(rank) for rank, item in enumerate(top)}
    names = {"recall": f"recall_{k}", "ndcg": f"ndcg_cut_{k}", "mrr": "recip_rank"}
    theirs = pytrec_eval.RelevanceEvaluator(judged, set(names.values())).evaluate(run).values()
    for ours, name in names.items():
        assert means[ours] == pytest.approx(sum(row[name] for row in theirs) / len(cases))


@pytest.mark.parametrize(
    "hits",
    [
        hits_of(["b", "a"], [7, "b"], ["7", "c"]),
        [{"items": ["b", "a"], "score": 0.0}, {"items": [7]}, {"items": ["c"]}],
        ["b", "a", "b", np.int64(7), "c"],
    ],
)
def test_each_id_takes_one_rank_in_hits_of_any_form(hits):
    for target, rank in ("a", 2), (7, 3), (["7"], 3), (np.array([7]), 3), ({"c"}, 4):
        assert evaluate([hits], [target])["mrr"] == 1 / rank
    assert evaluate([hits, []], np.array([7, 7]), k=3) == {
        "recall": 0.5,
        "ndcg": 0.25,
        "mrr": 1 / 6,
    }


@pytest.mark.parametrize(
    ("hits", "targets", "k", "cause"),
    [
        ([[1]], [1, 2], 1, "1 lists of hits and 2 targets"),
        ([], [], 1, "at least one prompt"),
        (hits_of([1]), [1], 1, r"hits\[0\] must be a list"),
        ([[[1, 2]]], [1], 1, "an item id is an int or a string"),
        ([[1]], "a", 1, "targets must be a list"),
        ([[1]], [[]], 1, r"targets\[0\] is empty"),
        ([[1]], [1.0], 1, "an int or a string, not 1.0"),
        ([[1]], [1], 0, "at least 1"),
        ([[1]], [1], [5], "an integer"),
    ],
)
def test_bad_input_is_named(hits, targets, k, cause):
    with pytest.raises(GenPluginsError, match=cause):
        evaluate(hits, targets, k=k)
