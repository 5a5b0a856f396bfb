import os
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.waits import as_on_cuda, bytes_crossing, waits_by_pass
from gen_plugins import Trie
from gen_plugins.hf import TrieLogitsProcessor, score, search
from gen_plugins.hf.runners import base
from gen_plugins.hf.runners.base import narrowed
from tests import oracles
from tests.hf.architectures import architecture
from tests.hf.models import ALL, MIXED, PROMPT, TINY, random_ids, subject
from tests.hf.test_score import tokens_run
from tests.oracles import assert_hits, refused

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("width", [1, 8, 32, 128])
def test_gives_the_items_of_prefix_allowed_tokens_fn(name, width):
    it, ids = subject(name), random_ids(600, codes=16)
    trie = Trie.from_sequences(ids)

    def allowed(_, row):
        tokens = row.tolist()[it.skip() :]
        return [0] if len(row) < it.skip() else oracles.allowed(ids, tokens, it.eos)

    stock = it.model.generate(
        torch.tensor([PROMPT]),
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=it.budget(3),
        forced_eos_token_id=None,
        prefix_allowed_tokens_fn=allowed,
    )
    (hits,) = search(it.model, trie, [PROMPT], num_beams=width, max_new_tokens=3)
    found = {tuple(hit.token_ids) for hit in hits}
    assert len(found) == width
    assert found <= set(map(tuple, ids))
    assert found == set(map(tuple, it.items(stock)))


@pytest.mark.parametrize("name", ALL)
def test_as_many_beams_as_items_give_the_brute_force_ranking(name):
    it, ranking = subject(name), []
    after = it.logprobs()
    for item in set(map(tuple, MIXED)):
        total = sum(after(item[:n])[token] for n, token in enumerate(item))
        total += after(item)[it.eos].max()
        ranking.append((list(item), total, total))
    (hits,) = search(it.model, Trie.from_sequences(MIXED), [PROMPT], num_beams=len(ranking))
    assert_hits(hits, sorted(ranking, key=lambda entry: -entry[2]), 1e-3)
    assert next(hit.items for hit in hits if hit.token_ids == [50, 61]) == [3, 7]


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("width", "limit", "penalty", "renormalize"),
    [(2, None, 1.0, False), (3, 2, 0.0, False), (4, 3, 2.0, True), (20, 1, 1.0, False)],
)
def test_equals_the_plain_search(name, on_device, monkeypatch, width, limit, penalty, renormalize):
    if on_device:
        monkeypatch.setattr("gen_plugins.runtime.search.ranks_on", lambda _: True)
        monkeypatch.setenv("GEN_PLUGINS_DISABLE", "look_ahead")
    it, items = subject(name), MIXED + random_ids(30)
    options = {"max_new_tokens": limit, "length_penalty": penalty, "renormalize": renormalize}
    (hits,) = search(it.model, Trie.from_sequences(items), [PROMPT], num_beams=width, **options)
    expected = oracles.beam_search(items, it.logprobs(), it.eos, width, limit, penalty, renormalize)
    assert_hits(hits, expected, 1e-4)


@pytest.mark.parametrize("name", ALL)
def test_each_prompt_of_a_padded_batch_gets_what_it_gets_alone(name):
    it, prompts = subject(name), [[40, 41], PROMPT, [70, 71, 72, 73, 74, 75, 76]]
    tries = [Trie.from_sequences(items) for items in ([[9]], MIXED, random_ids(40))]
    alone = [search(it.model, t, [p], num_beams=4)[0] for t, p in zip(tries, prompts, strict=True)]
    right = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), True)
    for inputs in (
        it.pad(prompts),
        {"input_ids": right, "attention_mask": right != 0},
        {"input_ids": prompts, "batch_size": 2},
    ):
        for hits, own in zip(search(it.model, tries, num_beams=4, **inputs), alone, strict=True):
            assert_hits(hits, [(hit.token_ids, hit.logprob, hit.score) for hit in own], 1e-3)


def passes_of(model, trie, prompts, **options):
    """The rows and tokens of each call of the decoder, once the model has had its self-check."""
    search(model, trie, prompts[:1], **options)
    shapes, name = [], "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    hook = model.register_forward_pre_hook(
        lambda _, __, kwargs: shapes.append(tuple(kwargs[name].shape)), with_kwargs=True
    )
    found = search(model, trie, prompts, **options)
    hook.remove()
    return shapes, found


@pytest.mark.parametrize(
    ("name", "expected"),
    [("tiny-llama", [(1, 4), (3, 1)]), ("tiny-bart", [(1, 2), (2, 1), (1, 1)])],
)
def test_a_prompt_runs_once_and_so_does_each_node(name, expected):
    trie = Trie.from_sequences([[5, 6], [7]])
    shapes, (hits,) = passes_of(subject(name).model, trie, [PROMPT], num_beams=5)
    assert sorted(hit.token_ids for hit in hits) == [[5, 6], [7]]
    assert shapes == expected


@pytest.mark.parametrize("name", ["rotary", "T5"])
def test_prompts_of_many_lengths_run_with_little_padding(name):
    model, trie = architecture(name).model, Trie.from_sequences([[5], [6]])
    lengths = 8 + np.random.default_rng(0).exponential(20, 400).astype(int)
    prompts = [[7] * length for length in lengths]
    search(model, trie, prompts[:1])
    least = lengths.sum() + len(prompts) * model.config.is_encoder_decoder
    assert least <= tokens_run(model, lambda: search(model, trie, prompts)) <= 1.2 * least


@pytest.mark.parametrize("name", ["rotary", "T5"])
@pytest.mark.parametrize("call", [search, score])
def test_torch_operations_do_not_grow_with_the_prompts(name, call, monkeypatch):
    monkeypatch.setenv("GEN_PLUGINS_DISABLE", "look_ahead")
    model, trie = architecture(name).model, Trie.from_sequences(random_ids(9))

    def operations(count):
        seen = []

        class Count(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                seen.append(function)
                return function(*args, **kwargs or {})

        tries = [trie.filter(exclude=[n % 2]) for n in range(count)]
        with Count():
            call(model, tries, [PROMPT, PROMPT[:3]] * (count // 2))
        return len(seen)

    operations(2)  # Runs the self-check.
    assert operations(40) == operations(4)


def test_many_prompts_run_in_waves_that_fit_the_memory(monkeypatch, capsys):
    model, trie = subject("tiny-llama").model, Trie.from_sequences(MIXED)
    prompts = [[10 + n] * (1 + n % 5) for n in range(30)]
    shapes, whole = passes_of(model, trie, prompts)
    assert shapes[0] == (30, 5)
    monkeypatch.setattr("gen_plugins.runtime.budget.WAVE_BYTES_ON_CPU", 150_000)
    monkeypatch.setenv("FORCE_COLOR", "1")
    shapes, found = passes_of(model, trie, prompts, progress=True)
    waves = [rows for rows, _ in shapes[::2]]
    assert sum(waves) == 30 and 1 < max(waves) < 15
    assert "of 30 prompts" in capsys.readouterr().err
    for hits, right in zip(found, whole, strict=True):
        assert_hits(hits, [(hit.token_ids, hit.logprob, hit.score) for hit in right], 1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"renormalize": True}, {"renormalize": "catalog"}, {"do_sample": True}]
)
def test_a_step_of_64_prompts_waits_for_the_device_once(options):
    model, trie = subject("tiny-llama").model, Trie.from_sequences(random_ids(2000))
    tries, prompts = [trie.filter(exclude=[n]) for n in range(64)], random_ids(99, length=5)[:64]
    search(model, tries, prompts, **options)
    with waits_by_pass(model) as waits:
        search(model, tries, prompts, num_beams=2, **options)
    assert waits[1:] == [["cpu"]] * 2


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("off", ["", "narrow_head"])
def test_a_catalog_s_softmax_is_the_same_under_any_filter(name, off, monkeypatch):
    monkeypatch.setenv("GEN_PLUGINS_DISABLE", off)
    it, ids = subject(name), random_ids(30)
    whole = Trie.from_sequences(MIXED)
    cases = [
        (whole.filter(include=[1, 2, 5]).filter(exclude=[5]), MIXED[1:3], MIXED),
        (whole.filter(exclude=range(1, 8)), MIXED[:1], MIXED),
        (Trie.from_sequences(ids), ids, ids),
    ]
    tries = [trie for trie, *_ in cases]
    found = search(it.model, tries, [PROMPT] * 3, num_beams=4, renormalize="catalog")
    for hits, (_, items, catalog) in zip(found, cases, strict=True):
        more = {"renormalize": "catalog", "catalog": catalog}
        assert_hits(hits, oracles.beam_search(items, it.logprobs(), it.eos, 4, **more), 1e-4)


def test_without_score_eos_an_item_may_bring_its_own_eos():
    it, items = subject("tiny-llama"), [[5, 2], [5, 6, 2], [7]]
    (hits,) = search(it.model, Trie.from_sequences(items), [PROMPT], score_eos=False)
    assert_hits(hits, oracles.beam_search(items, it.logprobs(), it.eos, 9, score_eos=False), 1e-4)


@pytest.mark.parametrize("token", [60, 299])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_logit_that_is_no_number_is_an_error(token, value):
    model = subject("tiny-llama").model
    hook = model.lm_head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, torch.tensor(token), value)
    )
    try:
        with refused("NaN or infinite"):
            search(model, Trie.from_sequences(MIXED), [PROMPT])
    finally:
        hook.remove()


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("off", ["", "tree"])
def test_long_items_outgrow_the_cache_s_spare_room_while_beams_swap_parents(name, off, monkeypatch):
    monkeypatch.setenv("GEN_PLUGINS_DISABLE", off)
    it, items = subject(name), random_ids(3000, length=11, codes=2)
    prompts = [PROMPT, [40, 41]]
    found = search(it.model, Trie.from_sequences(items), prompts, num_beams=3)
    for prompt, hits in zip(prompts, found, strict=True):
        assert_hits(hits, oracles.beam_search(items, it.logprobs(prompt), it.eos, 3), 1e-3)


def test_sampling_follows_its_seed():
    model, trie = subject("tiny-llama").model, Trie.from_sequences(random_ids(300))

    def draw(**options):
        found = search(model, trie, [PROMPT] * 2, num_beams=5, do_sample=True, **options)
        return [[hit.token_ids for hit in hits] for hits in found]

    assert draw(seed=1) == draw(seed=1) != draw(seed=2)
    torch.manual_seed(0)
    unseeded = draw()
    torch.manual_seed(0)
    assert unseeded == draw()
    assert unseeded[0] != unseeded[1]


def test_one_seed_draws_independently_for_each_prompt_and_alike_in_any_batch():
    model, trie = subject("tiny-llama").model, Trie.from_sequences([[n] for n in range(10, 200)])
    prompts = [[10 + n] * (1 + n % 3) for n in range(20)]

    def draw(prompts, seed):
        options = {"num_beams": 1, "do_sample": True, "temperature": 1e6, "seed": seed}
        return [hits[0].items[0] for hits in search(model, trie, prompts, **options)]

    drawn = draw(prompts, 1)
    assert len(set(drawn)) >= 17  # Of 190, with all equally likely.
    assert drawn == [draw([prompt], 1)[0] for prompt in prompts] == draw(prompts, [1] * 20)
    assert draw([PROMPT] * 2, torch.tensor([1, 2])) == draw([PROMPT], 1) + draw([PROMPT], 2)


def test_nothing_within_the_limit_is_a_warning_and_no_prompts_give_nothing():
    model, trie = subject("tiny-llama").model, Trie.from_sequences([[5, 6]])
    with pytest.warns(UserWarning, match="Prompt 1 gets no hits.*the shortest has 2"):
        tries = [Trie.from_sequences([[5]]), trie]
        found = search(model, tries, [PROMPT] * 2, max_new_tokens=1)
    assert list(map(len, found)) == [1, 0]
    assert search(model, trie, []) == []


@pytest.mark.parametrize(
    ("items", "prompts", "message"),
    [
        ([[5], [6, 2]], [PROMPT], "row 1 holds the EOS token"),
        ([[5], [6, 300]], [PROMPT], "row 1 holds token id 300, beyond the model's vocabulary"),
        ([[5]], [PROMPT, []], "prompt 1 is empty"),
        ([[5]], [[300]], "prompt 0 holds a token id outside"),
        ([[5]], PROMPT, "two dimensions"),
        ([[5]], [[1, "text"]], "rows of token ids"),
        ([[5, 6]], [[7] * 2048], "need 2,049 positions"),
    ],
)
def test_bad_input_names_the_cause(items, prompts, message):
    with refused(message):
        search(subject("tiny-llama").model, Trie.from_sequences(items), prompts)


@pytest.mark.parametrize("prompts", ["text", ["text"], {"input_ids": [PROMPT]}])
def test_text_without_a_tokenizer_is_told_to_bring_one(prompts):
    with refused("need tokenizer=", TypeError):
        search(subject("tiny-llama").model, Trie.from_sequences([[5]]), prompts)


def test_a_name_or_a_model_without_a_head_is_refused():
    trie = Trie.from_sequences([[5]])
    for model in "distilgpt2", subject("tiny-llama").model.base_model:
        with refused("model that generates", TypeError):
            search(model, trie, [PROMPT])
        with refused("model that generates", TypeError):
            TrieLogitsProcessor.for_model(model, trie)


@pytest.mark.parametrize("options", [{}, {"renormalize": True}, {"boost": "lift"}])
def test_what_crosses_to_and_from_a_device_does_not_grow_with_the_moves(options):
    def crossing(codes):
        items = np.stack(np.meshgrid(*[100 + np.arange(codes)] * 2), -1).reshape(-1, 2)
        trie = Trie.from_sequences(items, attributes={"lift": items[:, 1] % 5})
        trie = trie if "renormalize" in options else trie.filter(exclude=[3])
        for _ in range(2):  # The first uploads the trie.
            with bytes_crossing() as counts:
                search(model, trie, [PROMPT], num_beams=16, max_new_tokens=2, **options)
        return counts

    model = subject("tiny-llama").model
    fewer, more = crossing(180), crossing(200)  # 3,060 and 3,400 moves.
    assert fewer["fetched"] == more["fetched"] and 0 < more.total() < 16 * 500
    assert more["sent"] - fewer["sent"] <= 8 * 20  # A narrow output layer names the root's tokens.


def test_a_narrow_output_layer_is_copied_once_and_sees_weights_that_change(monkeypatch):
    it, items, copies = subject.__wrapped__("tiny-llama"), random_ids(2000), []
    trie, options = Trie.from_sequences(items), {"renormalize": "catalog"}
    search(it.model, trie, [PROMPT], **options)
    monkeypatch.setattr(base, "narrowed", lambda *given: copies.append(0) or narrowed(*given))
    it.model.lm_head.weight.data.neg_()
    (hits,) = search(it.model, trie, [PROMPT], **options)
    assert_hits(hits, oracles.beam_search(items, it.logprobs(), it.eos, 10, **options), 1e-4)
    assert len(copies) == 1


def test_an_item_that_a_filter_hides_may_hold_a_token_that_the_model_lacks():
    items = [[5, token] for token in range(4, 3000)]
    trie, it = Trie.from_sequences(items).filter(exclude=range(290, 3000)), subject("tiny-llama")
    for renormalize in False, True, "catalog":
        expected = oracles.beam_search(
            items[:290], it.logprobs(), it.eos, 3, None, 0, renormalize, catalog=items[:296]
        )
        for way in nullcontext(), as_on_cuda():
            with way, patch.dict(os.environ, GEN_PLUGINS_DISABLE="look_ahead"):
                (hits,) = search(it.model, trie, [PROMPT], num_beams=3, renormalize=renormalize)
            assert_hits(hits, expected, 1e-4)
