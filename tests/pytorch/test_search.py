"""`gen_plugins.pytorch`, on a recurrent model with a head of its own width for each level."""

import doctest
import subprocess
import sys
import weakref
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gen_plugins import Trie
from gen_plugins.beam.request import Request
from gen_plugins.pytorch import calls, score, search
from tests import oracles
from tests.beam.test_search import run_batch
from tests.oracles import assert_hits, refused

WIDTHS = [4, 9, 6]
CODES = np.unique(np.random.default_rng(0).integers(0, WIDTHS, (90, 3)), axis=0)
TRIE = Trie.from_sequences(CODES, attributes={"lift": np.arange(len(CODES)) % 3})
torch.manual_seed(0)
STATE, EMBED, CELL = torch.randn(5, 8), nn.Embedding(9, 8), nn.GRUCell(8, 8)
HEADS = nn.ModuleList(nn.Linear(8, width) for width in WIDTHS)


def uncached(prefixes, hidden):
    for codes in prefixes.T:
        hidden = CELL(EMBED(codes), hidden)
    return 4 * HEADS[prefixes.shape[1]](hidden)


def cached(prefixes, state):
    """Its state changes shape with the depth, and also says whose each row is."""
    if not prefixes.shape[1]:
        state = {"hidden": (state, None), "path": prefixes}
    hidden = state["hidden"][0]
    if prefixes.shape[1]:
        assert torch.equal(state["path"], prefixes[:, :-1])
        hidden = CELL(EMBED(prefixes[:, -1]), hidden)
    return 4 * HEADS[prefixes.shape[1]](hidden), {"hidden": (hidden, None), "path": prefixes}


def logprobs(prompt):
    @cache
    @torch.no_grad()
    def after(prefix):
        row = uncached(torch.tensor([prefix], dtype=torch.long), STATE[prompt, None])[0]
        return np.pad(row.log_softmax(0), (0, 9 - len(row)), constant_values=-np.inf)

    return after


OPTIONS = [
    {},
    {"exact": True},
    {"exact": True, "num_beams": 1, "boost": "lift"},
    {"beam_widths": [2, 7], "renormalize": True},
    {"max_per_prefix": (1, 1), "boost": {3: 9.0}},
]


@given(
    st.sampled_from([uncached, cached]),
    st.sampled_from(OPTIONS),
    st.sampled_from([None, 2]),
    st.sampled_from([3, 4096]),
    st.lists(st.sets(st.integers(0, 60), max_size=9), min_size=5, max_size=5),
)
def test_the_hits_are_those_of_the_search_on_each_prefix_alone(step, options, size, rows, seen):
    tries, options = [TRIE.filter(exclude=own) for own in seen], {"num_beams": 4} | options
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "MOST_ROWS_ON_CPU", rows)
        found = search(step, tries, STATE, batch_size=size, **options)
    expected, _ = run_batch(Request.of(options).queries(tries), list(map(logprobs, range(5))), ())
    for hits, others in zip(found, expected.hits(), strict=True):
        assert_hits(hits, [(hit.token_ids, hit.logprob, hit.score) for hit in others], 1e-4)
        assert [hit.items for hit in hits] == [hit.items for hit in others]
        assert sum(hits[0].token_logprobs) == pytest.approx(hits[0].logprob)


@pytest.mark.parametrize("step", [uncached, cached])
def test_an_exact_search_and_a_score_are_the_brute_force_ranking(step):
    table = score(step, TRIE, STATE)
    for prompt, hits in enumerate(search(step, TRIE, STATE, num_beams=3, exact=True)):
        truth = oracles.beam_search(CODES.tolist(), logprobs(prompt), (), 999)
        assert_hits(hits, truth[:3], 1e-4)
        assert all(hit.proven for hit in hits)
        assert sorted(table[prompt].tolist())[::-1] == pytest.approx(
            [t[1] for t in truth], abs=1e-4
        )


@pytest.mark.parametrize("step", [uncached, cached])
def test_a_score_has_the_gradients_of_teacher_forcing(step):
    state, targets = STATE.clone().requires_grad_(), torch.tensor([3, 3, 40, 7, 0])
    codes, inputs = torch.from_numpy(CODES)[targets], [state, CELL.weight_hh, HEADS[2].bias]
    loss = sum(
        nn.functional.cross_entropy(uncached(codes[:, :n], state), codes[:, n]) for n in range(3)
    )
    ours = -score(step, TRIE, state, items=targets[:, None], batch_size=3).mean()
    torch.testing.assert_close(torch.autograd.grad(ours, inputs), torch.autograd.grad(loss, inputs))


def test_a_prompt_draws_the_same_in_any_batch():
    options = {"do_sample": True, "seed": 7, "num_beams": 3}
    whole = [[hit.items for hit in hits] for hits in search(cached, TRIE, STATE, **options)]
    assert [hit.items for hit in search(cached, TRIE, STATE[3:4], **options)[0]] == whole[3]
    assert len(set(map(str, whole))) == 5


def test_items_of_different_lengths_need_an_eos():
    trie, logits = Trie.from_sequences([[0], [0, 1]]), torch.tensor([[0.0, 1, 2]])
    (hits,) = search(lambda _, own: own, trie, logits, eos_token_id=2)
    assert [len(hit.token_logprobs) for hit in hits] == [2, 3]
    with refused("need an EOS"):
        search(lambda _, own: own, trie, logits)
    with refused(r"depth 1 the step gave 2 logits a row, but EOS \(2\)"):
        search(lambda _, own: own[:, :2], trie, logits, eos_token_id=2)


def test_a_state_is_dropped_once_the_search_cannot_need_it():
    states, alive = [], []

    def step(prefixes, hidden):
        alive.append([depth for depth, state in states if state() is not None])
        states.append((prefixes.shape[1], weakref.ref(new := hidden + 1)))
        return torch.zeros(len(hidden), 2), new

    search(step, Trie.from_sequences([[0] * 5, [1] * 5]), torch.zeros(3, 1))
    assert alive == [[], [0], [1], [2], [3]]


@pytest.mark.parametrize("call", [search, score])
@pytest.mark.parametrize(
    ("step", "state", "message"),
    [
        (lambda p, s: torch.zeros(1, 9), STATE, r"5 rows, so its logits must be \[5, codes\]"),
        (lambda p, s: torch.zeros(len(p), 1, 9), STATE, r"not \[5, 1, 9\]"),
        (lambda p, s: torch.zeros(len(p), 6), STATE, "depth 1 .* 6 logits a row, but .* code 8"),
        (lambda p, s: torch.full((len(p), 9), torch.nan), STATE, "NaN"),
        (lambda p, s: (torch.zeros(len(p), 9), s[:1]), STATE, "returned a state of 1"),
        (lambda p, s: (torch.zeros(len(p), 9), object()), STATE, "the step returns must be"),
        (lambda p, s: np.zeros((len(p), 9)), STATE, "float tensor of logits"),
        (uncached, (STATE, STATE[:2]), "they have 2 and 5"),
        (uncached, [[1, 2]], "must be a tensor of rows"),
        (uncached, None, "must be a tensor of rows"),
        (None, STATE, "step must be a function"),
    ],
)
def test_a_mistake_is_named(call, step, state, message):
    with refused(message, (TypeError, ValueError)):
        call(step, TRIE, state)


def test_the_step_s_own_exception_passes_through():
    with pytest.raises(ZeroDivisionError):
        search(lambda *_: 1 / 0, TRIE, STATE)


def test_half_precision_widens_what_a_proof_needs():
    trie, logits = Trie.from_sequences([[0], [1]]), torch.tensor([[0, -0.05]])
    found = [
        search(lambda _, own: own, trie, own, num_beams=1) for own in (logits, logits.bfloat16())
    ]
    assert [hits[0][0].proven for hits in found] == [True, False]


def test_it_needs_no_transformers_and_its_docstrings_run():
    code = "import sys, gen_plugins.pytorch; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert doctest.testmod(calls) == (0, 6)
