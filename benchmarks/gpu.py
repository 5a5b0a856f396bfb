"""The CUDA kernels and a whole search on a GPU. It downloads nothing."""

import importlib.util
import sys

import torch
from transformers import BartConfig, BartForConditionalGeneration

from benchmarks.search import contenders
from benchmarks.timing import Table, Target, duration, race, show
from benchmarks.workloads import EOS, WIDE_VOCABULARY, semantic_ids
from gen_plugins import Trie
from gen_plugins.kernels import apply_bitmask, mask_logits

ROWS, CALLS = 128, 50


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


def run(device="cuda:0", items=10_000_000, calls=CALLS, **sizes):
    ids = semantic_ids(items)
    trie = Trie.from_sequences(ids)
    yield kernels(trie, ids, torch.device(device), calls)
    yield whole_search(trie, torch.device(device), BartConfig(**sizes))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU, and torch finds none.")
    print(torch.cuda.get_device_name())
    show(run())
