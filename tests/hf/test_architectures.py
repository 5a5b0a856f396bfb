"""Every path against a cache-free beam search, at widths that prune."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

from gen_plugins import Trie
from gen_plugins.hf import TrieBeamSearch, score, search
from gen_plugins.runtime import budget
from gen_plugins.runtime.slots import Slots
from tests import oracles
from tests.hf.architectures import (
    ADAPTERS,
    AHEAD,
    KINDS,
    PLAIN,
    ROTARY,
    SMALL,
    TREE,
    architecture,
    tiny,
)
from tests.hf.models import MIXED, PROMPT, Subject, random_ids
from tests.hf.test_search import passes_of
from tests.oracles import assert_hits

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

ITEMS = MIXED + random_ids(25, length=6, codes=3)
TRIE = Trie.from_sequences(ITEMS)
PROMPTS = [PROMPT * 2, [20, 21], PROMPT[::-1]]
MODELS = [(name, None) for name in KINDS]
MODELS += [(name, adapter) for adapter, names in ADAPTERS.items() for name in names]


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "gen_plugins.hf")
    return caplog


def check_search(it, **options):
    found = search(it.model, TRIE, PROMPTS, num_beams=3, **options)
    for prompt, hits in zip(PROMPTS, found, strict=True):
        expected = oracles.beam_search(ITEMS, it.logprobs(prompt), it.eos, 3, **options)
        assert_hits(hits, expected, 2e-4)
    return found


def head_widths(model, function):
    """The least width of the output layer while `function` runs."""
    widths = []
    hook = model.get_output_embeddings().register_forward_hook(
        lambda _, __, logits: widths.append(logits.shape[-1])
    )
    function()
    hook.remove()
    return min(widths)


@pytest.mark.parametrize(("name", "adapter"), MODELS)
def test_search_equals_the_cache_free_search(name, adapter, log):
    it = architecture(name, adapter)
    check_search(it)
    path = KINDS[name][2]
    if (adapter, path, it.start) == ("prompt tuning", AHEAD, None):  # PEFT drops the positions.
        path = TREE
    assert path in log.text
    assert head_widths(it.model, lambda: check_search(it, renormalize="catalog")) == 13
    assert head_widths(it.model, lambda: check_search(it, renormalize=True, score_eos=False)) < 13


@pytest.mark.parametrize(("name", "adapter"), MODELS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_generate_gives_what_search_gives_on_either_padding(name, adapter, side):
    it = architecture(name, adapter)
    hits = [hit for hits in search(it.model, TRIE, PROMPTS, num_beams=3) for hit in hits]
    out = it.model.generate(
        **it.pad(PROMPTS, side),
        num_beams=3,
        num_return_sequences=3,
        max_new_tokens=7,
        return_dict_in_generate=True,
        output_scores=side == "left",  # So that both ways of stepping run.
        custom_generate=TrieBeamSearch(TRIE),
    )
    assert it.items(out.sequences, len(PROMPTS[0])) == [hit.token_ids for hit in hits]
    assert out.sequences_scores.tolist() == pytest.approx([hit.score for hit in hits], abs=2e-4)


@pytest.mark.parametrize("name", ["rotary", "window and caps", "T5"])
@pytest.mark.parametrize(
    ("off", "path"), [("tree", PLAIN), ("look_ahead", TREE), ("padding,narrow_head", AHEAD)]
)
def test_a_fast_path_can_be_turned_off(name, off, path, monkeypatch, log):
    monkeypatch.setenv("GEN_PLUGINS_DISABLE", off)
    it = architecture(name)
    width = head_widths(it.model, lambda: check_search(it, renormalize="catalog"))
    assert width == (128 if "narrow_head" in off else 13)
    assert path in log.text


@pytest.mark.parametrize("name", ["window", "T5", "BART"])
def test_a_pass_in_several_calls_gives_the_same(name, monkeypatch):
    monkeypatch.setattr(budget, "rows_of_logits", lambda *_: 2)
    check_search(architecture(name))


@pytest.mark.parametrize("name", ["rotary", "T5", "BART"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_passes_its_self_check(name, dtype, log):
    search(architecture(name, dtype=dtype).model, TRIE, PROMPTS)
    assert KINDS[name][2] in log.text


def test_a_tree_that_gives_other_logits_steps_aside(monkeypatch, log):
    stock = Slots.assign

    def without_ancestors(slots, nodes):
        paths = stock(slots, nodes)
        return paths[:, -1:].repeat(paths.shape[1], 1)

    monkeypatch.setattr(Slots, "assign", without_ancestors)
    check_search(architecture.__wrapped__("rotary"))
    assert "plain path, as a self-check gave other logits" in log.text


def test_a_model_that_takes_positions_and_ignores_them_is_not_padded(log):
    it = architecture.__wrapped__("learned positions")
    it.model.transformer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    check_search(it)
    assert "as it takes positions from the length of its cache" in log.text


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_model_that_ignores_its_cache_runs_without_one(use_cache, log):
    class Wrapper(LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, **_):
            return super().forward(input_ids, attention_mask, use_cache=False)

    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **SMALL | ROTARY, use_cache=use_cache)
    it = Subject(Wrapper(config).eval(), [2], None)
    hits = [hit for hits in check_search(it) for hit in hits]
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 7}
    out = it.model.generate(**it.pad(PROMPTS), **options, custom_generate=TrieBeamSearch(TRIE))
    assert it.items(out, 8) == [hit.token_ids for hit in hits]
    assert "as it gives other logits with a cache than without one" in log.text


def test_use_cache_is_honoured_from_the_config_and_from_the_call(log):
    it, asked = tiny("llama", ROTARY | {"use_cache": False}), []
    check_search(it)
    assert "as use_cache is False" in log.text
    it.model.register_forward_pre_hook(
        lambda *given: asked.append(given[2]["use_cache"]), with_kwargs=True
    )
    search(it.model, TRIE, PROMPTS)
    assert asked and not any(asked)
    search(it.model, TRIE, PROMPTS, use_cache=True)
    assert AHEAD in log.text


@pytest.mark.parametrize(("off", "path"), [("", AHEAD), ("tree", PLAIN)])
def test_a_time_step_limit_holds_for_every_token_on_either_path(off, path, monkeypatch, log):
    monkeypatch.setenv("GEN_PLUGINS_DISABLE", off)
    kind, settings, _ = KINDS["Mamba2"]
    check_search(tiny(kind, settings | {"time_step_limit": (0.0, 0.02)}))
    assert path in log.text


@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_model_takes_the_tree_and_stays_compiled(whole, log, recwarn):
    it, compiled = architecture.__wrapped__("rotary"), []
    expected, ids = check_search(it), torch.tensor([PROMPT])
    options = {"fullgraph": True, "backend": lambda graph, _: compiled.append(0) or graph}
    if whole:
        it.model.forward = torch.compile(it.model.forward, **options)
    else:
        it.model.model.layers[0].self_attn.compile(**options)
    assert search(it.model, TRIE, PROMPTS, num_beams=3) == expected
    it.model.generate(ids, max_new_tokens=2, custom_generate=TrieBeamSearch(TRIE))
    assert not compiled and not recwarn and PLAIN not in log.text
    it.model(ids)
    assert compiled


def test_a_search_runs_without_dropout_and_leaves_the_model_in_training(log):
    it = architecture.__wrapped__("learned positions")
    expected = check_search(it)
    assert search(it.model.train(), TRIE, PROMPTS, num_beams=3) == expected
    assert all(module.training for module in it.model.modules()) and PLAIN not in log.text


def test_positions_that_stretch_with_the_batch_keep_each_prompt_apart(log):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    rope |= {"original_max_position_embeddings": 12, "factor": 4.0, "rope_theta": 100.0}
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **SMALL | ROTARY, rope_parameters=rope)
    it = Subject(AutoModelForCausalLM.from_config(config).eval(), [2], None)
    _, short = search(it.model, TRIE, [PROMPT * 4, PROMPT], num_beams=3)
    assert_hits(short, oracles.beam_search(ITEMS, it.logprobs(), it.eos, 3), 2e-4)
    assert "depend on the length past 12 tokens" in log.text


@pytest.mark.parametrize(("floor_scale", "is_split"), [(40, True), (8192, False)])
def test_llama_4_is_padded_until_its_temperature_would_count_that(floor_scale, is_split, log):
    kind, settings, _ = KINDS["chunks"]
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SMALL | settings | {"floor_scale": floor_scale})
    it = Subject(AutoModelForCausalLM.from_config(config).eval(), [2], None)
    prompts = [PROMPT * 11, PROMPT * 7]
    shapes, found = passes_of(it.model, TRIE, prompts, num_beams=3)
    for prompt, hits in zip(prompts, found, strict=True):
        assert_hits(hits, oracles.beam_search(ITEMS, it.logprobs(prompt), it.eos, 3), 2e-4)
    assert AHEAD in log.text and ((2, 44) not in shapes) == is_split


def test_threads_share_a_model_and_leave_transformers_as_it_was():
    it, stock = architecture("rotary"), AttentionInterface.get_interface
    ids = torch.tensor([PROMPT])
    jobs = [lambda: check_search(it, renormalize=True), lambda: it.model(ids).logits.tolist()]
    expected = [job() for job in jobs]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda job: job(), jobs * 8)) == expected * 8
    assert AttentionInterface.get_interface is stock


@pytest.mark.parametrize("name", KINDS)
def test_an_exact_search_gives_the_head_of_the_whole_ranking(name):
    it = architecture(name)
    found = search(it.model, TRIE, PROMPTS[:2], num_beams=2, exact=True)
    for prompt, hits in zip(PROMPTS, found, strict=False):
        assert_hits(hits, oracles.beam_search(ITEMS, it.logprobs(prompt), it.eos, 99)[:2], 2e-4)
        assert all(hit.proven for hit in hits)


@pytest.mark.parametrize(("dtype", "exact"), [(torch.bfloat16, True), (torch.float16, False)])
def test_in_half_precision_nothing_outside_the_list_beats_a_proven_hit(dtype, exact):
    model, prompts = architecture("rotary", dtype=dtype).model, random_ids(40, length=5)
    found = search(model, TRIE, prompts, num_beams=3, exact=exact)
    with torch.no_grad(), patch.dict(os.environ, GEN_PLUGINS_DISABLE="tree"):
        table = score(model, TRIE, prompts)
    for hits, scores in zip(found, table, strict=True):
        outside = np.delete(scores.numpy(), [item for hit in hits for item in hit.items]).max()
        assert all(scores[hit.items[0]] >= outside for hit in hits if hit.proven)
    assert any(hit.proven for hits in found for hit in hits)


def test_missing_the_tree_is_a_warning_once_with_the_reason(log):
    model = architecture.__wrapped__("ALiBi").model
    for _ in range(2):
        search(model, TRIE, PROMPTS)
    (warning,) = (record for record in log.records if record.levelno == logging.WARNING)
    assert "BloomForCausalLM takes the plain path, as " in warning.getMessage()
