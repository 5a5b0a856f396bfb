"""`score` against teacher forcing, one item at a time: values and gradients."""

import logging

import numpy as np
import pytest
import torch

from gen_plugins import Trie
from gen_plugins.hf import score, search
from gen_plugins.hf.runners import forced as forced_runner
from gen_plugins.runtime import budget
from tests import oracles
from tests.hf.architectures import ADAPTERS, KINDS, PLAIN, architecture
from tests.hf.models import MIXED, PROMPT, random_ids, subject
from tests.hf.test_model_inputs import COMMANDS, IMAGE, llava, whisper
from tests.oracles import refused

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

TRIE = Trie.from_sequences(MIXED)
PROMPTS = [PROMPT * 2, [20, 21], PROMPT[::-1]]
MODELS = [(name, None) for name in KINDS]
MODELS += [(name, adapter) for adapter, names in ADAPTERS.items() for name in names]
SETTINGS = [
    {"score_eos": eos, "renormalize": over}
    for eos in (True, False)
    for over in (False, True, "catalog")
]


def forced(logits, item, eos, sequences=MIXED, score_eos=True, renormalize=False, catalog=MIXED):
    """`logits` are those of the item's tokens, and then one more."""
    total = 0
    for at in range(len(item) + score_eos):
        over = range(logits.shape[1])
        if renormalize == "catalog":
            over = sorted({token for each in catalog for token in each} | set(eos))
        elif renormalize:
            over = oracles.allowed(sequences, item[:at], eos if score_eos else ())
        own = logits[at, item[at : at + 1] or eos].max()
        total = total + own - logits[at, list(over)].logsumexp(0)
    return total


def teacher(it, prompts=PROMPTS, items=MIXED, **settings):
    def one(prompt, item):
        rows = {"input_ids": prompt + item}
        if it.start is not None:
            rows = {"input_ids": prompt, "decoder_input_ids": it.start + item}
        inputs = {name: torch.tensor([ids]) for name, ids in rows.items()}
        mask = torch.ones_like(inputs["input_ids"])
        logits = it.model(**inputs, attention_mask=mask, use_cache=False).logits
        return forced(logits[0, -len(item) - 1 :], item, it.eos, **settings)

    return torch.stack([torch.stack([one(prompt, item) for item in items]) for prompt in prompts])


def gradients(model, scores, *inputs):
    model.zero_grad()
    weights = torch.linspace(-1, 2, scores.numel()).view_as(scores)
    (scores * weights).sum().backward()
    tensors = [*(p for p in model.parameters() if p.requires_grad), *inputs]
    found = [torch.zeros_like(t) if t.grad is None else t.grad for t in tensors]
    for tensor in tensors:
        tensor.grad = None
    return torch.cat([each.flatten() for each in found])


def assert_same(model, found, expected, *inputs):
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-4)
    found, expected = (gradients(model, each, *inputs) for each in (found, expected))
    assert expected.norm() > 0 and (found - expected).norm() < 5e-4 * expected.norm()


def training(name, adapter=None, **options):
    """A model of its own, with checkpointing and no dropout."""
    it = architecture.__wrapped__(name, adapter)
    it.model.gradient_checkpointing_enable(**options)
    for module in it.model.train().modules():
        for field, value in vars(module).items():
            if isinstance(value, float) and (field == "p" or "dropout" in field):
                setattr(module, field, 0.0)
    return it


def tokens_run(model, function):
    """How many tokens pass the embeddings."""
    counts = []
    embeddings = {getattr(part, "embed_tokens", None) for part in model.modules()} - {None}
    hooks = [
        each.register_forward_hook(lambda _, args, __: counts.append(args[0].numel()))
        for each in embeddings
    ]
    function()
    for hook in hooks:
        hook.remove()
    return sum(counts)


@pytest.mark.parametrize(("name", "adapter"), MODELS)
def test_values_and_gradients_equal_teacher_forcing(name, adapter):
    it = architecture(name, adapter)
    expected = teacher(it)
    with torch.no_grad():
        torch.testing.assert_close(score(it.model, TRIE, PROMPTS), expected, atol=5e-4, rtol=1e-4)
    assert_same(it.model, score(it.model, TRIE, PROMPTS), expected)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("adapter", "reentrant"), [(None, True), ("LoRA", False)])
def test_gradient_checkpointing(name, adapter, reentrant, caplog):
    caplog.set_level(logging.INFO, "gen_plugins.hf")
    it = training(name, adapter, gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    before = [dict(vars(module)) for module in it.model.modules()]
    found = score(it.model, TRIE, PROMPTS[:2])
    assert KINDS[name][2] in caplog.text
    for module, own in zip(it.model.modules(), before, strict=True):
        for field in ("training", "gradient_checkpointing", "forward"):
            assert vars(module).get(field) == own.get(field)
    assert_same(it.model, found, teacher(it, PROMPTS[:2]))


@pytest.mark.parametrize("name", ["rotary", "ALiBi"])
@pytest.mark.parametrize("batch_size", [None, 1])
def test_lists_of_different_lengths_are_filled_with_minus_infinity(name, batch_size):
    it, lists = architecture(name), [[4], [], [2, 0, 5]]
    found, whole = score(it.model, TRIE, PROMPTS, items=lists, batch_size=batch_size), teacher(it)
    assert (found == -torch.inf).tolist() == [[False, True, True], [True] * 3, [False] * 3]
    expected = torch.cat([row[own] for row, own in zip(whole, lists, strict=True)])
    assert_same(it.model, found[found.isfinite()], expected)


def test_checkpointing_keeps_less_for_the_backward_pass():
    def kept(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            score(model, TRIE, [PROMPT * 50])
        return sum(sizes)

    assert kept(training("rotary").model) < kept(architecture("rotary").model) / 4


def test_a_replay_drops_out_what_the_first_run_did():
    model, found = architecture.__wrapped__("T5").model.train(), []
    for _ in range(2):
        torch.manual_seed(1)
        found.append(score(model, TRIE, PROMPTS))
        model.gradient_checkpointing_enable()
    assert_same(model, *found)
    assert not torch.allclose(found[0], score(model.eval(), TRIE, PROMPTS), atol=0.01)


def test_dropout_in_attention_applies(caplog):
    caplog.set_level(logging.INFO, "gen_plugins.hf")
    model = architecture.__wrapped__("rotary").model.train()
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 1.0  # So a token sees nothing, the prompt included.
    first, second = score(model, TRIE, [[20, 21], [22, 21]])
    assert "tree path" in caplog.text
    torch.testing.assert_close(first, second)


def test_dropping_layers_takes_the_plain_path(caplog):
    caplog.set_level(logging.INFO, "gen_plugins.hf")
    it = training("BART")
    it.model.config.decoder_layerdrop = it.model.model.decoder.layerdrop = 1.0
    assert_same(it.model, score(it.model, TRIE, PROMPTS), teacher(it))
    assert f"{PLAIN}, as it drops layers" in caplog.text


def test_search_in_the_middle_of_training():
    it = training("rotary")
    (hits,) = search(it.model, TRIE, [PROMPT], num_beams=3)
    oracles.assert_hits(hits, oracles.beam_search(MIXED, it.logprobs(), it.eos, 3), 2e-4)


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-bart"])  # Two EOS ids; a forced BOS.
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("off", ["", "tree"])
def test_each_setting_agrees_with_search_and_teacher_forcing(name, settings, off, monkeypatch):
    monkeypatch.setenv("GEN_PLUGINS_DISABLE", off)
    it, trie, left = subject(name), TRIE.filter(exclude=[4, 6]), [0, 1, 2, 3, 5, 7]
    found = score(it.model, trie, PROMPTS, **settings)
    for row, hits in zip(found.tolist(), search(it.model, trie, PROMPTS, **settings), strict=True):
        logprobs = {item: hit.logprob for hit in hits for item in hit.items}
        assert row == pytest.approx([logprobs[item] for item in left], abs=1e-4)
    sequences = [MIXED[item] for item in left]
    some = score(it.model, trie, PROMPTS, items=[7, 0, 2], **settings)
    expected = teacher(it, items=[MIXED[n] for n in (7, 0, 2)], sequences=sequences, **settings)
    assert_same(it.model, some, expected)


@pytest.mark.parametrize(("name", "start"), [("rotary", 0), ("T5", 1), ("BART", 1)])
@pytest.mark.parametrize("mode", ["no gradients", "gradients", "checkpointing"])
def test_the_prompt_and_each_prefix_run_once(name, start, mode):
    model = (training(name) if mode == "checkpointing" else architecture(name)).model
    with torch.set_grad_enabled(mode != "no gradients"):
        score(model, TRIE, [PROMPT])  # The trial.
        count = tokens_run(model, lambda: score(model, TRIE, [PROMPT * 5]))
    assert count == 20 + start + len(oracles.prefixes(MIXED)) - 1


@pytest.mark.parametrize("name", ["window", "T5", "BART", "ALiBi", "Mamba"])
def test_a_catalog_too_large_for_memory_runs_in_parts(name, monkeypatch):
    it, items = architecture(name), MIXED + random_ids(12, length=4, codes=2)
    monkeypatch.setattr(budget, "rows_of_logits", lambda *_: 2)
    monkeypatch.setattr(budget, "wave_bytes", lambda _: 10_000)
    monkeypatch.setattr(forced_runner, "MOST_TOKENS", 20)
    trie, expected = Trie.from_sequences(items), teacher(it, items=items)
    with torch.no_grad():
        found = score(it.model, trie, PROMPTS, batch_size=2)
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-4)
    assert_same(it.model, score(it.model, trie, PROMPTS), expected)


@pytest.mark.parametrize("name", ["window", "T5"])
def test_checkpointing_replays_a_pass_of_several_calls(name, monkeypatch):
    monkeypatch.setattr(budget, "rows_of_logits", lambda *_: 2)
    it = training(name)
    assert_same(it.model, score(it.model, TRIE, PROMPTS), teacher(it))


def test_ids_in_any_order_for_each_prompt_and_with_several_sequences():
    it, names = subject("tiny-llama"), ["b", "a", "b", "c", 17, "b", "d", "e"]
    trie, each = Trie.from_sequences(MIXED, item_ids=names), teacher(it, PROMPTS[:2])
    b = each[:, [0, 2, 5]].logsumexp(1)
    expected = torch.stack([b, *(each[:, n] for n in (1, 3, 4, 6, 7))], 1)
    values = expected.detach()
    assert_same(it.model, score(it.model, trie, PROMPTS[:2]), expected)
    found = score(it.model, trie, PROMPTS[:2], items=[["17", "b", "b"], ("e", "a", 17)])
    torch.testing.assert_close(found, torch.stack([values[0, [3, 0, 0]], values[1, [5, 1, 3]]]))
    for rows in np.array([[3, 1], [6, 6]]), torch.tensor([[3, 1], [6, 6]]):
        found = score(it.model, [TRIE, TRIE.filter(include=[6])], PROMPTS[:2], items=rows)
        torch.testing.assert_close(found, each.gather(1, torch.as_tensor(rows)))
    torch.testing.assert_close(
        score(it.model, TRIE, PROMPTS[:2], items=[*rows[0]]), each[:, [3, 1]]
    )
    assert score(it.model, trie, PROMPTS, items=[]).shape == (3, 0)


def test_items_of_one_token_need_only_the_prompt():
    it, items = subject("tiny-llama"), [[50], [51]]
    found = score(it.model, Trie.from_sequences(items), PROMPTS, score_eos=False)
    assert_same(it.model, found, teacher(it, items=items, score_eos=False))


@pytest.mark.parametrize("off", ["", "tree"])
def test_gradients_reach_embeddings_and_images(off, monkeypatch):
    monkeypatch.setenv("GEN_PLUGINS_DISABLE", off)
    model, images = llava(), torch.randn(3, 3, 8, 8, requires_grad=True)
    prompts = [[IMAGE] * 8 + PROMPT, [IMAGE] * 4 + [9]]

    def expected(prompt, own, items):
        rows = (torch.tensor([prompt + MIXED[item]]) for item in items)
        tables = (model(row, pixel_values=own).logits[0, len(prompt) - 1 :] for row in rows)
        return torch.stack([forced(t, MIXED[n], [2]) for t, n in zip(tables, items, strict=True)])

    items = [[0, 2, 4], [1, 1, 5]]
    right = torch.stack(list(map(expected, prompts, images.split(2), items)))
    assert_same(model, score(model, TRIE, prompts, items=items, pixel_values=images), right, images)

    it = architecture("learned positions")
    embeds = it.model.get_input_embeddings()(torch.tensor([PROMPT]))
    assert_same(it.model, score(it.model, TRIE, inputs_embeds=embeds), teacher(it, [PROMPT]))


def test_gradients_reach_whisper_s_encoder():
    model, tokenizer, inputs = whisper()
    features = inputs.input_features[:1]
    names = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    item = tokenizer.encode(COMMANDS[0], add_special_tokens=False)
    ids = torch.tensor([tokenizer.convert_tokens_to_ids(names) + item])
    right = forced(
        model(features, decoder_input_ids=ids).logits[0, 3:], item, [tokenizer.eos_token_id]
    )
    trie, given = Trie.from_strings(COMMANDS, tokenizer), {"language": "en", "task": "transcribe"}
    found = score(model, trie, input_features=features, items=COMMANDS[:1], score_eos=True, **given)
    assert_same(model, found, right.view(1, 1))


@pytest.mark.parametrize(
    ("options", "message", "kind"),
    [
        ({"items": [0, 99]}, "items: the trie has no item 99", ValueError),
        ({"items": [[0], [1], [6]]}, r"items\[2\]: the trie has no item 6", ValueError),
        ({"items": [[0], [1]]}, "2 lists of items for 3 prompts", ValueError),
        ({"items": "0"}, "items must be a list", TypeError),
        ({"items": [0.5]}, "an int or a string", TypeError),
        ({"items": [[0], 1, [2]]}, r"items\[1\] must be a list", TypeError),
        ({"renormalize": "all"}, "renormalize must be", ValueError),
        ({"num_beams": 3}, "score does not take num_beams", TypeError),
    ],
)
def test_bad_input_is_refused(options, message, kind):
    with refused(message, kind):
        score(subject("tiny-llama").model, TRIE.filter(exclude=[6]), PROMPTS, **options)
