"""A real `LLM` in this process."""

import gc
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from vllm import LLM, RequestOutput, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams

from gen_plugins import Trie
from gen_plugins.beam.options import SearchOptions
from gen_plugins.kernels import device
from gen_plugins.kernels.attention import torch_twin
from gen_plugins.serving.requests import TrieRequest
from gen_plugins.vllm import search, wire
from gen_plugins.vllm.frontend.beams import Beams
from gen_plugins.vllm.frontend.front_end import front_end_of
from gen_plugins.vllm.worker import searches as worker_searches
from gen_plugins.vllm.worker.memory import RECIPES
from gen_plugins.vllm.worker.processor import TrieProcessor
from gen_plugins.vllm.worker.tree_model import TreeModel, Way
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
    options |= {
        "max_num_batched_tokens": 48
    }  # So that long prompts and wide passes come in chunks.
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


@pytest.fixture(params=["worker", "steps"])
def route(request, llm, monkeypatch):
    """Runs a test on both routes of a beam search, and checks that it took the one meant."""
    front_end, seen = front_end_of(llm.llm_engine), set()
    monkeypatch.setattr(front_end, "searches_in_worker", request.param == "worker")
    send = wire.send
    monkeypatch.setattr(
        wire, "send", lambda params, ours: seen.add(type(ours)) or send(params, ours)
    )
    yield request.param
    assert seen & {wire.Search, wire.BeamStep} == {
        wire.Search if request.param == "worker" else wire.BeamStep
    }


def runner_of(llm):
    return llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.model_runner


def assert_as_transformers(world, found, trie, prompts, tolerance=1e-3, **options):
    for prompt, hits in zip(prompts, found, strict=True):
        expected = world.expected(trie, prompt, **options)
        assert_hits(hits, [(hit.token_ids, hit.logprob, hit.score) for hit in expected], tolerance)
        assert [hit.items for hit in hits] == [hit.items for hit in expected]


def passes_of(monkeypatch):
    """A list that gets, for each call of the model by a search, how many nodes of each prompt."""
    calls, forward = [], TreeModel._forward

    def counted(model, places, paths):
        calls.append(np.bincount(places.prompts).tolist())
        return forward(model, places, paths)

    monkeypatch.setattr(TreeModel, "_forward", counted)
    return calls


def test_the_served_tries_are_on_the_device_before_any_request(llm):
    served = wire.configured(llm.llm_engine.vllm_config).served
    (processor,) = (
        each for each in runner_of(llm).sampler.logits_processors if type(each) is TrieProcessor
    )
    assert all(device.is_uploaded(RECIPES.get(recipe), torch.device("cpu")) for recipe in served)
    largest = max(
        device.upload_trie(RECIPES.get(each), torch.device("cpu")).nbytes for each in served
    )
    assert len(served) == 4 and processor._tries._room.size == largest


def test_the_rig_schedules_asynchronously_as_a_gpu_does(llm):
    assert type(llm.llm_engine.engine_core.engine_core.scheduler).__name__ == "AsyncScheduler"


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


def test_five_choices_at_width_four_give_the_best_four(llm, world, route):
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
        ("default", {"score_eos": False, "renormalize": "catalog"}),
        ("million", {"renormalize": "catalog", "max_new_tokens": 4}),
    ],
)
def test_search_equals_transformers(llm, world, route, name, options):
    prompts = [PROMPT, "Other " * 15]
    found = search(llm, name, prompts, num_beams=3, **options)
    assert_as_transformers(world, found, name, prompts, num_beams=3, **options)


def test_filters_and_a_seed_for_each_prompt(llm, world, route):
    options = {"num_beams": 2, "do_sample": True, "renormalize": "catalog"}
    ids = {"include": range(0, 20_000, 2), "exclude": range(0, 20_000, 6)}
    trie = world.tries["wide"].filter(**ids)
    for seed, hits in enumerate(search(llm, "wide", [PROMPT] * 2, seed=[0, 1], **ids, **options)):
        assert_as_transformers(world, [hits], trie, [PROMPT], seed=seed, **options)


def test_searches_that_are_ready_together_share_their_passes(llm, world, monkeypatch):
    calls, prompts = passes_of(monkeypatch), ["a", "b", "c"]
    found = search(llm, "million", prompts, num_beams=12, max_new_tokens=4)
    assert_as_transformers(world, found, "million", prompts, num_beams=12, max_new_tokens=4)
    assert calls == [[12, 12, 12]] * 3
    calls.clear()
    search(llm, "default", "a")
    assert len(calls) == 1  # It looks ahead to the end of every city.


def test_searches_run_in_waves_that_fit_and_one_that_does_not_takes_steps(llm, world, monkeypatch):
    calls = passes_of(monkeypatch)
    monkeypatch.setattr(wire.SEARCHES.get(runner_of(llm)), "slots", 9)
    for width, expected in (2, [[2, 2]] * 2 + [[2]] * 2), (7, []):
        calls.clear()
        found = search(llm, "wide", ["a", "b", "c"], num_beams=width)
        assert_as_transformers(world, found, "wide", "abc", num_beams=width)
        assert calls == expected


def test_a_worker_without_the_trie_leaves_the_search_to_steps(llm, world, monkeypatch):
    calls = passes_of(monkeypatch)
    monkeypatch.setattr(worker_searches, "RECIPES", None)
    assert_as_transformers(world, search(llm, "wide", "a", num_beams=2), "wide", "a", num_beams=2)
    assert not calls


def test_a_search_never_writes_to_vllm_s_cache(llm, monkeypatch):
    run, layers = (
        worker_searches.Searches.run,
        runner_of(llm).compilation_config.static_forward_context,
    )
    unchanged = []

    def watched(searches, ready):
        before = [layer.kv_cache.clone() for layer in layers.values()]
        results = run(searches, ready)
        unchanged.extend(map(torch.equal, before, (layer.kv_cache for layer in layers.values())))
        return results

    monkeypatch.setattr(worker_searches.Searches, "run", watched)
    search(llm, "million", PROMPT, num_beams=64)
    assert unchanged == [True, True]


def run_together(llm, requests):
    """`(prompt, params)` as the engine's own requests, so that searches mix with others."""
    prompts, params = zip(*requests, strict=True)
    return llm._render_and_run_requests(iter(prompts), list(params), RequestOutput, use_tqdm=False)


def beams_for(llm, name, text, **options):
    front_end, (prompt,) = front_end_of(llm.llm_engine), llm._preprocess_cmpl([text])
    constrained = wire.Constrained(front_end.resolver.resolve(TrieRequest(name)))
    return Beams(front_end, constrained, prompt, SearchOptions(**options))


def test_searches_amid_preempted_traffic_change_nothing_and_are_not_changed(llm, world):
    def preemptions():
        return next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")

    free = SamplingParams(seed=1, max_tokens=12, ignore_eos=True, extra_args={"trie": "none"})
    others = [(prompt, free) for prompt in llm._preprocess_cmpl([f"{n} " * 14 for n in range(4)])]
    alone = [output.outputs[0].token_ids for output in run_together(llm, others)]
    prompts = [f"{n} {PROMPT}" * 4 for n in range(4)]
    options = [
        {},
        {"renormalize": True},
        {"renormalize": "catalog"},
        {"do_sample": True, "seed": 1},
    ]
    searches = [
        beams_for(llm, "million", p, num_beams=5, **o)
        for p, o in zip(prompts, options, strict=True)
    ]
    before = preemptions()
    outputs = run_together(llm, [*others, *(beams.requests()[0] for beams in searches)])
    assert preemptions() > before
    assert [output.outputs[0].token_ids for output in outputs[:4]] == alone
    for beams, output, prompt, own in zip(searches, outputs[4:], prompts, options, strict=True):
        beams.advance([output])
        hits = [finish.hit for finish in beams.finishes]
        assert_as_transformers(world, [hits], "million", [prompt], num_beams=5, **own)


def test_searches_with_options_of_their_own_share_a_pass(llm, world, monkeypatch):
    calls = passes_of(monkeypatch)
    options = [{"renormalize": True}, {"renormalize": "catalog"}, {"do_sample": True, "seed": 1}]
    searches = [beams_for(llm, "wide", "a", num_beams=2 + n, **o) for n, o in enumerate(options)]
    outputs = run_together(llm, [beams.requests()[0] for beams in searches])
    assert calls == [[2, 3, 3], [2, 3, 4]]
    for n, (beams, output) in enumerate(zip(searches, outputs, strict=True)):
        beams.advance([output])
        hits = [finish.hit for finish in beams.finishes]
        assert_as_transformers(world, [hits], "wide", "a", num_beams=2 + n, **options[n])


@pytest.mark.parametrize(("fault", "message"), [("raises", "MemoryError: Full"), ("NaN", "NaN")])
def test_a_search_that_fails_ends_alone(llm, world, monkeypatch, fault, message):
    def attend(queries, layer, tree, out):
        torch_twin.attend(queries, layer, tree, out)
        for span in (span for span in tree.spans if span.end == len("cursed")):
            if fault == "raises":
                raise MemoryError("Full")
            out[span.first_row] = torch.nan

    monkeypatch.setattr(wire.SEARCHES.get(runner_of(llm)), "way", Way(attend, True))
    good, bad = searches = [beams_for(llm, "wide", text, num_beams=2) for text in ("a", "cursed")]
    outputs = run_together(llm, [beams.requests()[0] for beams in searches])
    with refused(message, RuntimeError):
        bad.advance(outputs[1:])
    good.advance(outputs[:1])
    assert_as_transformers(world, [[each.hit for each in good.finishes]], "wide", "a", num_beams=2)


@pytest.mark.parametrize("narrow", [False, "catalog"])
def test_an_adapter_scores_every_step_beside_the_base_model(llm, world, route, narrow):
    (folder := world.folder / "adapter").mkdir(exist_ok=True)
    torch.manual_seed(0)
    down, up, name = torch.randn(8, 128) / 4, torch.randn(64, 8) / 4, "model.layers.0.mlp.down_proj"
    weights = {f"base_model.model.{name}.lora_{k}.weight": v for k, v in (("A", down), ("B", up))}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    loras, options = (
        [LoRARequest("a", 1, str(folder)), None],
        {"num_beams": 12 if route == "worker" else 2, "renormalize": narrow},
    )
    adapted, base = search(llm, "wide", [PROMPT] * 2, lora_request=loras, **options)
    hook = world.twin.get_submodule(name).register_forward_hook(
        lambda _, x, y: y + x[0] @ down.T @ up.T
    )
    try:
        assert_as_transformers(world, [adapted], "wide", [PROMPT], 1e-2, **options)
    finally:
        hook.remove()
    assert_as_transformers(world, [base], "wide", [PROMPT], **options)
    assert adapted[0].logprob != pytest.approx(base[0].logprob, abs=0.1)


def test_priority_and_cache_salt_reach_every_step(llm, monkeypatch, route):
    core, seen = llm.llm_engine.engine_core, []
    add = core.add_request
    monkeypatch.setattr(
        core, "add_request", lambda r: seen.append((r.priority, r.cache_salt)) or add(r)
    )
    params = BeamSearchParams(beam_width=2, max_tokens=3)
    params.extra_args = {"trie": "wide"}
    llm.beam_search([{"prompt": PROMPT, "cache_salt": "ours"}], params, priority=[5])
    assert seen == [(5, "ours")] * (1 if route == "worker" else 5)


def test_every_step_of_an_encoder_decoder_prompt_keeps_the_encoder_s_input(llm, monkeypatch):
    front, encoder = front_end_of(llm.llm_engine), {"type": "token", "prompt_token_ids": [7, 8, 9]}
    decoder = {"type": "token", "prompt_token_ids": [2, 0], "cache_salt": "ours"}
    prompt = {"type": "enc_dec", "encoder_prompt": encoder, "decoder_prompt": decoder}
    monkeypatch.setattr(front, "searches_in_worker", False)
    beams = Beams(
        front,
        wire.Constrained(front.resolver.resolve(TrieRequest("long"))),
        prompt,
        SearchOptions(num_beams=2),
    )
    for length in range(3):
        ((step, _),) = beams.requests()
        assert step["encoder_prompt"] == encoder
        assert step["decoder_prompt"] == decoder | {
            "prompt_token_ids": [2, 0, *[ord("x") - 33] * length]
        }
        beams._steps.take([([0], [-1.0])])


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
    with pytest.warns(UserWarning, match="no item fits"):
        assert search(llm, "long", PROMPT, max_new_tokens=3) == [[]]
    with refused("has no tries"):
        search(object(), "default", PROMPT)
    assert search(llm, "default", PROMPT, include={"Lyon"})[0][0].items == ["Lyon"]
