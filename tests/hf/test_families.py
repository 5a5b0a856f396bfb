"""The manual's table of families, against a tiny random model of each."""

import logging
import re
import sys
from contextlib import nullcontext
from functools import cache
from types import MethodType

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from gen_plugins import Trie
from gen_plugins.hf import TrieBeamSearch, score, search
from gen_plugins.hf.waves import Footprint
from gen_plugins.runtime import budget, graphs
from tests import oracles
from tests.examples import ROOT
from tests.hf.architectures import (
    AHEAD,
    DELTA,
    EXPERTS,
    HYBRID,
    LATENT,
    MAMBA2,
    PLAIN,
    ROTARY,
    ROUTED,
    SMALL,
    TREE,
    architecture,
    tiny,
)
from tests.hf.models import MIXED, PROMPT, Subject
from tests.hf.test_score import assert_same, teacher, tokens_run, training

pytestmark = pytest.mark.engine

TRIE = Trie.from_sequences(MIXED)
PROMPTS = [PROMPT * 3, [20], [21, 22]]  # Two are shorter than a convolution.
MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_MOE = DELTA | MOE | {"shared_expert_intermediate_size": 16}
NEMOTRON = {"layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"]}
NEMOTRON |= {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 6}
NEMOTRON |= {"chunk_size": 4, "moe_shared_expert_intermediate_size": 16, "num_hidden_layers": 4}
GEMMA3 = ROTARY | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
PURE_MAMBA2 = {"num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 6, "chunk_size": 4}

# A family is one of the architectures, which other modules test in full, or else a model type with
# its settings.
FAMILIES = {
    "Llama": "rotary",
    "Mistral": "window",
    "Mixtral": "experts",
    "Qwen2": ("qwen2", ROTARY),
    "Qwen3": ("qwen3", ROTARY),
    "Qwen3 MoE": ("qwen3_moe", ROTARY | MOE),
    "Gemma 3 text": ("gemma3_text", GEMMA3),
    "Phi": "biased logits",
    "Cohere": "scaled logits",
    "GPT-2": "learned positions",
    "Gemma 2": "window and caps",
    "gpt-oss": "sinks",
    "Llama 4": "chunks",
    "Qwen3.5": "gated delta",
    "Qwen3.5 MoE": ("qwen3_5_moe_text", QWEN_MOE),
    "Qwen3-Next": ("qwen3_next", QWEN_MOE),
    "OLMo hybrid": ("olmo_hybrid", DELTA),
    "Nemotron-H": ("nemotron_h", ROTARY | ROUTED | NEMOTRON),
    "Granite 4": ("granitemoehybrid", HYBRID | EXPERTS | MAMBA2 | {"shared_intermediate_size": 16}),
    "Falcon-H1": "Mamba2",
    "Mamba2": ("mamba2", PURE_MAMBA2),
    "LFM2": "convolutions",
    "DeepSeek V3": "latent",
    "GLM-4 MoE lite": ("glm4_moe_lite", LATENT),
    "T5": "T5",
    "BART": "BART",
    "BLOOM": "ALiBi",
    "MiniMax-Text-01": "linear attention",
    "Mamba": "Mamba",
    "Jamba": ("jamba", ROTARY | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}),
    "RWKV": "RWKV",
    "RecurrentGemma": "hidden state",
}
CELLS = {"Tree": AHEAD, "Tree, without looking ahead": TREE, "Plain": PLAIN}
NOT_PLAIN_ATTENTION = ["chunks", "convolutions", "gated delta", "Mamba2", "latent"]


def table():
    """The path of each family. A cell's families stand after its colon."""
    text = (ROOT / "docs/models.md").read_text().partition("| Family | transformers | vLLM |\n")[2]
    rows = re.findall(r"^\| .*?: (.*?) \| (.*?) \|", text.partition("\n\n")[0], re.MULTILINE)
    return {name: CELLS[cell] for names, cell in rows for name in names.split(", ")}


@cache
def family(name):
    if name == "Qwen3.5 with images":
        return with_images()
    return architecture(own) if isinstance(own := FAMILIES[name], str) else tiny(*own)


def with_images():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
    names = "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"
    tokens = dict(zip(names, range(4, 8), strict=True))
    rope = {"rope_theta": 100.0, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
    text = SMALL | DELTA | {"rope_parameters": rope}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision, **tokens)
    torch.manual_seed(0)
    return Subject(AutoModelForImageTextToText.from_config(config).eval(), [2], None)


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "gen_plugins.hf")
    return caplog


def check_search(it, prompts=PROMPTS):
    found = search(it.model, TRIE, prompts, num_beams=3)
    for prompt, hits in zip(prompts, found, strict=True):
        oracles.assert_hits(hits, oracles.beam_search(MIXED, it.logprobs(prompt), it.eos, 3), 2e-4)


def test_the_table_names_every_family_that_is_tried():
    assert table().keys() == {*FAMILIES, "Qwen3.5 with images"}


@pytest.mark.parametrize(("name", "path"), table().items())
def test_a_family_takes_the_path_that_the_table_gives(name, path, log):
    check_search(it := family(name))
    assert path in log.text
    if not isinstance(FAMILIES.get(name), str):
        assert_same(it.model, score(it.model, TRIE, PROMPTS[:2]), teacher(it, PROMPTS[:2]))


def test_a_hybrid_searches_after_an_image(log, monkeypatch):
    model, ids = with_images().model, torch.tensor([[20, 6, 4, 4, 4, 4, 7, 21]])
    inputs = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    inputs["mm_token_type_ids"] = (ids == 4).int()
    (found,) = search(model, TRIE, ids, num_beams=3, **inputs)
    assert AHEAD in log.text
    monkeypatch.setenv("GEN_PLUGINS_DISABLE", "tree")
    (expected,) = search(model, TRIE, ids, num_beams=3, **inputs)
    assert [hit.items for hit in found] == [hit.items for hit in expected]
    assert [hit.score for hit in found] == pytest.approx([hit.score for hit in expected], abs=2e-4)


@pytest.mark.parametrize("name", NOT_PLAIN_ATTENTION)
def test_with_gradients_the_prompt_and_each_prefix_run_once(name):
    model = architecture(name).model
    score(model, TRIE, [PROMPT])
    count = tokens_run(model, lambda: score(model, TRIE, [PROMPT * 5]))
    assert count == 20 + len(oracles.prefixes(MIXED)) - 1


@pytest.mark.parametrize(
    ("name", "adapter"), [("gated delta", None), ("Mamba2", None), ("latent", "LoRA")]
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_checkpointing_replays_a_pass_of_several_calls(name, adapter, monkeypatch):
    monkeypatch.setattr(budget, "rows_of_logits", lambda *_: 4)
    it = training(name, adapter)
    assert_same(it.model, score(it.model, TRIE, PROMPTS[1:]), teacher(it, PROMPTS[1:]))


@pytest.mark.parametrize("name", NOT_PLAIN_ATTENTION)
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_passes_its_self_check(name, autocast, log):
    dtype = torch.float32 if autocast else torch.bfloat16
    model = architecture.__wrapped__(name, dtype=dtype).model
    with torch.autocast("cpu", torch.bfloat16) if autocast else nullcontext():
        search(model, TRIE, PROMPTS)
    assert AHEAD in log.text


@pytest.mark.parametrize("name", NOT_PLAIN_ATTENTION)
def test_only_plain_attention_takes_graphs(name, monkeypatch):
    monkeypatch.setattr(graphs, "are_wanted", lambda _: True)
    monkeypatch.setattr("gen_plugins.hf.runners.graphs.borrow", lambda *_: pytest.fail("a graph"))
    check_search(architecture.__wrapped__(name), PROMPTS[1:2])


@pytest.mark.parametrize("name", ["Nemotron-H", "Falcon-H1"])
def test_teacher_forcing_gets_every_logit_from_a_model_that_keeps_one(name, monkeypatch):
    monkeypatch.setenv("GEN_PLUGINS_DISABLE", "tree")
    it = family(name)
    assert_same(it.model, score(it.model, TRIE, PROMPTS[2:]), teacher(it, PROMPTS[2:]))


@pytest.mark.parametrize("name", ["gated delta", "Mamba2"])
def test_an_installed_kernel_runs_the_prompt_and_no_node(name, log):
    """`kernels` gives each layer its own functions, and puts a hub's kernel in their `forward`."""
    it, rows = architecture.__wrapped__(name), []

    def noting(function, *args, **kwargs):
        rows.append(len(next(each for each in args if isinstance(each, torch.Tensor))))
        return type(function).forward(function, *args, **kwargs)

    for module in (each for each in it.model.modules() if hasattr(each, "conv1d")):
        for function in module._kernel_funcs.values():
            function.forward = MethodType(noting, function)
    check_search(it, PROMPTS[:1])
    rows.clear()
    search(it.model, TRIE, PROMPTS[:1], num_beams=3)
    assert AHEAD in log.text and set(rows) == {1}


def test_a_layer_that_reads_its_state_itself_steps_aside(log):
    """So does a hub's kernel for a whole layer, even one that is loaded after the first search."""
    it = architecture.__wrapped__("gated delta")
    check_search(it, PROMPTS[1:2])
    layer = it.model.model.layers[0].linear_attn

    def forward(*args, cache=None, stock=layer.forward, **kwargs):
        if cache is not None and (state := cache.get_recurrent_state(0)) is not None:
            state.mul_(1)
        return stock(*args, cache=cache, **kwargs)

    layer.forward, it.model._use_kernels = forward, True
    check_search(it, PROMPTS[1:2])
    assert PLAIN in log.text


@pytest.mark.parametrize("name", ["gated delta", "Mamba2", "latent"])
def test_the_seams_are_put_back(name):
    model = architecture.__wrapped__(name).model
    owners = [sys.modules[type(model).__module__], *{type(part) for part in model.modules()}]
    before = [dict(vars(owner)) for owner in owners]
    search(model, TRIE, PROMPTS)
    assert before == [dict(vars(owner)) for owner in owners]


def test_a_prompt_may_be_run_in_chunks(log):
    it = architecture("gated delta")
    (hits,) = search(it.model, TRIE, PROMPTS[:1], num_beams=3)
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 5}
    ids, ours = torch.tensor(PROMPTS[:1]), TrieBeamSearch(TRIE)
    out = it.model.generate(ids, custom_generate=ours, prefill_chunk_size=11, **options)
    assert it.items(out, 12) == [hit.token_ids for hit in hits] and PLAIN not in log.text


@pytest.mark.parametrize("kind", ["qwen3_5_text", "granitemoehybrid", "deepseek_v3"])
def test_the_footprint_of_a_beam_on_the_plain_path_is_about_its_cache(kind):
    with torch.device("meta"):
        config = AutoConfig.for_model(kind, num_hidden_layers=4, first_k_dense_replace=4)
        model = AutoModelForCausalLM.from_config(config)
    # Numbers in the stock cache after 100 tokens: states and convolutions, or keys and values.
    numbers = {
        "qwen3_5_text": 3 * (32 * 128 * 128 + 8192 * 4) + 100 * 2 * 4 * 256,
        "granitemoehybrid": 4 * (128 * 64 * 256 + 8704 * 4),
        "deepseek_v3": 4 * 100 * 576,
    }[kind]
    plain, tree = (Footprint(model, 0, shares_prompts=shares) for shares in (False, True))
    assert 4 * numbers <= plain.of_a_beam(100, 5) <= 4 * numbers * 1.3 + 1e6
    assert tree.of_a_beam(100, 5) < 4 * numbers / 4
