"""The CUDA kernels and whole searches on a GPU. It downloads nothing."""

import importlib.util
import sys
from functools import partial

import numpy as np
import torch
from transformers import AutoModelForCausalLM, BartConfig, BartForConditionalGeneration, Qwen3Config

from benchmarks.long_prompts import ONE_PASS, PLAIN, TREE, long_prompt_ways
from benchmarks.search import contenders
from benchmarks.timing import Table, Target, duration, race, show
from benchmarks.workloads import EOS, WIDE_VOCABULARY, semantic_ids
from gen_plugins import Trie
from gen_plugins.kernels import apply_bitmask, mask_logits
from gen_plugins.kernels.attention import torch_twin
from gen_plugins.kernels.attention.choice import triton_attend
from gen_plugins.kernels.attention.inputs import Layer, Tree

ROWS, CALLS = 128, 50
SEARCHES = ((500, 32), (1024, 128), (5000, 1024))  # Prompt tokens and beams.
QWEN = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
QWEN |= {"num_attention_heads": 16, "num_key_value_heads": 8, "eos_token_id": EOS}


def finished(function, calls, device):
    def run_and_wait():
        for _ in range(calls):
            function()
        torch.empty(1, device=device).cpu()

    return run_and_wait


def replayed(function):
    """Captured in a CUDA graph, so that only the device's time is left."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def kernels(trie, ids, device, calls):
    logits, scratch = torch.randn(2, ROWS, WIDE_VOCABULARY, device=device)
    tokens = torch.from_numpy(ids[:ROWS]).long()
    lengths, expected = torch.arange(ROWS) % 4, logits.to("cpu", copy=True)
    mask_logits(expected, trie, tokens, lengths, EOS)
    bits = (expected.isfinite().view(ROWS, -1, 32).long() << torch.arange(32)).sum(2).int()
    tokens, lengths, bits = tokens.to(device), lengths.to(device), bits.to(device)
    ways = {
        "`fill_`": lambda: scratch.fill_(-torch.inf),
        "`mask_logits`": lambda: mask_logits(logits, trie, tokens, lengths, EOS),
        "`apply_bitmask`": lambda: apply_bitmask(logits, bits),
    }
    if importlib.util.find_spec("xgrammar"):
        import xgrammar

        ways["xgrammar's"] = lambda: xgrammar.apply_token_bitmask_inplace(logits, bits)
    for function in ways.values():
        function()
    assert torch.equal(logits.cpu(), expected)
    eager = times = race({name: finished(way, calls, device) for name, way in ways.items()})
    if device.type == "cuda":
        times = race({name: finished(replayed(way), calls, device) for name, way in ways.items()})
    targets = [
        Target("GPU mask, against fill_", times["`mask_logits`"] / times["`fill_`"], 1.5, True)
    ]
    if "xgrammar's" in times:
        ratio = times["`apply_bitmask`"] / times["xgrammar's"]
        targets.append(Target("GPU bitmask, against xgrammar's", ratio, 1, True))
    return Table(
        "Masking logits on the GPU",
        f"128 rows × 151,936 float32 logits, {len(ids):,} IDs, rows at depths 0 to 3.",
        ["", "In a CUDA graph", "Called from Python"],
        [[name, duration(times[name] / calls), duration(eager[name] / calls)] for name in ways],
        targets,
    )


def whole_search(trie, device, config):
    model = BartForConditionalGeneration(config).to(device).eval()
    model.generation_config.forced_eos_token_id = None
    ways = contenders(model, trie, None)
    del ways["`prefix_allowed_tokens_fn`"]
    assert all(beam in trie for way in list(ways.values())[1:] for beam in way())
    times = race({name: finished(way, 1, device) for name, way in ways.items()})
    stock = times["unconstrained `generate`"]
    return Table(
        "A whole search on the GPU",
        "128 beams and 4 new tokens, on a random model of BART-large's size.",
        ["", "Time", "Speed"],
        [[name, duration(seconds), f"{stock / seconds:.2f}×"] for name, seconds in times.items()],
        [Target("GPU search, against unconstrained", stock / times["`search`"], 1)],
    )


def long_prompt(trie, device, config, sizes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()
    rows, targets = [], []
    for prompt_tokens, beams in sizes:
        ways = long_prompt_ways(model, trie, prompt_tokens, beams)
        if prompt_tokens * beams > 200_000:  # Its copies of the cache would fill the device.
            del ways[PLAIN]
        assert all(item in trie for item in ways[TREE]()[0])
        times = race({name: finished(way, 1, device) for name, way in ways.items()}, warm=True)
        case = f"{prompt_tokens:,} tokens, {beams:,} beams"
        rows += [
            [case, way, duration(t), f"{t / times[ONE_PASS]:.2f}×"] for way, t in times.items()
        ]
        ratio = times[TREE] / times[ONE_PASS]
        targets.append(Target(f"GPU search, {case}, against one pass", ratio, 1.1, True))
    return Table(
        "A search after a long prompt on the GPU",
        "A random bfloat16 model of Qwen3-1.7B's shape. The one pass is over the prompt and as "
        "many tokens as the search runs.",
        ["Search", "", "Time", "Against one pass"],
        rows,
        targets,
    )


def attention(device, calls, sizes):
    """One layer of that model, at the third level of the tree, with the prompt in blocks of 16."""
    rows, dtype = [], torch.bfloat16 if device.type == "cuda" else torch.float16

    def noise(*shape):
        return torch.randn(shape, device=device).to(dtype)

    for prompt_tokens, beams in sizes:
        blocks = -(-prompt_tokens // 16)
        table = torch.randperm(blocks, device=device).int()[None]
        layer = Layer(*noise(2, blocks, 8, 16, 128), *noise(2, 8, 3 * beams, 128), 0.09, table)
        paths, ranges = np.arange(3 * beams).reshape(3, -1).T, np.array([[0, prompt_tokens]])
        tree = Tree.of(np.zeros(beams, int), ranges, paths, np.full(beams, 3), device)
        queries, ours, twin = noise(3, beams, 16, 128)
        ways = {
            "Triton": partial(triton_attend(), queries, layer, tree, ours),
            "torch": partial(torch_twin.attend, queries, layer, tree, twin),
        }
        times = race({name: finished(way, calls, device) for name, way in ways.items()}, rounds=2)
        torch.testing.assert_close(ours, twin, atol=0.05, rtol=0.05)
        rows.append([prompt_tokens, beams, *(duration(t / calls) for t in times.values())])
    return Table(
        "Attention over a tree on the GPU",
        "16 heads over 8 key heads of 128, called from Python.",
        ["Prompt tokens", "Beams", "Triton", "Torch twin"],
        rows,
    )


def run(device="cuda:0", items=10_000_000, calls=CALLS, searches=SEARCHES, qwen=QWEN, **sizes):
    ids = semantic_ids(items)
    trie = Trie.from_sequences(ids)
    yield kernels(trie, ids, torch.device(device), calls)
    yield whole_search(trie, torch.device(device), BartConfig(**sizes))
    yield long_prompt(trie, torch.device(device), Qwen3Config(**qwen), searches)
    yield attention(torch.device(device), calls, searches)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU, and torch finds none.")
    print(torch.cuda.get_device_name())
    show(run())
