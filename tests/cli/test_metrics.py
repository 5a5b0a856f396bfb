"""The metrics of `gen-plugins eval`, against trec_eval's."""

import pytest
import pytrec_eval
from gen_plugins.entrypoints.cli.metrics import Tally, ranking_of
from hypothesis import given
from hypothesis import strategies as st

from gen_plugins import Hit

IDS = st.integers(0, 12)
HITS = st.lists(st.lists(IDS, min_size=1, max_size=3, unique=True), min_size=1, max_size=8)


def hits_of(*items, proven=0):
    return [Hit(own, [n], -n, -n, proven=n < proven) for n, own in enumerate(items)]


@given(st.lists(st.tuples(HITS, st.sets(IDS, min_size=1)), min_size=1, max_size=4), IDS)
def test_recall_ndcg_and_mrr_are_trec_eval_s(cases, k):
    tally, judged, run = Tally(k := k + 1), {}, {}
    for number, (items, targets) in enumerate(cases):
        tally.add(hits_of(*items), set(map(str, targets)))
        judged[str(number)] = dict.fromkeys(map(str, targets), 1)
        listed = [str(item) for own in items for item in own]
        top = sorted(set(listed), key=listed.index)[:k]  # trec_eval's MRR has no cut-off.
        run[str(number)] = {item: -float(rank) for rank, item in enumerate(top)}
    names = {"recall": f"recall_{k}", "ndcg": f"ndcg_cut_{k}", "mrr": "recip_rank"}
    theirs = pytrec_eval.RelevanceEvaluator(judged, set(names.values())).evaluate(run).values()
    for ours, name in names.items():
        assert tally.metrics()[ours] == pytest.approx(sum(row[name] for row in theirs) / len(cases))


def test_items_that_share_a_sequence_take_a_rank_each_and_an_id_takes_only_one():
    assert ranking_of(hits_of(["b", "a"], [7, "b"], ["7", "c"])) == ["b", "a", "7", "c"]


def test_the_shares_found_and_proven_count_the_top_k_alone():
    tally = Tally(3)
    tally.add(hits_of([1], [4], [5], [2], proven=1), {"9"}, hits_of([1], [2, 4], [5]))
    tally.add(hits_of([1], proven=1), {"9"}, hits_of([1]))
    assert (tally.metrics()["exact_found"], tally.metrics()["proven"]) == (3 / 4, 2 / 4)


def test_a_prompt_with_no_hits_is_a_miss():
    (tally := Tally(3)).add([], {"1"})
    assert list(tally.metrics().values()) == [0, 0, 0, None, None]
