"""The tree search in transformers after long prompts, with wide beams."""

import os
from unittest.mock import patch

import torch
import transformers

from benchmarks import workloads
from benchmarks.search import contenders
from benchmarks.timing import Table, Target, duration, peak_memory, race, show
from benchmarks.workloads import LEVELS, TOKENIZER, WIDE_VOCABULARY, prompt, semantic_ids
from gen_plugins import Trie
from gen_plugins.hf import search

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


def run():
    torch.set_num_threads(1)
    ids, model = semantic_ids(1_000_000), smollm()
    trie = Trie.from_sequences(ids)
    yield long_prompt(model, trie)
    yield stock_rival(model, trie, ids)
    yield narrow_head(trie)


if __name__ == "__main__":
    show(run())
