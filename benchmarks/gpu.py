"""`make bench-gpu`: whole searches and the kernels on a GPU. It downloads nothing.

Each table is printed and written as soon as it is measured, and one that fails costs no other.
"""

import importlib.util
import platform
import sys
import traceback
from contextlib import nullcontext
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM, BartConfig, BartForConditionalGeneration, Qwen3Config

from benchmarks import report
from benchmarks.device import (
    DEVICE,
    HALF,
    ON_GPU,
    kernel_names,
    launches_made,
    replayed,
    with_graphs,
    without,
)
from benchmarks.quantized import fp8_inputs
from benchmarks.search import contenders
from benchmarks.stages import stage_counts
from benchmarks.timing import Table, Target, duration, race, show
from benchmarks.workloads import EOS, LEVELS, WIDE_VOCABULARY, prompt, semantic_ids
from gen_plugins import Trie
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.query import Query
from gen_plugins.beam.search import BeamSearch
from gen_plugins.hf import plan, search
from gen_plugins.kernels import apply_bitmask, mask_logits, triton_backend
from gen_plugins.kernels.attention import torch_twin, triton_launch
from gen_plugins.kernels.attention.inputs import Layer, Tree
from gen_plugins.kernels.best_moves import BestMoves, DeviceRules
from gen_plugins.kernels.totals import log_totals

# The second value of each setting is the rehearsal's. Searches are prompt tokens and beams.
ITEMS, CALLS, ROUNDS = (10_000_000, 50, 7) if ON_GPU else (5000, 1, 1)
MASK_ROWS, VOCABULARY = (128, WIDE_VOCABULARY) if ON_GPU else (4, 30_016)
SEARCHES = [(500, 32), (1024, 128), (5000, 1024)] if ON_GPU else [(20, 4)]
# NVIDIA's figures for SID-GR on an H100, in milliseconds.
PUBLISHED = {(1000, 256): 17.6, (5000, 256): 42} if ON_GPU else {(20, 4): 17.6}
SID_LEVELS, SID_CODES = 3, 8192
QWEN = (
    {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
    | {"num_attention_heads": 16, "num_key_value_heads": 8}
    if ON_GPU
    else {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    | {"num_attention_heads": 2, "num_key_value_heads": 1}
)
SMALL_BART = {"d_model": 16, "vocab_size": 4000} | {
    f"{side}_{part}": 1
    for side in ("encoder", "decoder")
    for part in ("layers", "ffn_dim", "attention_heads")
}
ONE_PASS, TREE, PLAIN = "One pass over as many tokens", "`search`", "`search` on the plain path"
GRAPHS = "`search` with graphs"


def timed(ways, calls=1):
    """Best seconds per call for each of `{name: function}`, until the device has finished."""

    def run_and_wait(function):
        for _ in range(calls):
            function()
        if ON_GPU:
            torch.cuda.synchronize()

    finished = {name: partial(run_and_wait, way) for name, way in ways.items()}
    return {name: t / calls for name, t in race(finished, rounds=ROUNDS, warm=ON_GPU).items()}


@cache
def catalog():
    ids = semantic_ids(ITEMS)
    return ids, Trie.from_sequences(ids)


@cache
def qwen():
    torch.manual_seed(0)
    config = Qwen3Config(**QWEN, vocab_size=VOCABULARY, eos_token_id=EOS, tie_word_embeddings=True)
    with DEVICE:
        return AutoModelForCausalLM.from_config(config, dtype=HALF).eval()


def search_ways(trie, levels, prompt_tokens, beams):
    """A search whose hits have been checked, and one plain pass over as many tokens as it runs."""
    model, nodes = qwen(), beams * (levels - 1)
    ids = torch.tensor([prompt(prompt_tokens + nodes)], device=DEVICE)
    options = {"num_beams": beams, "max_new_tokens": levels, "score_eos": False}
    ours = partial(search, model, trie, ids[:, :prompt_tokens].tolist(), **options)

    @torch.no_grad()
    def logits(ids, count):
        return model(ids, logits_to_keep=count, use_cache=False).logits[0]

    ours()  # Compiles the kernel, and checks it.
    with launches_made() as launches:
        (hits,) = ours()
    assert kernel_names(launches) == {"attend_tree", "score_moves"}, "it missed a Triton kernel"
    assert len(hits) == beams and all(hit.token_ids in trie for hit in hits)
    for hit in hits[0], hits[-1]:
        item = torch.tensor([hit.token_ids], device=DEVICE)
        own = logits(torch.cat([ids[:, :prompt_tokens], item[:, :-1]], 1), levels)
        expected = float(own.float().log_softmax(1).gather(1, item.T).sum())
        assert abs(hit.logprob - expected) < 50 * torch.finfo(HALF).eps, (hit, expected)
    return {ONE_PASS: partial(logits, ids, nodes + 1), TREE: ours}


def timed_with_graphs(ours):
    """The same search with each pass as one graph. Its best score must be the same."""
    expected = ours()[0][0].score
    with with_graphs() as replays:
        found = ours()[0][0].score  # Captures the graphs, and checks them.
        assert replays and abs(found - expected) < 50 * torch.finfo(HALF).eps, (found, expected)
        return timed({GRAPHS: ours})


def published_workload():
    codes = np.random.default_rng(0).integers(0, SID_CODES, (ITEMS, SID_LEVELS), dtype=np.int32)
    codes += VOCABULARY - SID_CODES * np.arange(SID_LEVELS, 0, -1, dtype=np.int32)
    trie, rows, targets = Trie.from_sequences(codes), [], []
    for (prompt_tokens, beams), published in PUBLISHED.items():
        ways = search_ways(trie, SID_LEVELS, prompt_tokens, beams)
        ways['`renormalize="catalog"`'] = partial(ways[TREE], renormalize="catalog")
        times, case = timed(ways), f"{prompt_tokens:,} tokens, {beams:,} beams"
        times |= timed_with_graphs(ways[TREE])
        rows.append([case, *map(duration, times.values()), f"{published} ms"])
        name = f"GPU search, {case}, against NVIDIA's figure"
        targets.append(Target(name, min(times[TREE], times[GRAPHS]) * 1e3, published, True, " ms"))
    return Table(
        "NVIDIA's workload for SID-GR",
        f"A random bfloat16 model of Qwen3-1.7B's shape, and {ITEMS:,} IDs of 3 × 8,192 codes. "
        "The times include the prompt. NVIDIA's are the ones it reports for an H100.",
        ["Search", *times, "NVIDIA's"],
        rows,
        targets,
    )


def long_prompts():
    rows, targets = [], []
    for prompt_tokens, beams in SEARCHES:
        ways = search_ways(catalog()[1], LEVELS, prompt_tokens, beams)
        if prompt_tokens * beams <= 200_000:  # More copies of the cache would fill the device.
            ways[PLAIN] = without("tree")(lambda ours=ways[TREE]: ours())
        times, case = timed(ways), f"{prompt_tokens:,} tokens, {beams:,} beams"
        rows += [
            [case, way, duration(t), f"{t / times[ONE_PASS]:.2f}×"] for way, t in times.items()
        ]
        ratio = times[TREE] / times[ONE_PASS]
        targets.append(Target(f"GPU search, {case}, against one pass", ratio, 1.1, True))
    return Table(
        "A search after a long prompt on the GPU",
        f"The same model, and {ITEMS:,} IDs of 4 × 256 codes. The one pass is over the prompt and "
        "as many tokens as the search runs.",
        ["Search", "", "Time", "Against one pass"],
        rows,
        targets,
    )


def ranking():
    """The second step of a search, from logits that are ready."""
    rows = []
    for beams in (256, 1024) if ON_GPU else (4,):
        state = BeamSearch([Query(catalog()[1], SearchOptions(num_beams=beams))], (EOS,))
        state.advance_by(np.zeros(len(state.moves(state.live).tokens)))
        step, rules = state.step(), DeviceRules(state, DEVICE)
        logits = torch.randn(state.live.size, VOCABULARY, device=DEVICE).to(HALF)

        def picked(state=state, step=step, rules=rules, logits=logits):
            ranker = BestMoves(state, step, rules, 1 << 30)
            ranker.add_logits(logits, None, None)
            return ranker.finish()[0]

        def whole(state=state, step=step, logits=logits):
            ranker, totals = state.ranker(step), log_totals(logits).cpu().numpy()
            ranker.add_logits(logits.float().cpu().numpy(), totals, None)
            return ranker.finish()[0]

        with launches_made() as launches:
            np.testing.assert_allclose(np.sort(picked()[-2]), np.sort(whole()[-2]), atol=1e-4)
        kernel = replayed(partial(triton_backend.run_launches, DEVICE, launches))
        times = timed({"The kernel, in a CUDA graph": kernel}, CALLS)
        times |= timed({"The whole step": picked, "With all logits copied to the host": whole})
        rows.append([f"{state.live.size:,}", *map(duration, times.values())])
    return Table(
        "Ranking a step on the GPU",
        f"{VOCABULARY:,} logits a beam, and {ITEMS:,} IDs of 4 × 256 codes.",
        ["Beams", *times],
        rows,
    )


def quantized():
    rows, model = [], qwen()
    for name, emulation in ("As it is", nullcontext()), ("FP8 inputs", fp8_inputs(model)):
        with emulation, patch.dict(plan._checked, clear=True):  # So that the self-check runs anew.
            search(model, catalog()[1], [prompt(20)], num_beams=2, max_new_tokens=LEVELS)
            (own,) = plan._checked[model].values()
        figures = own.noise.mean, own.noise.worst, own.rounding(model)
        rows.append([name, own.why_no_tree or "The tree", *(f"{each:.2g}" for each in figures)])
    return Table(
        "The self-check under quantization",
        "The same model, and with each projection's input rounded to FP8. Noise is a share of a "
        "row's spread, and the allowance is what `proven` grants each token.",
        ["Model", "Path", "Mean noise", "Worst noise", "Allowance"],
        rows,
    )


def attention_inputs(prompt_tokens, beams, key_heads=8):
    """One layer of that model at the third level of the tree, with the prompt in blocks of 16."""

    def noise(*shape):
        return torch.randn(shape, device=DEVICE).to(HALF)

    blocks = -(-prompt_tokens // 16)
    layer = Layer(
        *noise(2, blocks, key_heads, 16, 128),
        *noise(2, key_heads, 3 * beams, 128),
        scale=0.3,
        table=torch.randperm(blocks, device=DEVICE).int()[None],
        new_keys=noise(beams, key_heads, 128),
        new_values=noise(beams, key_heads, 128),
    )
    paths, ranges = np.arange(3 * beams).reshape(3, -1).T, np.array([[0, prompt_tokens]])
    tree = Tree.of(np.zeros(beams, int), ranges, paths, np.full(beams, 3), DEVICE)
    return noise(beams, 2 * key_heads, 128), layer, tree, noise(beams, 2 * key_heads, 128)


def attention():
    rows = []
    for prompt_tokens, beams in sorted({*SEARCHES, *PUBLISHED}):
        *inputs, out = attention_inputs(prompt_tokens, beams, 8 if ON_GPU else 1)
        ours = partial(triton_launch.attend, *inputs, out)
        twin = partial(torch_twin.attend, *inputs, expected := torch.empty_like(out))
        with patch.object(triton_launch, "MOST_SPLITS", 1):
            unsplit = replayed(ours)
        ways = {"In a CUDA graph": replayed(ours), "The same, with the prompt unsplit": unsplit}
        times = timed(ways | {"Called from Python": ours}, CALLS) | timed({"Torch twin": twin})
        torch.testing.assert_close(out, expected, atol=0.05, rtol=0.05)
        rows.append([f"{prompt_tokens:,}", f"{beams:,}", *map(duration, times.values())])
    return Table(
        "Attention over a tree on the GPU",
        "One layer stores and attends: 16 heads over 8 key heads of 128, in blocks of 16.",
        ["Prompt tokens", "Beams", *times],
        rows,
    )


def attention_counts(cases=((1000, 32), (5000, 32), (1000, 256), (5000, 256))):
    rows = []
    for prompt_tokens, beams in cases:
        queries, layer, tree, out = attention_inputs(prompt_tokens, beams)
        flat = triton_launch.launches(queries, layer, tree, out)
        tree.shape = tree.shape._replace(is_nested=True)
        nested = triton_launch.launches(queries, layer, tree, out)
        # A program that has a share of the prompt writes 64 queries' sums over these NaNs.
        kernel, grid, arguments = flat[0]
        partials = arguments[kernel.arg_names.index("partials")].fill_(torch.nan)
        triton_backend.run_launches(DEVICE, flat)
        working = int(partials.isfinite().sum()) // (64 * (128 + 2))
        rows.append([f"{prompt_tokens:,}", beams, len(flat), len(nested), np.prod(grid), working])
    return Table(
        "Attention's launches and programs",
        "The same layer. These are counts, and are the same on any device.",
        ["Prompt tokens", "Beams", "Launches", "If nested", "Programs", "Programs with work"],
        rows,
        [
            Target("Attention's launches a layer", max(row[2] for row in rows), 1, True, ""),
            Target("Attention's launches if nested", max(row[3] for row in rows), 2, True, ""),
        ],
    )


def masks():
    ids, trie = catalog()
    logits, scratch = torch.randn(2, MASK_ROWS, VOCABULARY, device=DEVICE)
    tokens = torch.from_numpy(ids[:MASK_ROWS]).long()
    lengths, expected = torch.arange(MASK_ROWS) % 4, logits.to("cpu", copy=True)
    mask_logits(expected, trie, tokens, lengths, EOS, backend="cpu")
    bits = (expected.isfinite().view(MASK_ROWS, -1, 32).long() << torch.arange(32)).sum(2).int()
    tokens, lengths, bits = tokens.to(DEVICE), lengths.to(DEVICE), bits.to(DEVICE)
    ways = {
        "`fill_`": lambda: scratch.fill_(-torch.inf),
        "`mask_logits`": lambda: mask_logits(logits, trie, tokens, lengths, EOS, backend="triton"),
        "`apply_bitmask`": lambda: apply_bitmask(logits, bits, backend="triton"),
    }
    if importlib.util.find_spec("xgrammar"):
        import xgrammar

        ways["xgrammar's"] = lambda: xgrammar.apply_token_bitmask_inplace(logits, bits)
    for function in list(ways.values())[1:]:
        logits.normal_()
        function()
        assert torch.equal(logits.isfinite().cpu(), expected.isfinite())
    eager, times = timed(ways, CALLS), timed({n: replayed(way) for n, way in ways.items()}, CALLS)
    ratio = times["`mask_logits`"] / times["`fill_`"]
    targets = [Target("GPU mask, against fill_", ratio, 1.5, True)]
    if "xgrammar's" in times:
        ratio = times["`apply_bitmask`"] / times["xgrammar's"]
        targets.append(Target("GPU bitmask, against xgrammar's", ratio, 1, True))
    return Table(
        "Masking logits on the GPU",
        f"{MASK_ROWS} rows × {VOCABULARY:,} float32 logits, {ITEMS:,} IDs, rows at depths 0 to 3.",
        ["", "In a CUDA graph", "Called from Python"],
        [[name, duration(times[name]), duration(eager[name])] for name in ways],
        targets,
    )


def short_prompt():
    with DEVICE:
        model = BartForConditionalGeneration(BartConfig(**{} if ON_GPU else SMALL_BART)).eval()
    model.generation_config.forced_eos_token_id = None
    trie, beams = catalog()[1], 128 if ON_GPU else 2
    ways = contenders(model, trie, None, beams=beams)
    del ways["`prefix_allowed_tokens_fn`"]
    assert all(beam in trie for way in list(ways.values())[1:] for beam in way())
    stock, *_ = (times := timed(ways)).values()
    return Table(
        "A search after a short prompt on the GPU",
        f"{beams} beams and 4 new tokens, on a random model of BART-large's size.",
        ["", "Time", "Speed"],
        [[name, duration(seconds), f"{stock / seconds:.2f}×"] for name, seconds in times.items()],
        [Target("GPU search, against unconstrained", stock / times[TREE], 1)],
    )


# The most wanted come first, in case the machine is taken away.
TABLES = (
    stage_counts if ON_GPU else partial(stage_counts, 50_000, 256, 4, 4096),
    published_workload,
    ranking,
    quantized,
    attention,
    attention_counts if ON_GPU else partial(attention_counts, [(1000, 32)]),
    masks,
    long_prompts,
    short_prompt,
)


def machine():
    device = (
        torch.cuda.get_device_name(DEVICE)
        if ON_GPU
        else "**A rehearsal on a CPU, in miniature. Its times mean nothing**"
    )
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    return f"{device}. Python {platform.python_version()}, {versions}."


def main(page=None):
    default = report.ROOT / "docs/benchmarks-gpu.md" if ON_GPU else report.SAVED / "rehearsal.md"
    page, failures = Path(page or default), 0
    page.parent.mkdir(parents=True, exist_ok=True)
    parts = [
        "# Benchmarks on a GPU",
        "`make bench-gpu` writes this page. A figure in bold misses its target.",
        machine(),
    ]
    print(parts[-1], end="\n\n")
    for measure in TABLES:
        try:
            table = measure()
        except Exception:
            traceback.print_exc()
            failures += 1
        else:
            show([table])
            parts.append(report.with_targets(table))
            page.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print(f"Wrote {len(TABLES) - failures} of {len(TABLES)} tables to {page}")
    return failures


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
