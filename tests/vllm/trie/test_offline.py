"""A real `LLM` in this process."""

import gc
import json

import pytest
import torch
from safetensors.torch import save_file
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams

from gen_plugins import Trie
from gen_plugins.beam.options import SearchOptions
from gen_plugins.kernels import device
from gen_plugins.vllm import search
from gen_plugins.vllm.frontend.beams import Beams
from gen_plugins.vllm.frontend.state import Ask, front_of
from gen_plugins.vllm.worker.processor import TrieProcessor
from tests.oracles import assert_hits, refused
from tests.rig import llm_options
from tests.vllm.trie.world import CITIES, PROMPT

pytestmark = pytest.mark.engine

FIVE = ["red", "green", "blue", "grey", "dark red"]


@pytest.fixture(scope="module")
def llm(world):
    settings = {"gen_plugins": {"tries": world.paths, "route": "device"}}
    # So few blocks that a batch of long answers is preempted.
    options = llm_options(max_model_len=128, num_gpu_blocks_override=6, max_num_seqs=8)
    engine = LLM(
        world.model,
        additional_config=settings,
        enable_lora=True,
        disable_log_stats=False,
        **options,
    )
    yield engine
    engine.llm_engine.engine_core.shutdown()
    del engine
    gc.collect()


def answers(llm, prompts, params=None):
    return [r.outputs[0] for r in llm.generate(prompts, params, use_tqdm=False)]


def test_generate_and_chat_get_the_default_and_leave_the_caller_s_parameters_alone(llm):
    params = SamplingParams(extra_args={"trie": "long"})
    assert answers(llm, PROMPT, params)[0].text == "x" * 18
    assert (params.extra_args, params.max_tokens) == ({"trie": "long"}, 16)
    assert answers(llm, PROMPT)[0].text in CITIES
    (reply,) = llm.chat([{"role": "user", "content": "Where to?"}], use_tqdm=False)
    assert reply.outputs[0].text in CITIES


def test_recycled_slots_and_preemption_in_a_batch_of_several_tries(llm):
    kinds = [
        {"extra_args": {"trie": "long"}},
        {"extra_args": {"trie": "none"}, "max_tokens": 12, "ignore_eos": True},
        {"extra_args": {"trie": "million"}},
        {"extra_args": {"trie_include": CITIES[4:]}},
        {"structured_outputs": StructuredOutputsParams(choice=FIVE)},
    ]
    prompts = [f"{n:02} {PROMPT} and then" for n in range(10)]

    def texts(**route):
        params = [SamplingParams(seed=n, **kinds[n % 5], **route) for n in range(10)]
        return [(answer.text, answer.finish_reason) for answer in answers(llm, prompts, params)]

    on_device = texts()
    assert next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions") > 0
    assert on_device == texts(logprobs=0)
    assert [reason for _, reason in on_device] == ["stop", "length", "stop", "stop", "stop"] * 2


def test_an_answer_that_is_no_item_ends_with_error(llm, monkeypatch):
    monkeypatch.setattr(TrieProcessor, "apply", lambda _, logits, ctx: logits)
    for limit, bias in (3, {}), (None, {256: 100}):
        (answer,) = answers(llm, PROMPT, SamplingParams(max_tokens=limit, logit_bias=bias))
        assert answer.finish_reason == "error"


def test_a_trie_that_does_not_fit_on_the_device_ends_only_its_own_request(llm, monkeypatch):
    def upload(array, target, real=device.upload):
        if len(array) > 1000:
            raise torch.OutOfMemoryError
        return real(array, target)

    monkeypatch.setattr(device, "upload", upload)
    large = {"trie": "million", "trie_include": list(range(2000))}
    found = answers(llm, [PROMPT] * 2, [SamplingParams(extra_args=large), SamplingParams()])
    assert [answer.finish_reason for answer in found] == ["error", "stop"]


def test_five_choices_at_width_four_give_the_best_four(llm, world):
    choice = StructuredOutputsParams(choice=FIVE)
    params = BeamSearchParams(beam_width=4, max_tokens=12, structured_outputs=choice)
    (found,) = llm.beam_search([{"prompt": PROMPT}], params)
    expected = world.expected(Trie.from_strings(FIVE, world.tokenizer), num_beams=4)
    assert [s.text for s in found.sequences] == [PROMPT + hit.items[0] for hit in expected]
    for sequence, hit in zip(found.sequences, expected, strict=True):
        steps = [entry.logprob for step in sequence.logprobs for entry in step.values()]
        assert [sequence.cum_logprob, sum(steps)] == pytest.approx([hit.logprob] * 2, abs=1e-3)
    (found,) = llm.beam_search([{"prompt": PROMPT}], BeamSearchParams(beam_width=2, max_tokens=6))
    assert [s.text[len(PROMPT) :] for s in found.sequences] == world.texts(
        "default", num_beams=2, max_new_tokens=6
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("wide", {"batch_size": 1}),
        ("wide", {"renormalize": True}),
        ("wide", {"do_sample": True, "seed": 3, "temperature": 1.5}),
        ("default", {"max_new_tokens": 7, "length_penalty": 0.0}),
    ],
)
def test_search_equals_transformers(llm, world, name, options):
    prompts = [PROMPT, "Other"]
    for prompt, hits in zip(
        prompts, search(llm, name, prompts, num_beams=3, **options), strict=True
    ):
        expected = world.expected(name, prompt, num_beams=3, **options)
        assert_hits(hits, [(hit.token_ids, hit.logprob, hit.score) for hit in expected], 1e-3)
        assert [hit.items for hit in hits] == [hit.items for hit in expected]


def test_an_adapter_scores_every_step(llm, world, tmp_path):
    torch.manual_seed(0)
    down, up, name = torch.randn(8, 128) / 4, torch.randn(64, 8) / 4, "model.layers.0.mlp.down_proj"
    weights = {f"base_model.model.{name}.lora_{k}.weight": v for k, v in (("A", down), ("B", up))}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    (hits,) = search(
        llm, "wide", PROMPT, num_beams=3, lora_request=LoRARequest("a", 1, str(tmp_path))
    )
    hook = world.twin.get_submodule(name).register_forward_hook(
        lambda _, x, y: y + x[0] @ down.T @ up.T
    )
    expected = world.expected("wide", num_beams=3)
    hook.remove()
    assert_hits(hits, [(hit.token_ids, hit.logprob, hit.score) for hit in expected], 1e-2)
    assert hits[0].logprob != pytest.approx(world.expected("wide", num_beams=3)[0].logprob, abs=0.1)


def test_priority_and_cache_salt_reach_every_step(llm, monkeypatch):
    core, seen = llm.llm_engine.engine_core, []
    add = core.add_request
    monkeypatch.setattr(
        core, "add_request", lambda r: seen.append((r.priority, r.cache_salt)) or add(r)
    )
    params = BeamSearchParams(beam_width=2, max_tokens=3)
    params.extra_args = {"trie": "wide"}
    llm.beam_search([{"prompt": PROMPT, "cache_salt": "ours"}], params, priority=[5])
    assert seen == [(5, "ours")] * 5


def test_every_step_of_an_encoder_decoder_prompt_keeps_the_encoder_s_input(llm):
    front, encoder = front_of(llm.llm_engine), {"type": "token", "prompt_token_ids": [7, 8, 9]}
    decoder = {"type": "token", "prompt_token_ids": [2, 0], "cache_salt": "ours"}
    prompt = {"type": "enc_dec", "encoder_prompt": encoder, "decoder_prompt": decoder}
    beams = Beams(front, front.resolve(Ask({"trie": "long"})), prompt, SearchOptions(num_beams=2))
    for length in range(3):
        ((step, _),) = beams.requests()
        assert step["encoder_prompt"] == encoder
        assert step["decoder_prompt"] == decoder | {
            "prompt_token_ids": [2, 0, *[ord("x") - 33] * length]
        }
        beams.take([([0], [-1.0])])


def test_bad_input_is_refused_and_the_engine_goes_on(llm):
    with refused("Known tries"):
        search(llm, "shoes", PROMPT)
    with refused("must be the name", TypeError):
        answers(llm, PROMPT, SamplingParams(extra_args={"trie": 3}))
    with refused("stop contradicts"):
        answers(llm, [PROMPT] * 2, [SamplingParams(), SamplingParams(stop="a")])
    with refused("not to JSON"):
        json_only = StructuredOutputsParams(json_object=True)
        llm.beam_search([{"prompt": PROMPT}], BeamSearchParams(2, 2, structured_outputs=json_only))
    with refused("has no tries"):
        search(object(), "default", PROMPT)
    assert search(llm, "default", PROMPT, include={"Lyon"})[0][0].items == ["Lyon"]
