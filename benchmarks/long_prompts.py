"""The tree search in transformers on the real workload: long prompts, wide beams, long items."""

import os
from unittest.mock import patch

import torch
import transformers

from benchmarks import workloads
from benchmarks.search import contenders
from benchmarks.timing import Table, Target, duration, peak_memory, race, show
from benchmarks.waits import waits_by_pass
from benchmarks.workloads import LEVELS, TOKENIZER, WIDE_VOCABULARY, prompt, semantic_ids
from gen_plugins import Trie
from gen_plugins.hf import search
from gen_plugins.runtime import budget

PROMPT_TOKENS, BEAMS = 1024, 128
ONE_PASS, TREE, PLAIN = "One pass over as many tokens", "`search`", "`search` on the plain path"


def smollm():
    return transformers.AutoModelForCausalLM.from_pretrained(TOKENIZER, dtype=torch.float32)


def small_body(vocab_size):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=vocab_size, num_attention_heads=4, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def without(fast_path, function):
    return patch.dict(os.environ, GEN_PLUGINS_DISABLE=fast_path)(lambda: function())


def items(found):
    return [[hit.token_ids for hit in hits] for hits in found]


def count_passes(model, function):
    calls = []
    hook = model.register_forward_pre_hook(lambda *_: calls.append(None))
    function()
    hook.remove()
    return len(calls)


def long_prompt_ways(model, trie, prompt_tokens=PROMPT_TOKENS, beams=BEAMS):
    nodes = beams * (LEVELS - 1)
    ids = torch.tensor([prompt(prompt_tokens + nodes)], device=model.device)

    def ours():
        return items(search(model, trie, ids[:, :-nodes], num_beams=beams, max_new_tokens=LEVELS))

    @torch.no_grad()
    def one_pass():
        model(ids, logits_to_keep=nodes + 1, use_cache=False)

    return {ONE_PASS: one_pass, TREE: ours, PLAIN: without("tree", ours)}


def _way(name):
    torch.set_num_threads(1)
    model, trie = smollm(), Trie.from_sequences(semantic_ids(1_000_000))
    long_prompt_ways(model, trie, 4, 1)[ONE_PASS]()
    return long_prompt_ways(model, trie)[name]


def long_prompt(model, trie):
    ways = long_prompt_ways(model, trie)
    peaks = {way: peak_memory(_way, way) / 1e6 for way in ways}
    found = {way: function() for way, function in ways.items()}
    assert found[TREE] == found[PLAIN]
    plain = {PLAIN: ways.pop(PLAIN)}
    times = race(ways, rounds=3) | race(plain, rounds=1)
    return Table(
        "A search after a long prompt",
        "SmolLM2-135M, a 1,024-token prompt, 128 beams, 1 million IDs. The one pass is over 1,408 "
        "tokens as a plain sequence, with logits for the last 385. Memory is the peak above the "
        "loaded model, each in a process of its own.",
        ["", "Time", "Against one pass", "Memory"],
        [
            [way, duration(t), f"{t / times[ONE_PASS]:.2f}×", f"{peaks[way]:,.0f} MB"]
            for way, t in times.items()
        ],
        [
            Target("Long prompt, against one pass", times[TREE] / times[ONE_PASS], 1.1, True),
            Target(
                "Long prompt: memory over that pass",
                max(peaks[TREE] - peaks[ONE_PASS], 0),
                150,
                True,
                " MB",
            ),
        ],
    )


def stock_rival(model, trie, ids):
    ways = contenders(model, trie, workloads.dict_trie(ids.tolist()), 256, 32)
    ways = {way: ways[way] for way in ("`prefix_allowed_tokens_fn`", "`TrieBeamSearch`", TREE)}
    assert len({frozenset(map(tuple, function())) for function in ways.values()}) == 1
    stock, *_ = (times := race(ways, rounds=1)).values()
    return Table(
        "Against `prefix_allowed_tokens_fn`",
        "The same model and IDs at a size that stock beam search can finish, since it runs the "
        "prompt once for each beam: 256 tokens and 32 beams. All return the same items.",
        ["", "Time", "Speed"],
        [[way, duration(t), f"{stock / t:.1f}×"] for way, t in times.items()],
    )


def long_items(model):
    trie = Trie.from_strings(workloads.product_titles(4000), workloads.tokenizer())

    def ours():
        return items(search(model, trie, [prompt(256)], num_beams=10))

    ways = {
        PLAIN: without("tree", ours),
        "No looking ahead": without("look_ahead", ours),
        TREE: ours,
    }
    assert len({str(function()) for function in ways.values()}) == 1
    passes = {way: count_passes(model, function) for way, function in ways.items()}
    times = race(ways, rounds=3)
    return Table(
        "Long items",
        "SmolLM2-135M, a 256-token prompt, 10 beams, 4,000 made-up titles of 20 to 40 tokens.",
        ["", "Passes", "Time", "Speed"],
        [[way, passes[way], duration(t), f"{times[PLAIN] / t:.2f}×"] for way, t in times.items()],
        [
            Target("Titles: passes saved, against the plain path", passes[PLAIN] / passes[TREE], 3),
            Target("Titles, against the plain path", times[PLAIN] / times[TREE], 2),
        ],
    )


def long_inputs(trie):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    ids = torch.tensor([prompt(400, seed) for seed in (0, 1)])

    def ours(inputs=ids):
        return items(search(model, trie, inputs, num_beams=64, max_new_tokens=LEVELS))

    ways = {
        "The encoder alone": torch.no_grad()(lambda: model.get_encoder()(ids)),
        "`search` on 8 tokens": lambda: ours(ids[:, :8]),
        TREE: ours,
        PLAIN: without("tree", ours),
    }
    assert ways[TREE]() == ways[PLAIN]()
    times = race(ways, rounds=5)
    floor = sum(list(times.values())[:2])
    return Table(
        "Long inputs to an encoder",
        "t5-small, 2 inputs of 400 tokens, 64 beams, 1 million IDs.",
        ["", "Time", "Against the first two together"],
        [[way, duration(t), f"{t / floor:.2f}×"] for way, t in times.items()],
        [
            Target(
                "Long inputs, against short ones plus the encoder", times[TREE] / floor, 1.3, True
            )
        ],
    )


def narrow_head(trie):
    model = small_body(WIDE_VOCABULARY)

    def way(value):
        options = {"num_beams": BEAMS, "max_new_tokens": LEVELS, "renormalize": value}
        return lambda: items(search(model, trie, [prompt(64)], **options))

    ways = {f"`renormalize={value!r}`": way(value) for value in (False, True, "catalog")}
    for function in ways.values():
        assert function() == without("narrow_head", function)()
    whole, *narrow = (times := race(ways, rounds=5)).values()
    return Table(
        "A narrow output layer",
        "A random model of 4 layers, 256 wide, with 151,936 tokens. A 64-token prompt, 128 beams, "
        "1 million IDs.",
        ["", "Time", "Speed"],
        [[name, duration(t), f"{whole / t:.1f}×"] for name, t in times.items()],
        [Target("`renormalize`, against the default", whole / max(narrow), 5)],
    )


def waits(trie):
    model, prompts = small_body(32_000), [prompt(16, seed) for seed in range(64)]
    options = {"num_beams": 32, "max_new_tokens": LEVELS, "batch_size": 64}
    search(model, trie, prompts[:1], **options)
    with (
        # With the memory of a device, each step is one call of the model.
        patch.multiple(budget, WORKING_BYTES_ON_CPU=1 << 30, _KEPT_BY_MALLOC=1 << 30),
        waits_by_pass(model) as found,
    ):
        search(model, trie, prompts, **options)
    most = max(map(len, found))
    return Table(
        "Waits for the device",
        "64 prompts of 32 beams. The code that CUDA gets runs on the CPU, under a dispatch mode "
        "that counts each operation whose result the host must wait for, the model's included.",
        ["Step", "Waits"],
        [[step, len(each)] for step, each in enumerate(found, 1)],
        [Target("Waits for the device in a step of 64 prompts", most, 2, True, "")],
    )


def run():
    torch.set_num_threads(1)
    ids, model = semantic_ids(1_000_000), smollm()
    trie = Trie.from_sequences(ids)
    yield long_prompt(model, trie)
    yield stock_rival(model, trie, ids)
    yield long_items(model)
    yield long_inputs(trie)
    yield narrow_head(trie)
    yield waits(trie)


if __name__ == "__main__":
    show(run())
