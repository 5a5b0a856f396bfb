"""Ranking on a device, against the same oracles as the host's, and against the host's itself."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from gen_plugins import Trie
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.query import Query
from gen_plugins.beam.search import BeamSearch
from gen_plugins.kernels.device import UploadCache, is_uploaded, upload_trie
from gen_plugins.kernels.device_moves import Family
from gen_plugins.kernels.ranking import DeviceRanker
from tests.beam.test_defaults import check_each_id_once, check_marks
from tests.beam.test_exact import check_exact_and_proven
from tests.beam.test_rules import CAPS, check_against_brute_force
from tests.beam.test_search import (
    boosted,
    check_against_the_plain_search,
    hits_of,
    model,
    run_batch,
)
from tests.kernels.conftest import DEVICE
from tests.oracles import FILTER_FORMS, catalogs


def on_device(most_moves):
    uploads = UploadCache(DEVICE, 200) if most_moves < 100 else None

    def rank(search, step, table):
        families = Family.all_of(search, DEVICE, uploads)
        ranker = DeviceRanker(search, step, families, DEVICE, most_moves)
        for part in torch.from_numpy(table).to(DEVICE).chunk(2):
            ranker.add_logits(part, torch.zeros_like(part[:, 0]), None)
        return ranker.finish()

    return rank


RANKERS = st.sampled_from([4, 1000]).map(on_device)


@given(st.data(), RANKERS)
def test_equals_the_plain_search_and_brute_force(data, rank):
    check_against_the_plain_search(data, rank=rank)
    check_against_brute_force(data, rank=rank)
    check_exact_and_proven(data, rank=rank)


@given(st.data(), RANKERS)
def test_scores_marks_and_lists_an_id_once(data, rank):
    check_marks(data, rank=rank)
    check_each_id_once(data, rank=rank)


@given(st.data(), catalogs(most=60), FILTER_FORMS, RANKERS)
def test_prompts_that_share_a_trie_under_rules_of_their_own_get_the_host_s_hits(
    data, rows, form, rank
):
    lifts = np.random.default_rng(0).integers(-2, 3, len(rows))
    trie, ids = Trie.from_sequences(rows, attributes={"lift": lifts}), st.integers(1, 60)
    shared = {name: data.draw(st.booleans()) for name in ("do_sample", "score_eos", "renormalize")}
    queries, boosts = [], []
    with form:
        for _ in range(3):
            own = {"num_beams": data.draw(st.integers(1, 5)), "max_per_prefix": data.draw(CAPS)}
            own |= {"seed": data.draw(st.integers(0, 2**64 - 1)), "temperature": 0.7}
            narrowed = trie.filter(exclude=data.draw(st.lists(ids, max_size=4)))
            queries.append(Query(narrowed, SearchOptions(**shared, **own)))
            by_id = st.dictionaries(ids, st.integers(-3, 3), max_size=4)
            boosts.append(data.draw(st.sampled_from([None, "lift"]) | by_id))
        queries = boosted(queries, boosts)
    coarse = not shared["renormalize"]  # Many ties, which must go the same way.
    models = [model(seed, coarse) for seed in range(3)]
    host, device = (run_batch(queries, models, **how)[0] for how in ({}, {"rank": rank}))
    for prompt in range(3):
        found, expected = hits_of(device, prompt), hits_of(host, prompt)
        assert [(h.items, h.proven) for h in found] == [(h.items, h.proven) for h in expected]
        np.testing.assert_allclose([h.score for h in found], [h.score for h in expected])


def test_filters_leave_a_bounded_number_of_bytes_on_the_device():
    trie = Trie.from_sequences([[n, n] for n in range(5000)], attributes={"n": range(5000)})
    upload_trie(trie, DEVICE)
    uploads, sizes = UploadCache(DEVICE, 50_000), []
    for most in range(3000, 3005):
        narrowed = trie.filter(where={"n": {"$lt": most}})
        Family.all_of(
            BeamSearch([Query(narrowed, SearchOptions(num_beams=1))], (9,)), DEVICE, uploads
        )
        sizes.append(uploads.nbytes)
        assert not is_uploaded(narrowed, DEVICE)
    assert sizes == [20_002, *[40_004] * 4]  # Two bytes for each node, and two filters at most.
