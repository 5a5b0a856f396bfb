"""Each kind of layer shares its prompt in the worker, on real engines started one after another."""

from unittest.mock import Mock, patch

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask
from vllm import SamplingParams, __version__
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backends import cpu_attn

from benchmarks.quantized import fp8_inputs
from gen_plugins import hf
from gen_plugins.runtime import budget
from gen_plugins.runtime.tree import MicroBatch
from gen_plugins.vllm import wire
from gen_plugins.vllm.frontend.front_end import front_end_of
from gen_plugins.vllm.wire import SEARCHES
from gen_plugins.vllm.worker import layers, recurrent
from gen_plugins.vllm.worker.runner import Prompt
from gen_plugins.vllm.worker.self_check import SelfCheck
from tests.vllm.trie.families import (
    BOTH,
    DELTA,
    PICTURE,
    PROMPTS,
    SMALL,
    TRIES,
    VOCABULARY,
    WIDTH,
    assert_same,
    engine_for,
    hits_of,
    noise,
    saved,
    saved_with_vision,
)

pytestmark = pytest.mark.engine

BEFORE_0_35 = __version__.startswith("0.34.")
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 8}
MAMBA |= {"mamba_expand": 1, "mamba_chunk_size": 16}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"], "hidden_size": 128, "conv_dim": 128}
CONVOLUTIONS |= {"block_dim": 128, "block_ff_dim": 64}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 16, "v_head_dim": 8}
LATENT |= {"q_lora_rank": 32, "head_dim": 64, "num_key_value_heads": 4, "first_k_dense_replace": 2}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
SHARED = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 32}
SHARED |= {"layer_types": WINDOWS["layer_types"] * 2, "vocab_size_per_layer_input": VOCABULARY}
NGRAMS = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
CACHED, UNCACHED = {"enable_prefix_caching": True}, {"enable_prefix_caching": False}

# Name: the model type, its settings, and the engine's.
FAMILIES = {
    "caps": ("gemma2", WINDOWS | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8}, {}),
    "sinks": ("gpt_oss", WINDOWS | {"num_local_experts": 2, "num_experts_per_tok": 2}, {}),
    "shared caches": ("gemma4_text", WINDOWS | SHARED | {"hidden_size_per_layer_input": 8}, {}),
    "chunks": (
        "llama4_text",
        {"attention_chunk_size": 32, "no_rope_layers": [1, 0], "intermediate_size_mlp": 64}
        | {"num_local_experts": 2, "interleave_moe_layer_step": 3},
        {},
    ),
    "gated delta, uncached": (
        "olmo_hybrid",
        DELTA | {"head_dim": 32, "hidden_size": 128},
        UNCACHED,
    ),
    "Mamba2, cached": ("falcon_h1", MAMBA | {"mamba_d_ssm": 64}, CACHED),
    "Mamba2, uncached": (
        "granitemoehybrid",
        MAMBA
        | {"layer_types": BOTH, "num_local_experts": 0, "hidden_size": 128}
        | {"mamba_d_head": 32, "shared_intermediate_size": 64, "mamba_n_groups": 1},
        UNCACHED,
    ),
    "Mamba2 alone": (
        "mamba2",
        {
            "num_heads": 4,
            # The transformers that older vLLMs bring takes one norm over all groups, unlike vLLM.
            "n_groups": 1 if BEFORE_0_35 else 2,
            "state_size": 8,
            "chunk_size": 16,
            "intermediate_size": 128,
        },
        UNCACHED,
    ),
    "convolutions, cached": ("lfm2", CONVOLUTIONS, CACHED),
    "convolutions, uncached": ("lfm2", CONVOLUTIONS, UNCACHED),
    "latents": (
        "deepseek_v3",
        LATENT,
        UNCACHED | {"attention_backend": "CPU_MLA", "max_num_batched_tokens": 160},
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_shares_its_prompts(name, tmp_path):
    kind, settings, options = FAMILIES[name]
    if kind == "olmo_hybrid" and BEFORE_0_35:
        pytest.skip("before 0.35, vLLM cannot load this model as transformers saves it")
    twin = saved(tmp_path, kind, **settings)
    with engine_for(tmp_path, **options) as engine:
        engine.assert_shares_prompts(hits_of(twin))
        # What the searches left in vLLM's cache still serves an ordinary request.
        params = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True)
        (answer,) = engine.llm.generate({"prompt_token_ids": PROMPTS[-1]}, params, use_tqdm=False)
        tokens = list(answer.outputs[0].token_ids)
        assert (
            twin(torch.tensor([PROMPTS[-1] + tokens])).logits[0, -4:-1].argmax(1).tolist() == tokens
        )
        assert bool(answer.num_cached_tokens) == options.get("enable_prefix_caching", True)
        if name.endswith("uncached"):
            assert_the_self_check_needs_the_prompt_s_state(engine)


def assert_the_self_check_needs_the_prompt_s_state(engine):
    """It must miss the matrix alone, or for a convolution that has none, the last inputs."""
    owner, name = recurrent._Recurrent, "_matrix"
    if not any(isinstance(layer, owner) for layer in engine.model.layers):
        owner, name = recurrent, "_state"
    read = getattr(owner, name)
    with patch.object(owner, name, lambda *args: 0 * read(*args)):
        check = SelfCheck(engine.worker, SEARCHES.get(engine.runner))
        assert "gave other logits" in check.check_attention()


@pytest.mark.parametrize(
    ("kind", "deepstack", "settings"), [("qwen3_vl", [0], {}), ("qwen3_5", [], DELTA)]
)
def test_items_for_images(kind, deepstack, settings, tmp_path, monkeypatch):
    """With blocks that the kernel cuts in two, as it does a hybrid's on CUDA."""
    twin, processor = saved_with_vision(tmp_path, kind, deepstack, **settings)
    images = [noise(32, 48), noise(24, 16)]
    cases = [
        (f"ab{PICTURE}c", images[:1]),
        ("d" * 60 + f"{PICTURE}e{PICTURE}", images),
        ("fgh", None),
    ]
    prompts = [
        {"prompt": text} | ({"multi_modal_data": {"image": own}} if own else {})
        for text, own in cases
    ]
    inputs = [processor(text=[text], images=own, return_tensors="pt") for text, own in cases]
    sizes = staticmethod(lambda *_: [32])
    monkeypatch.setattr(cpu_attn.CPUAttentionBackend, "get_supported_kernel_block_sizes", sizes)
    options = {"limit_mm_per_prompt": {"image": 2, "video": 0}, "block_size": 64}
    with engine_for(tmp_path, **CACHED, **options, max_num_batched_tokens=96) as engine:
        assert max(layers.splits(engine.runner)) == 2
        assert engine.model.can_narrow
        engine.assert_shares_prompts(
            lambda trie, **options: [hf.search(twin, trie, **own, **options)[0] for own in inputs],
            prompts,
        )


SCALES = {"q": 0.04, "k": 0.03, "v": 0.05}


def rounded(vectors, name):
    return (vectors / SCALES[name]).to(torch.float8_e4m3fn).float() * SCALES[name]


def test_an_fp8_cache_gives_the_hits_of_transformers_with_its_vectors_rounded(
    tmp_path, monkeypatch
):
    """The queries come in FP8 too, as they do on CUDA."""

    def in_fp8(module, query, key, value, *args, **kwargs):
        vectors = map(rounded, (query, key, value), "qkv")
        return sdpa_attention_forward(module, *vectors, *args, **kwargs)

    def forward(impl, layer, query, *args, **kwargs):
        assert query.dtype == torch.float8_e4m3fn
        return stock(impl, layer, query.float() * layer._q_scale, *args, **kwargs)

    impl, twin = cpu_attn.CPUAttentionBackendImpl, saved(tmp_path, "llama")
    stock = impl.forward
    monkeypatch.setattr(impl, "supports_quant_query_input", True)
    monkeypatch.setattr(impl, "forward", forward)
    transformers.AttentionInterface.register("in_fp8", in_fp8)
    transformers.AttentionMaskInterface.register("in_fp8", eager_mask)
    twin.set_attn_implementation("in_fp8")
    with engine_for(tmp_path, kv_cache_dtype="fp8") as engine:
        for layer in layers.layers_of(engine.runner).values():  # As a checkpoint would set them.
            for name, scale in SCALES.items():
                getattr(layer, f"_{name}_scale").data.fill_(scale)
                setattr(layer, f"_{name}_scale_float", scale)
        monkeypatch.setenv("GEN_PLUGINS_DISABLE", "tree")  # It would put its own attention in.
        engine.assert_shares_prompts(hits_of(twin), tolerance=0.02)


def test_a_search_leaves_out_the_layers_of_a_drafter(tmp_path):
    twin = saved(tmp_path, "llama", num_hidden_layers=3)
    drafter = transformers.LlamaConfig(
        **SMALL | {"num_hidden_layers": 1},
        architectures=["Eagle3LlamaForCausalLM"],
        draft_vocab_size=VOCABULARY,
        eagle_aux_hidden_state_layer_ids=[0, 1, 2],
    )
    drafter.save_pretrained(tmp_path / "drafter")
    drafts = {"method": "eagle3", "model": str(tmp_path / "drafter"), "num_speculative_tokens": 2}
    drafts |= {"draft_load_config": {"load_format": "dummy"}}
    with engine_for(tmp_path, speculative_config=drafts, **CACHED) as engine:
        engine.assert_shares_prompts(hits_of(twin))


def test_beams_in_a_batch_with_drafts(tmp_path, monkeypatch):
    """A request with one token left to compute is given blank drafts, which vLLM then checks."""
    twin = saved(tmp_path, "llama")
    with engine_for(tmp_path, "auto", speculative_config=NGRAMS, **CACHED) as engine:
        front_end, checker = front_end_of(engine.llm.llm_engine), engine.runner.rejection_sampler
        for why_steps, kind, length in (None, wire.Search, 33), ("a test", wire.BeamStep, 32):
            monkeypatch.setattr(front_end, "why_steps", why_steps)
            prompts = [PROMPTS[-1][:length], PROMPTS[-1][-length:]]
            engine.search("few", prompts)  # Their first blocks are now cached.
            with patch.object(checker, "_verify", wraps=checker._verify) as verify:
                found, sent, _ = engine.search("ids", prompts)
            assert_same(found, hits_of(twin, prompts)(TRIES["ids"], num_beams=WIDTH))
            assert set(sent) == {kind}
            assert max(len(call.args[0]) for call in verify.call_args_list) >= 2 * 3


def test_beams_run_as_steps_on_a_hybrid_with_drafts(tmp_path):
    twin = saved(tmp_path, "lfm2", **CONVOLUTIONS)
    with engine_for(tmp_path, "auto", speculative_config=NGRAMS, **UNCACHED) as engine:
        found, sent, _ = engine.search("few", PROMPTS[:2])
        assert_same(found, hits_of(twin, PROMPTS[:2])(TRIES["few"], num_beams=WIDTH))
        assert set(sent) == {wire.BeamStep}


def check_the_pass_does_nothing_in_vain(engine):
    """It writes to no cache, stays within vLLM's graphs, and counts two bytes for a logit."""
    model, impl = engine.model, engine.model.layers[0]._layer.impl
    with patch.object(impl, "do_kv_cache_update", wraps=impl.do_kv_cache_update) as write:
        (whole,) = engine.search("few", PROMPTS[:1])[2]
    assert write.call_count == 1  # For the prompt.

    def dispatch(_, tokens, *__):
        return Mock(cg_mode=CUDAGraphMode.PIECEWISE if tokens < whole else CUDAGraphMode.NONE)

    with patch.object(engine.runner.cudagraph_manager, "dispatch", dispatch):
        model.find_largest_graph()
    passes = engine.search("few", PROMPTS[:1])[2]
    assert max(passes) <= model.graph_nodes == whole - 1 and len(passes) == 2
    runner = SEARCHES.get(engine.runner).runner_for([Prompt("", 0, 1, None)])
    assert budget.rows_of_logits(runner.working_bytes, 151_936, model.logit_bytes) >= 256


def test_a_quantized_model_runs_in_the_worker_and_its_head_is_never_indexed(tmp_path):
    """Its activations are rounded to FP8, and its output layer is stored transposed."""

    class Transposed:
        def apply(self, head, hidden, bias):
            return hidden @ head.weight

    saved(tmp_path, "llama", num_hidden_layers=4)
    with engine_for(tmp_path, dtype="bfloat16") as engine, fp8_inputs(engine.runner.model) as model:
        check_the_pass_does_nothing_in_vain(engine)
        usual = engine.model.noise
        model.lm_head.quant_method = Transposed()
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.T, requires_grad=False)
        check = SelfCheck(engine.worker, SEARCHES.get(engine.runner))
        assert check.check_attention() is None and not engine.model.can_narrow
        assert check._failures == ["the narrow output layer: it is quantized, by Transposed"]
        assert engine.model.noise.logprob > 2 * usual.logprob > 0
        (hits,), sent, _ = engine.search("ids", PROMPTS[2:3], renormalize="catalog")
        assert len(hits) == 6 and len(sent) == 1 and not hits[-1].proven
        packed = MicroBatch.packed

        def one_too_far(batch, shape):
            layout = batch.layout._replace(positions=batch.layout.positions + 1)
            return packed(batch._replace(layout=layout), shape)

        with patch.object(MicroBatch, "packed", one_too_far):
            check = SelfCheck(engine.worker, SEARCHES.get(engine.runner))
            assert "of a row's spread, the limit" in check.check_attention()
