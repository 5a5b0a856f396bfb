"""A real `LLM` in this process."""

import gc
import json
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from vllm import LLM, RequestOutput, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.lora.ops.triton_ops.lora_kernel_metadata import LoRAKernelMeta
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.attention import Attention
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams
from vllm.utils import gpu_sync_debug
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

from benchmarks.waits import as_on_cuda, noting_waits
from gen_plugins import Trie
from gen_plugins.kernels import device
from gen_plugins.kernels.attention import torch_twin
from gen_plugins.trie import bonuses
from gen_plugins.vllm import score, search, wire
from gen_plugins.vllm.catalogs.snapshots import Snapshot
from gen_plugins.vllm.frontend.front_end import front_end_of
from gen_plugins.vllm.frontend.job import advance
from gen_plugins.vllm.wire import SEARCHES
from gen_plugins.vllm.worker import layers, self_check
from gen_plugins.vllm.worker import searches as worker_searches
from gen_plugins.vllm.worker.adapters import Adapters
from gen_plugins.vllm.worker.device_tries import RECIPES, DeviceTries
from gen_plugins.vllm.worker.processor import TrieProcessor
from gen_plugins.vllm.worker.tree_model import TreeModel
from tests.hf.models import Subject
from tests.oracles import assert_hits, prefixes, refused
from tests.rig import llm_options
from tests.runtime.scenarios import SCENARIOS, Engine
from tests.vllm.trie.world import CITIES, PROMPT, prompt_search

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
    if request.param == "steps":
        monkeypatch.setattr(front_end, "why_steps", "a test")
    send = wire.send
    monkeypatch.setattr(
        wire, "send", lambda params, ours: seen.add(type(ours)) or send(params, ours)
    )
    yield request.param
    assert bool(seen & {wire.Search, wire.Score}) == (request.param == "worker")
    assert (wire.BeamStep in seen) == (request.param == "steps")


def runner_of(llm):
    return llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.model_runner


def assert_as_transformers(world, found, trie, prompts, tolerance=1e-3, **options):
    for prompt, hits in zip(prompts, found, strict=True):
        expected = world.expected(trie, prompt, **options)
        assert_hits(hits, [(hit.token_ids, hit.logprob, hit.score) for hit in expected], tolerance)
        assert [hit.items for hit in hits] == [hit.items for hit in expected]


def passes_of(monkeypatch):
    """A list that gets, for each call of the model by a search, how many nodes of each prompt."""
    calls, hidden = [], TreeModel.hidden

    def counted(model, batch, *rest):
        calls.append(np.bincount(batch.nodes.prompts).tolist())
        return hidden(model, batch, *rest)

    monkeypatch.setattr(TreeModel, "hidden", counted)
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
    assert len(served) == 5 and processor._tries._room.size == largest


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


@pytest.mark.parametrize(
    "rules", [{}, {"exclude": ["paris"]}, {"include": ["york", "paris", "tx"]}]
)
@pytest.mark.parametrize("options", [{}, {"exact": True}])
def test_marks_end_an_item_and_an_id_is_listed_once(llm, world, route, rules, options):
    """Exclusions lie over the served trie, and a short `include` makes a new one."""
    (hits,) = search(llm, "aliases", "a", num_beams=3, **rules, **options)
    trie = world.tries["aliases"].filter(**rules)
    assert_as_transformers(world, [hits], trie, "a", num_beams=3, **options)
    assert len({item for hit in hits for item in hit.items}) == len(hits) == 3
    by_eos = world.scores("aliases", "a", items=["tx"], score_eos=True)
    assert (
        score(llm, "aliases", "a", items=["tx"])
        == world.scores("aliases", "a", items=["tx"])
        != by_eos
    )


def test_beams_end_with_eos_and_never_with_a_mark_and_take_no_unset_penalty(llm, world):
    def beams(name, penalty=1.0, **extra):
        params = BeamSearchParams(beam_width=6, max_tokens=30, length_penalty=penalty)
        params.extra_args = {"trie": name, **extra}
        return [s.tokens[1:] for s in llm.beam_search([{"prompt": "a"}], params)[0].sequences]

    def expected(name, **options):
        hits = world.expected(name, "a", num_beams=6, **options)
        return [[*hit.token_ids, world.tokenizer.eos_token_id] for hit in hits]

    assert beams("wide") == expected("wide")
    assert beams("default") == (plain := expected("default"))
    assert beams("default", 2.0) == expected("default", length_penalty=2.0) != plain
    assert beams("default", length_penalty=1.0) == expected("default", length_penalty=1.0) != plain


def test_a_prompt_that_leaves_no_room_for_the_longest_item_needs_a_limit_of_its_own(llm):
    prompt = "x" * 122  # It leaves 6 tokens.
    for options in {}, {"exact": True}, {"max_new_tokens": 7}:
        with refused("the longest item may need .* leaves room for 6 .* Lower max_new_tokens"):
            search(llm, "default", prompt, **options)
    assert len(search(llm, "default", prompt, max_new_tokens=6)[0]) == 4


def test_a_pattern_gets_the_rest_of_the_context_and_a_span_may_open_in_the_prompt(llm):
    listed = {"trie_include": CITIES[:3], "trie_min_items": 3}
    spans = {"trie_include": ["Nice"], "trie_start": "[", "trie_end": "]"}
    params = [SamplingParams(extra_args=listed), SamplingParams(max_tokens=5, extra_args=spans)]
    whole, span = answers(llm, ["a", "Go to ["], params)
    assert (sorted(whole.text.split(", ")), span.text) == (sorted(CITIES[:3]), "Nice]")


def test_filters_and_a_seed_for_each_prompt(llm, world, route):
    options = {"num_beams": 2, "do_sample": True, "renormalize": "catalog"}
    ids = {"include": range(0, 20_000, 2), "exclude": range(0, 20_000, 6)}
    trie = world.tries["wide"].filter(**ids)
    for seed, hits in enumerate(search(llm, "wide", [PROMPT] * 2, seed=[0, 1], **ids, **options)):
        assert_as_transformers(world, [hits], trie, [PROMPT], seed=seed, **options)


def test_each_prompt_has_its_own_rules(llm, world):
    rules = {
        "include": [None, np.array(CITIES[:4]), None, set(CITIES[1:])],
        "exclude": (["Lyon", "Nice"], [], None, iter(["Lille"])),
        "where": [None, {"size": {"$gt": 4}}, None, {"size": {"$lt": 6}}],
    }
    found = search(llm, "default", list("abcd"), max_new_tokens=6, **rules)
    kept = ["Paris", "Lille"], ["Paris", "Lille"], ["Paris", "Lyon", "Lille", "Nice"], CITIES[2::2]
    for prompt, hits, own in zip("abcd", found, kept, strict=True):
        trie = world.tries["default"].filter(include=own)
        assert_as_transformers(world, [hits], trie, [prompt], max_new_tokens=6)


def test_one_boost_is_worked_out_and_sent_once_for_all_prompts(llm, world, monkeypatch):
    sizes, send = [], wire._encoded
    monkeypatch.setattr(
        wire, "_encoded", lambda ours: sizes.append(len(data := send(ours))) or data
    )
    options = {"num_beams": 2, "boost": {n: n % 7 for n in range(5000)}}
    prompts, seen = ["a", "bb", "ccc"], [None, [6, 13], [20]]
    with patch.object(bonuses, "_along", wraps=bonuses._along) as made:
        found = search(llm, "wide", prompts, exclude=seen, **options)
    assert sum(len(call.args[1]) > 2 for call in made.call_args_list) == 1
    assert len(sizes) >= 3 and max(sizes) < 1500
    for prompt, hits, own in zip(prompts, found, seen, strict=True):
        trie = world.tries["wide"].filter(exclude=own)
        assert_as_transformers(world, [hits], trie, [prompt], **options)


def test_a_bad_rule_names_its_prompt(llm):
    for rules, cause in (
        ({"exclude": [["Lyon"]]}, "1 lists of exclude for 2 prompts"),
        ({"where": [None] * 3}, "3 filters in where for 2 prompts"),
        ({"exclude": [None, CITIES]}, "prompt 1: the filter leaves no item"),
        ({"include": [["Lyon"], ["Oslo"]], "strict": True}, "prompt 1: include: .* 'Oslo'"),
    ):
        with refused(cause):
            search(llm, "default", ["a", "b"], **rules)
    with refused(r"include\[1\] must be a list", TypeError):
        search(llm, "default", ["a", "b"], include=[["Lyon"], "Nice"])


def test_chats_are_rendered_as_llm_chat_renders_them(llm, world):
    chat = [{"role": "user", "content": "Hi"}]
    thinking = {"messages": chat, "chat_template_kwargs": {"enable_thinking": True}}
    found = search(llm, "wide", [chat, "a", {"messages": chat}, thinking], num_beams=2)
    prompts = [chat, "a", chat, "user: Hi\nassistant:<think>", chat]
    found += search(llm, "wide", chat, num_beams=2)
    assert_as_transformers(world, found, "wide", prompts, num_beams=2)
    with refused("a chat prompt cannot have 'prompt'"):
        search(llm, "wide", {"messages": chat, "prompt": "a"})


@pytest.mark.parametrize(
    "options", [{}, {"renormalize": True}, {"renormalize": "catalog", "score_eos": False}]
)
def test_score_equals_transformers(llm, world, route, options):
    lists = [[9000, 5, 9000, 3], [], [7]]
    found = score(llm, "wide", list("abc"), items=lists, **options)
    assert found == world.scores("wide", "abc", items=lists, **options)


def test_score_adds_up_an_id_s_sequences_and_takes_texts(llm, world, monkeypatch):
    texts, calls = ["no", "not", " né", "no"], passes_of(monkeypatch)
    trie = Trie.from_strings(texts, world.tokenizer, item_ids=range(4))
    for options in {}, {"score_eos": False, "renormalize": True}:
        found = score(llm, None, ["a", "b"], choices=[texts, texts], **options)
        assert found == world.scores(trie, "ab", **options)
    assert calls[0] == [7, 7]
    assert score(llm, "default", PROMPT) == world.scores("default", [PROMPT])
    store, synonyms = front_end_of(llm.llm_engine).store, {"item_ids": ["x", "y", "x"]}
    trie = Trie.from_strings(texts[:3], world.tokenizer, **synonyms)
    monkeypatch.setitem(store.current, "labels", Snapshot.take(trie))
    assert score(llm, "labels", "a") == world.scores(trie, "a")


def test_a_large_score_keeps_within_search_tokens_and_the_worker_s_memory(llm, world, monkeypatch):
    front_end, calls = front_end_of(llm.llm_engine), passes_of(monkeypatch)
    items = list(range(24_000, 0, -400))
    expected = world.scores("wide", "a", items=items, score_eos=True)
    nodes = len(
        prefixes([tokens for _, tokens in world.tries["wide"].filter(include=items).items()])
    )
    assert score(llm, "wide", "a", items=items, score_eos=True) == expected
    assert sum(map(sum, calls)) == nodes - 1
    searches = SEARCHES.get(runner_of(llm))
    for owner, name, value in (
        (front_end, "settings", replace(front_end.settings, search_tokens=20)),
        (searches, "slots", 20),
    ):
        calls.clear()
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert score(llm, "wide", "a", items=items, score_eos=True) == expected
        assert max(map(sum, calls)) <= 20 and nodes <= sum(map(sum, calls)) < nodes + len(calls)


def test_a_bad_score_is_refused(llm):
    for trie, options, cause in (
        ("million", {}, "may have 100,000 candidates, not 1,000,000"),
        ("default", {"items": [["Lyon"], ["Oslo"]]}, r"items\[1\]: the trie has no item 'Oslo'"),
        ("default", {"choices": ["a"]}, "take no trie and no items"),
        (None, {"items": ["Lyon"]}, "trie must be the name of a trie"),
        (None, {"choices": ["x" * 127]}, "128 tokens, and the prompt leaves room for 127"),
    ):
        with refused(cause):
            score(llm, trie, ["a", "b"], **options)


def test_a_greedy_thought_and_its_search_equal_those_of_transformers(llm, world, route):
    think = {"n": 2, "max_tokens": 3, "temperature": 0, "until": "</think>", "then": "So"}
    (hits,) = search(llm, "wide", PROMPT, num_beams=2, think=think)
    think |= {name: world.tokenizer.encode(think[name]) for name in ("until", "then")}
    assert_as_transformers(world, [hits], "wide", [PROMPT], num_beams=2, think=think)
    assert hits[0].thought_ids == world.expected("wide", think=think)[0].thought_ids
    assert world.tokenizer.decode(hits[0].thought_ids[3:]) == "</think>So"


def test_the_searches_after_sampled_thoughts_are_merged(llm, world):
    def cached():
        return next(m.value for m in llm.get_metrics() if m.name == "vllm:prefix_cache_hits")

    think, prompt = {"n": 3, "max_tokens": 2, "until": "</think>"}, "Thinking about it " * 2
    before, (hits,) = cached(), search(llm, "default", prompt, think=think, seed=0)
    assert cached() - before >= 3 * 32
    thoughts = {world.tokenizer.decode(hit.thought_ids) for hit in hits}
    after = {
        t: {h.items[0]: h.score for h in world.expected("default", prompt + t)} for t in thoughts
    }
    assert len(thoughts) > 1 and len(hits) == len(CITIES)
    for hit in hits:
        own = after[world.tokenizer.decode(hit.thought_ids)][hit.items[0]]
        best = max(scores[hit.items[0]] for scores in after.values())
        assert hit.score == pytest.approx(own, abs=1e-3) and own == best
    (again,) = search(llm, "default", prompt, think=think, seed=0)
    assert [hit.thought_ids for hit in again] == [hit.thought_ids for hit in hits]
    with refused("may need 124 tokens, and the prompt leaves room for 92"):
        search(llm, "default", prompt, think=think | {"max_tokens": 100})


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
    monkeypatch.setattr(SEARCHES.get(runner_of(llm)), "slots", 9)
    for width, expected in (2, [[2, 2]] * 2 + [[2]] * 2), (7, []):
        calls.clear()
        found = search(llm, "wide", ["a", "b", "c"], num_beams=width, score_eos=True)
        assert_as_transformers(world, found, "wide", "abc", num_beams=width, score_eos=True)
        assert calls == expected


def test_a_worker_without_the_trie_leaves_the_search_to_steps(llm, world, monkeypatch):
    calls = passes_of(monkeypatch)
    monkeypatch.setattr(RECIPES, "get", None)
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


def started(llm, name, text, **options):
    """A search's job, and its first request, to run among others."""
    (prompt,) = llm._preprocess_cmpl([text])
    job = prompt_search(front_end_of(llm.llm_engine), name, prompt, **options).run()
    (ask,) = next(job)
    return job, (ask.engine_prompt(), ask.params())


def hits_after(job, output):
    return advance(job, [output])[1].hits()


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
        started(llm, "million", p, num_beams=5, **o) for p, o in zip(prompts, options, strict=True)
    ]
    before = preemptions()
    outputs = run_together(llm, [*others, *(request for _, request in searches)])
    assert preemptions() > before
    assert [output.outputs[0].token_ids for output in outputs[:4]] == alone
    for (job, _), output, prompt, own in zip(searches, outputs[4:], prompts, options, strict=True):
        hits = hits_after(job, output)
        assert_as_transformers(world, [hits], "million", [prompt], num_beams=5, **own)


def test_searches_with_options_of_their_own_share_a_pass(llm, world, monkeypatch):
    calls = passes_of(monkeypatch)
    options = [{"renormalize": True}, {"renormalize": "catalog"}, {"do_sample": True, "seed": 1}]
    searches = [started(llm, "wide", "a", num_beams=2 + n, **o) for n, o in enumerate(options)]
    outputs = run_together(llm, [request for _, request in searches])
    assert calls == [[2, 3, 3]]
    for n, ((job, _), output) in enumerate(zip(searches, outputs, strict=True)):
        hits = hits_after(job, output)
        assert_as_transformers(world, [hits], "wide", "a", num_beams=2 + n, **options[n])


@pytest.mark.parametrize(("fault", "message"), [("raises", "MemoryError: Full"), ("NaN", "NaN")])
def test_a_search_that_fails_ends_alone(llm, world, monkeypatch, fault, message):
    def attend(queries, layer, tree, out):
        torch_twin.attend(queries, layer, tree, out)
        for span in (span for span in tree.spans if span.end == len("cursed")):
            if fault == "raises":
                raise MemoryError("Full")
            out[span.first_row] = torch.nan

    monkeypatch.setattr(SEARCHES.get(runner_of(llm)).model, "attend", attend)
    (good, _), (bad, _) = searches = [
        started(llm, "wide", text, num_beams=2) for text in ("a", "cursed")
    ]
    outputs = run_together(llm, [request for _, request in searches])
    with refused(message, RuntimeError):
        hits_after(bad, outputs[1])
    assert_as_transformers(world, [hits_after(good, outputs[0])], "wide", "a", num_beams=2)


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
    assert seen == [(5, "ours")] * (1 if route == "worker" else 3)


def test_every_step_of_an_encoder_decoder_prompt_keeps_the_encoder_s_input(llm, monkeypatch):
    front, encoder = front_end_of(llm.llm_engine), {"type": "token", "prompt_token_ids": [7, 8, 9]}
    decoder = {"type": "token", "prompt_token_ids": [2, 0], "cache_salt": "ours"}
    prompt = {"type": "enc_dec", "encoder_prompt": encoder, "decoder_prompt": decoder}
    monkeypatch.setattr(front, "why_steps", "a test")
    job, outputs = prompt_search(front, "long", prompt, num_beams=2).run(), None
    table = SimpleNamespace(token_ids=[wire.ANSWERED, 0], logprobs=[0.0, -1.0])
    for length in range(3):
        (step,) = (ask.engine_prompt() for ask in job.send(outputs))
        assert step["encoder_prompt"] == encoder
        assert step["decoder_prompt"] == decoder | {
            "prompt_token_ids": [2, 0, *[ord("x") - 33] * length]
        }
        outputs = [
            SimpleNamespace(outputs=[SimpleNamespace(finish_reason="length", logprobs=table)])
        ]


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


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_runtime_s_scenario(llm, world, scenario):
    def run(prompts, keeps, work):
        stock, results = worker_searches.Searches.run, []

        def instead(searches, ready):
            with searches.working():
                results.append(work(searches.runner_for([prompt for prompt, _ in ready], keeps)))
            return stock(searches, ready)

        with patch.object(worker_searches.Searches, "run", instead):
            search(llm, "long", [{"prompt_token_ids": ids} for ids in prompts], num_beams=1)
        (result,) = results
        return result

    scenario(Engine(Subject(world.twin, [world.tokenizer.eos_token_id], None), run))


@pytest.mark.parametrize(
    "options", [{"exact": True}, {"exact": True, "length_penalty": 0.0}, {"beam_widths": [1, 3]}]
)
def test_exact_searches_and_widths_by_level_equal_transformers(llm, world, route, options):
    ids, options = range(0, 24_000, 1000), options | {"num_beams": 2}
    found = search(llm, "wide", PROMPT, include=ids, **options)
    trie = world.tries["wide"].filter(include=ids)
    assert_as_transformers(world, found, trie, [PROMPT], **options)
    expected = world.expected(trie, **options)
    assert [hit.proven for hit in found[0]] == [hit.proven for hit in expected]
    np.testing.assert_allclose(found[0][0].token_logprobs, expected[0].token_logprobs, atol=1e-3)


def test_max_nodes_counts_against_the_worker_s_memory_and_warns_when_it_is_spent(llm, monkeypatch):
    calls = passes_of(monkeypatch)
    with pytest.warns(UserWarning, match="max_nodes ended the exact search of 1 of 1"):
        (hits,) = search(llm, "million", "a", num_beams=2, exact=True, max_nodes=20)
    assert sum(map(sum, calls)) == 20 and not any(hit.proven for hit in hits)
    front_end = front_end_of(llm.llm_engine)
    monkeypatch.setattr(front_end, "settings", replace(front_end.settings, beams="worker"))
    monkeypatch.setattr(SEARCHES.get(runner_of(llm)), "slots", 19)
    with refused("may run 20 tokens, and search_memory holds 19"):
        search(llm, "million", "a", num_beams=2, exact=True, max_nodes=20)


def test_the_widest_search_runs_in_the_worker_or_names_the_setting_to_raise(
    llm, world, monkeypatch
):
    options = {"num_beams": 8192, "max_new_tokens": 2}
    (hits,), expected = search(llm, "wide", "a", **options), world.expected("wide", "a", **options)
    np.testing.assert_allclose([h.score for h in hits], [h.score for h in expected], atol=1e-3)
    monkeypatch.setattr(SEARCHES.get(runner_of(llm)), "slots", 8000)
    with refused("must run in the worker, but .* search_memory holds 8,000"):
        search(llm, "wide", "a", num_beams=8192, score_eos=True)


def test_search_options_among_the_extra_arguments_are_honoured_or_refused(llm, world):
    def beams(**extra):
        params = BeamSearchParams(beam_width=3, max_tokens=3)
        params.extra_args = {"trie": "wide", **extra}
        return llm.beam_search([{"prompt": PROMPT}], params)[0].sequences

    for options in {"renormalize": True}, {"score_eos": False, "boost": {5: 99}}:
        expected = [hit.logprob for hit in world.expected("wide", num_beams=3, **options)]
        assert [s.cum_logprob for s in beams(**options)] == pytest.approx(expected, abs=1e-3)
    with refused("use trie_exclude"):
        beams(exclude=[1])
    with refused("renormalize is an option of a beam search, and this request samples"):
        answers(llm, PROMPT, SamplingParams(extra_args={"renormalize": True}))


def test_ctrl_c_aborts_the_search_s_requests(llm, world, monkeypatch):
    step = llm.llm_engine.step

    def interrupted():
        step()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm.llm_engine, "step", interrupted)
        search(llm, "wide", [PROMPT * 5] * 3)
    assert_as_transformers(world, search(llm, "wide", "a", num_beams=2), "wide", "a", num_beams=2)


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_frees_our_reserves_and_a_search_works_after_it(llm, world, level, monkeypatch):
    searches, calls = SEARCHES.get(runner_of(llm)), passes_of(monkeypatch)

    def held():
        slots = {layer._nodes.slots for layer in searches.model.layers}
        return (
            slots,
            searches._working._held is not None,
            DeviceTries.used_by(runner_of(llm).vllm_config)._room._held is not None,
        )

    llm.sleep(level)
    llm.wake_up(["weights"])
    assert held() == ({0}, False, False)
    llm.wake_up(["kv_cache"])
    assert held() == ({searches.slots}, True, True)
    assert_as_transformers(world, search(llm, "wide", "a", num_beams=2), "wide", "a", num_beams=2)
    assert calls


def test_a_search_sees_new_weights_in_its_narrow_output_layer_too(llm, world):
    def load(factor):
        world.twin.lm_head.weight.data.mul_(factor)
        weights = [("lm_head.weight", world.twin.lm_head.weight.data)]
        llm.apply_model(lambda model: model.load_weights(weights) and None)
        options = {"num_beams": 3, "renormalize": "catalog"}
        found = search(llm, "million", PROMPT, **options)
        assert_as_transformers(world, found, "million", [PROMPT], **options)
        return found

    assert load(-1) != load(-1)


@pytest.mark.parametrize("options", [{}, {"renormalize": True}, {"do_sample": True}])
def test_a_pass_waits_for_the_device_once_and_marks_that_wait(llm, monkeypatch, options):
    monkeypatch.setattr(gpu_sync_debug, "_SYNC_CHECK_MODE", "error")
    run, marks, calls = worker_searches.Searches.run, [], passes_of(monkeypatch)

    def watched(searches, ready):
        with as_on_cuda(), noting_waits(lambda _: marks.append(gpu_sync_debug._allow_depth.get())):
            return run(searches, ready)

    # On a CPU, vLLM's own LoRA code reads its rows' adapters at every step.
    monkeypatch.setattr(Adapters, "use", lambda *_: None)
    for name in "add_lora_linear", "add_lora_embedding", "add_lora_logits":
        monkeypatch.setattr(PunicaWrapperCPU, name, lambda _, y, *__, **___: None)
    monkeypatch.setattr(worker_searches.Searches, "run", watched)
    search(llm, "million", "a", num_beams=12, **options)
    assert marks == [1] * (1 + len(calls))


def test_the_rows_of_adapters_are_sorted_on_the_host(llm, monkeypatch):
    """On a GPU, vLLM's wrapper hands this function a tensor on the device, and so waits for it."""
    runner, meta = runner_of(llm), LoRAKernelMeta.make(2, 8, "cpu")
    monkeypatch.setattr(runner.lora_manager._adapter_manager, "lora_index_to_id", [None, 7])
    monkeypatch.setattr(runner.lora_state, "lora_ids", np.array([7, 0]))
    unreadable = torch.empty(3, dtype=torch.long, device="meta")
    monkeypatch.setattr(runner, "_set_active_loras", lambda *_: meta.prepare_tensors(unreadable))
    Adapters(runner, ["a", "b"], np.arange(2)).use(np.array([0, 0, 1]))
    assert meta.token_lora_mapping[:3].tolist() == [1, 1, -1]
    assert meta.num_tokens_per_lora[:2].tolist() == [1, 2]


def test_the_self_check_waits_for_the_device_before_each_step(llm, monkeypatch):
    worker = llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker
    events, execute = [], worker.execute_model
    monkeypatch.setattr(self_check, "wait_for", lambda _: events.append("wait"))
    monkeypatch.setattr(
        worker, "execute_model", lambda step: events.append("step") or execute(step)
    )
    llm.reset_prefix_cache()  # It writes to blocks that it takes to be free.
    assert self_check.SelfCheck(worker, SEARCHES.get(runner_of(llm))).check_attention() is None
    assert len(events) > 10 and events == ["wait", "step"] * (len(events) // 2)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"chunk_lookback": -1, "logits_soft_cap": 0, "attn_type": "decoder"}, None),
        ({"chunk_lookback": 1}, "a layer uses the setting chunk_lookback"),
        ({"alibi_slopes": [1.0, 2.0]}, "a layer uses the setting alibi_slopes"),
        ({"logits_soft_cap": 5.0, "mm_prefix_clamp_sliding_window": True}, None),
        ({"use_alibi_sqrt": True}, "a layer uses the setting use_alibi_sqrt"),
    ],
)
def test_an_attention_setting_off_its_default_rules_the_worker_out(
    llm, monkeypatch, settings, reason
):
    config = runner_of(llm).vllm_config
    monkeypatch.setattr(config.compilation_config, "static_forward_context", {})
    with set_current_vllm_config(config):
        Attention(
            2, 32, 1.0, prefix="layers.0.attn", attn_backend=TritonAttentionBackend, **settings
        )
    assert layers.unsupported_layer(runner_of(llm)) == reason
