import pytest
import torch

from gen_plugins import Trie
from gen_plugins.hf import TrieLogitsProcessor, driver, search
from gen_plugins.kernels.device import DeviceOps
from tests import oracles
from tests.hf.models import ALL, MIXED, PROMPT, TINY, random_ids, subject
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
        ranking.append((list(item), total, total / (len(item) + 1)))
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
    if on_device:  # The bookkeeping that CUDA gets.
        monkeypatch.setattr(driver, "ops_for", DeviceOps)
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


@pytest.mark.parametrize("name", TINY)
def test_a_prompt_runs_once_and_only_live_beams_follow(name):
    model, rows = subject(name).model, []
    hook = model.get_output_embeddings().register_forward_hook(lambda *a: rows.append(len(a[2])))
    (hits,) = search(model, Trie.from_sequences([[5, 6], [7]]), [PROMPT], num_beams=5)
    hook.remove()
    assert sorted(hit.token_ids for hit in hits) == [[5, 6], [7]]
    assert rows == [1, 2, 1]


@pytest.mark.parametrize("name", TINY)
def test_long_items_outgrow_the_cache_s_spare_room_while_beams_swap_parents(name):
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


def test_nothing_within_the_limit_and_no_prompts_give_nothing():
    model, trie = subject("tiny-llama").model, Trie.from_sequences([[5, 6]])
    assert search(model, trie, [PROMPT], max_new_tokens=1) == [[]]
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
        ([[5]], [[7] * 2048], "need 2,049 positions"),
    ],
)
def test_bad_input_names_the_cause(items, prompts, message):
    with refused(message):
        search(subject("tiny-llama").model, Trie.from_sequences(items), prompts)


@pytest.mark.parametrize("prompts", ["text", ["text"], {"input_ids": [PROMPT]}])
def test_text_for_ids_is_told_to_tokenize(prompts):
    with refused("tokenizer\\(prompts", TypeError):
        search(subject("tiny-llama").model, Trie.from_sequences([[5]]), prompts)


def test_a_name_or_a_model_without_a_head_is_refused():
    trie = Trie.from_sequences([[5]])
    for model in "distilgpt2", subject("tiny-llama").model.base_model:
        with refused("model that generates", TypeError):
            search(model, trie, [PROMPT])
        with refused("model that generates", TypeError):
            TrieLogitsProcessor.for_model(model, trie)
