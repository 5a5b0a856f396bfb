"""`think` against the plain way: one uncached pass for each prefix, and a merge by hand."""

import sys

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from gen_plugins import Trie
from gen_plugins.hf import search
from gen_plugins.hf.runners import graphs
from tests import oracles
from tests.hf.architectures import KINDS, SMALL, architecture
from tests.hf.models import MIXED, PROMPT, Subject, random_ids, subject
from tests.hf.test_model_inputs import IMAGE, llava
from tests.hf.test_score import tokens_run
from tests.hf.test_search import passes_of
from tests.oracles import assert_hits, refused

pytestmark = pytest.mark.engine

TRIE, IDS = Trie.from_sequences(MIXED), random_ids(150)
THINK = {"n": 3, "max_tokens": 5, "until": 7, "then": [8, 9]}
PROMPTS = [PROMPT * 2, [20, 21]]


@pytest.fixture
def thoughts(monkeypatch):
    """A list that gets every thought of each prompt, and not only those that gave a hit."""
    module, seen = sys.modules["gen_plugins.hf.search"], []

    def merged(searches, options, stock=module.merged):
        seen.append([thought for thought, _ in searches])
        return stock(searches, options)

    monkeypatch.setattr(module, "merged", merged)
    return seen


def by_hand(it, prompt, thoughts, sequences, width, **options):
    """Each item's best `(tokens, logprob, score)` with its thought, best first."""
    logprobs, best = it.logprobs(prompt), {}
    found = [
        (hit, thought)
        for thought in thoughts
        for hit in oracles.beam_search(
            sequences, lambda p, t=thought: logprobs((*t, *p)), it.eos, width, **options
        )
    ]
    for hit, thought in sorted(found, key=lambda pair: -pair[0][2]):
        best.setdefault(tuple(hit[0]), (hit, thought))
    return list(best.values())


def assert_merged(hits, expected):
    assert_hits(hits, [hit for hit, _ in expected], 5e-4)
    assert [hit.thought_ids for hit in hits] == [thought for _, thought in expected]


def ending_early(it):
    """A `think` whose `until` is so likely that thoughts differ in length."""
    return THINK | {"n": 12, "until": int(it.logprobs(PROMPTS[0])(()).argmax())}


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_model_searches_after_its_thoughts(name, thoughts):
    it = architecture(name)
    found = search(it.model, TRIE, PROMPTS, num_beams=2, think=THINK | {"n": 2}, seed=0)
    for hits, prompt, own in zip(found, PROMPTS, thoughts, strict=True):
        assert_merged(hits, by_hand(it, prompt, own, MIXED, 2)[:2])


def test_a_thought_may_reach_the_length_at_which_llama_4_s_temperature_changes(thoughts):
    kind, settings, _ = KINDS["chunks"]
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SMALL | settings | {"floor_scale": 60})
    it = Subject(AutoModelForCausalLM.from_config(config).eval(), [2], None)
    prompts = [PROMPT * 12, [20, 21]]
    assert (2, 48) in passes_of(it.model, TRIE, prompts)[0]
    shapes, found = passes_of(it.model, TRIE, prompts, num_beams=2, think=THINK | {"n": 2}, seed=0)
    assert (2, 48) not in shapes
    for hits, prompt, own in zip(found, prompts, thoughts[-2:], strict=True):
        assert_merged(hits, by_hand(it, prompt, own, MIXED, 2)[:2])


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-bart"])
def test_a_greedy_thought_is_the_model_s_likeliest_and_is_closed(name):
    it = subject(name)
    logprobs, greedy = it.logprobs(), ()
    for _ in range(4):
        greedy += (int(logprobs(greedy).argmax()),)

    def thought(eos=it.eos, **think):
        think = THINK | {"temperature": 0, "max_tokens": 4} | think
        ((hit,),) = search(it.model, TRIE, [PROMPT], num_beams=1, think=think, eos_token_id=eos)
        return hit.thought_ids

    before_last = list(greedy[: greedy.index(greedy[-1])])
    assert thought() == [*greedy, 7, 8, 9]
    assert thought(until=greedy[-1], then=None) == [*before_last, greedy[-1]]
    assert thought(eos=greedy[-1]) == [*before_last, 7, 8, 9]


@pytest.mark.parametrize("options", [{}, {"renormalize": True}, {"renormalize": "catalog"}])
def test_thoughts_of_different_lengths_in_small_micro_batches(thoughts, monkeypatch, options):
    it = subject("tiny-llama")
    monkeypatch.setattr(graphs, "MOST_ROWS", 5)
    trie, think = Trie.from_sequences(IDS), ending_early(it)
    found = search(it.model, trie, PROMPTS, num_beams=3, think=think, seed=1, **options)
    assert len(set(map(len, thoughts[0]))) > 1
    for hits, prompt, own in zip(found, PROMPTS, thoughts, strict=True):
        assert_merged(hits, by_hand(it, prompt, own, IDS, 3, **options)[:3])


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-bart"])
def test_a_proven_hit_has_its_true_rank_among_all_items_after_all_thoughts(name, thoughts):
    it, trie, counts = subject(name), Trie.from_sequences(IDS[::3]), []
    for options in {"beam_widths": [1]}, {"beam_widths": [6]}, {"exact": True}:
        think = THINK | {"n": 2}
        (hits,) = search(it.model, trie, [PROMPT], num_beams=4, think=think, seed=0, **options)
        if len(thoughts) == 1:
            truth = by_hand(it, PROMPT, thoughts[0], IDS[::3], len(IDS))
        proven = [hit for hit in hits if hit.proven]
        assert_merged(proven, truth[: len(proven)])
        counts.append(len(proven))
    assert counts[0] < counts[2] == 4


def test_max_per_prefix_holds_for_the_merged_hits():
    it, options = subject("tiny-llama"), {"max_per_prefix": (1, 1), "seed": 0}
    (hits,) = search(it.model, Trie.from_sequences(IDS), [PROMPT], think=THINK, **options)
    assert len({hit.token_ids[0] for hit in hits}) == len(hits) == 10
    assert len({tuple(hit.thought_ids) for hit in hits}) > 1


def test_the_seed_covers_the_thoughts_whatever_the_batch(thoughts):
    model = subject("tiny-llama").model
    search(model, TRIE, PROMPTS, think=THINK, seed=5)
    search(model, TRIE, PROMPTS[1:], think=THINK, seed=[5])
    search(model, TRIE, PROMPTS[1:], think=THINK, seed=6)
    for _ in range(2):
        torch.manual_seed(0)
        search(model, TRIE, PROMPTS[1:], think=THINK)
    assert thoughts[1] == thoughts[2] != thoughts[3] != thoughts[4] == thoughts[5]


def test_a_thought_is_drawn_from_the_model_at_its_temperature():
    it, count = subject("tiny-llama"), 600
    think = {"max_tokens": 1, "until": 7, "temperature": 0.5}
    one = Trie.from_sequences([[50]])
    found = search(it.model, one, [PROMPT] * count, think=think, seed=range(count), score_eos=False)
    chances = torch.from_numpy(it.logprobs()(()) / 0.5).softmax(0).numpy()
    shares = np.bincount([hit.thought_ids[0] for (hit,) in found], minlength=300) / count
    assert chances.max() > 0.15 and np.abs(shares - chances).max() < 0.06


def test_the_prompt_and_each_thought_run_once(thoughts):
    it, trie, prompt = subject("tiny-llama"), Trie.from_sequences([[50, 60]]), PROMPT * 25
    search(it.model, trie, [prompt])  # Runs the self-check.
    think = THINK | {"n": 8, "max_tokens": 10}
    count = tokens_run(it.model, lambda: search(it.model, trie, [prompt], think=think, seed=0))
    below = oracles.prefixes([[*thought, 50] for thought in thoughts[0]])
    assert len(thoughts[0]) == 8 and count == len(prompt) + len(below) - 1


@pytest.mark.parametrize("disabled", ["", "tree"])
def test_thoughts_follow_images(thoughts, monkeypatch, disabled):
    model, images = llava(), torch.randn(3, 3, 8, 8)
    prompts = [[IMAGE] * 8 + PROMPT, [IMAGE] * 4 + PROMPT]
    monkeypatch.setenv("GEN_PLUGINS_DISABLE", disabled)
    think = THINK | {"temperature": 0}
    found = search(model, TRIE, prompts, pixel_values=images, think=think)
    longer = [prompt + thought for prompt, (thought,) in zip(prompts, thoughts, strict=True)]
    for hits, right in zip(found, search(model, TRIE, longer, pixel_values=images), strict=True):
        assert_hits(hits, [(hit.token_ids, hit.logprob, hit.score) for hit in right], 1e-4)


@pytest.mark.parametrize(
    ("think", "message", "kind"),
    [
        (8, "think must be a mapping", TypeError),
        ({}, "think needs max_tokens and until", ValueError),
        (THINK | {"top_p": 0.9}, "think has no 'top_p'", ValueError),
        (THINK | {"n": 257}, "n must be from 1 to 256", ValueError),
        (THINK | {"max_tokens": 0}, "max_tokens must be at least 1", ValueError),
        (THINK | {"max_tokens": 5000}, "positions, and the model has", ValueError),
        (THINK | {"until": "</think>"}, "no tokenizer", TypeError),
        (THINK | {"until": [7, 8]}, "until must be one token", ValueError),
        (THINK | {"then": [300]}, "a token of then must be from 0 to 299", ValueError),
        (THINK | {"temperature": float("nan")}, "temperature must be from 0 to 2", ValueError),
        (THINK | {"temperature": "1"}, "temperature must be a number", TypeError),
    ],
)
def test_a_bad_think_is_refused(think, message, kind):
    with refused(message, kind):
        search(subject("tiny-llama").model, TRIE, PROMPTS, think=think)
