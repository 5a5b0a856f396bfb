"""Picking moves on a device, against the oracles of the host's ranker and against that itself."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from gen_plugins import Trie
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.query import Query
from gen_plugins.beam.ranking import Shortlist
from gen_plugins.beam.search import BeamSearch
from gen_plugins.kernels import best_moves, triton_backend
from gen_plugins.kernels.best_moves import BestMoves, DeviceRules, kernel_passes
from gen_plugins.kernels.device import UploadCache, is_uploaded, upload_trie
from gen_plugins.trie.trie import contents_of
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


def on_device(room):
    """With no moves to spare, so that it picks even from a tiny trie, and ties reach the edge."""
    uploads = UploadCache(DEVICE, 200) if room < 100 else None

    @patch.multiple(best_moves, SPARE=0, NUMBERS_FOR_A_PICK=0)
    def rank(search, step, table):
        ranker = BestMoves(search, step, DeviceRules(search, DEVICE, uploads), room)
        for part in torch.from_numpy(table).to(DEVICE).chunk(2):
            ranker.add_logits(part, torch.zeros(len(part), device=DEVICE), None)
        return ranker.finish()

    return rank


# The interpreter pays for each beam, which makes shrinking a failure too slow.
FEW = settings(max_examples=15, phases=[Phase.generate])
RANKERS = st.sampled_from([10_000, 99]).map(on_device)


@FEW
@given(st.data(), RANKERS)
def test_equals_the_plain_search_and_brute_force(data, rank):
    check_against_the_plain_search(data, rank=rank)
    check_against_brute_force(data, rank=rank)
    check_exact_and_proven(data, rank=rank)


@FEW
@given(st.data(), RANKERS)
def test_scores_marks_and_lists_an_id_once(data, rank):
    check_marks(data, rank=rank)
    check_each_id_once(data, rank=rank)


@FEW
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


CODES, EOS = 600, (600, 601)
_rng = np.random.default_rng(0)
_ROWS = [
    row[: 2 + n % 2] for n, row in enumerate(_rng.integers(0, [9, 600, 600], (9000, 3)).tolist())
]
_LIFTS = _rng.integers(0, 9, 9000) / 4
WIDE = Trie.from_sequences(_ROWS, attributes={"lift": _LIFTS})
DENSE = WIDE.filter(where={"lift": {"$lt": 0.7}})
WIDE_OFFSETS = contents_of(WIDE).nodes.offsets
RULES = {
    "none": (WIDE, None, {}),
    "a filter and an attribute": (DENSE, "lift", {}),
    "exclusions and boosts": (WIDE.filter(exclude=range(200)), {300: 9.0, 302: -9.0, 1: 50.0}, {}),
    "exclusions on an attribute": (DENSE.filter(exclude=range(200)), "lift", {}),
    "a tight filter": (WIDE.filter(where={"lift": 0}), None, {}),
    "many boosts": (WIDE, {n: n % 5 - 2.0 for n in range(4100)}, {}),
    "a limit": (WIDE, "lift", {"max_new_tokens": 2}),
    "renormalized": (DENSE, "lift", {"renormalize": True, "max_new_tokens": 2}),
    "renormalized with exclusions": (WIDE.filter(exclude=range(200)), None, {"renormalize": True}),
    "no end": (WIDE, None, {"score_eos": False}),
    "exact": (WIDE, None, {"exact": True, "max_nodes": 9}),
}


def steps_of(rules, logits_of, dtype=torch.float32, columns=None):
    """Checks each step against the host's ranker. Returns its waits and the bytes of its copies."""
    trie, boost, options = RULES[rules]
    queries = boosted([Query(trie, SearchOptions(num_beams=3, **options))] * 2, boost)
    search, copies = BeamSearch(queries, EOS), []
    on_the_device = DeviceRules(search, DEVICE)
    while not search.done:
        step, logits = search.step(), torch.from_numpy(logits_of(search.live.size)).to(dtype)
        host, ours = search.ranker(step), BestMoves(search, step, on_the_device, 1 << 30)
        totals, given = torch.zeros(len(logits)), logits.to(DEVICE)
        host.add_logits(logits.float().numpy(), totals.numpy(), None)
        if columns is not None:
            given = given[:, columns].contiguous()
        with patch.object(best_moves, "fetch", wraps=best_moves.fetch) as fetch:
            ours.add_logits(given, totals.to(DEVICE), columns)
            found, expected = ours.finish(), host.finish()
        copies.append([call.args[0].numel() for call in fetch.call_args_list])
        assert found[1].tolist() == expected[1].tolist()
        if not expected[1].any():
            exactly = 1e-12 if "renormalize" in options else 0
            np.testing.assert_allclose(
                Shortlist.of(found[0]), Shortlist.of(expected[0]), 0, exactly
            )
        search.advance(step, *expected)
    return copies


def normal(rows):
    return np.random.default_rng(rows).standard_normal((rows, CODES + 2), np.float32) - 5


@pytest.mark.parametrize("rules", RULES)
def test_a_wide_step_is_the_host_s_after_one_small_copy(rules):
    copies = steps_of(rules, normal, torch.float16)
    assert all(len(step) == 1 for step in copies)
    moves = 2 * 3 * np.diff(WIDE_OFFSETS[1:11]).min()  # Fewer than the second step has.
    needs_all = rules in ("no end", "renormalized with exclusions", "many boosts")
    assert (copies[1][0] >= moves) == needs_all


def test_a_tie_at_the_edge_brings_all_scores_and_goes_the_host_s_way():
    assert len(steps_of("none", lambda rows: np.full((rows, CODES + 2), -1, np.float32))[1]) == 2


@pytest.mark.parametrize("rules", ["none", "renormalized"])
@pytest.mark.parametrize(
    ("value", "every"), [(np.nan, 97), (np.inf, 97), (-np.inf, 2), (-np.inf, 1)]
)
def test_a_logit_that_is_not_finite_counts_as_on_the_host(rules, value, every):
    def logits_of(rows):
        logits = normal(rows)
        logits[: rows // 2 * (rows > 2), ::every] = value
        return logits

    steps_of(rules, logits_of)


def test_narrowed_logits_are_found_by_their_tokens():
    shown = [row for row, lift in zip(_ROWS, _LIFTS, strict=True) if lift < 0.1]
    used = np.unique([*(token for row in shown for token in row), *EOS])
    assert len(used) < CODES
    steps_of("a tight filter", normal, columns=torch.from_numpy(used).to(DEVICE))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_the_kernel_passes_its_check_at_first_use_and_sums_its_rows(dtype):
    with patch.object(best_moves, "fetch", wraps=best_moves.fetch) as fetch:
        assert kernel_passes.__wrapped__(DEVICE, dtype)
    assert [call.args[0].ndim for call in fetch.call_args_list] == [3, 1]  # Picks, then all scores.


def test_a_kernel_that_is_wrong_fails_that_check():
    def off_by_a_row(count, logits, *rest, launch=triton_backend.score_launch):
        return launch(count, logits.roll(1, 0), *rest)

    with (
        patch.object(triton_backend, "score_launch", off_by_a_row),
        pytest.warns(RuntimeWarning, match="cannot use its Triton kernel for moves"),
    ):
        assert not kernel_passes.__wrapped__(DEVICE, torch.float32)


def test_filters_leave_a_bounded_number_of_bytes_on_the_device():
    trie = Trie.from_sequences([[n, n] for n in range(5000)], attributes={"n": range(5000)})
    upload_trie(trie, DEVICE)
    uploads, sizes = UploadCache(DEVICE, 50_000), []
    for most in range(3000, 3005):
        narrowed = trie.filter(where={"n": {"$lt": most}})
        DeviceRules(
            BeamSearch([Query(narrowed, SearchOptions(num_beams=1))], (9,)), DEVICE, uploads
        )
        sizes.append(uploads.nbytes)
        assert not is_uploaded(narrowed, DEVICE)
    assert sizes == [20_002, *[40_004] * 4]  # Two bytes for each node, and two filters at most.
