"""What a search costs the host apart from the model."""

import gc
from functools import partial

import numpy as np
import torch
import transformers

from benchmarks.timing import Table, Target, duration, race, show
from gen_plugins import Trie
from gen_plugins.beam import passes
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.query import Query
from gen_plugins.beam.search import BeamSearch
from gen_plugins.hf import search

CODES, LEVELS, EOS = 8192, 3, 2
VOCABULARY = 16 + LEVELS * CODES
WIDTHS = 256, 1024, 4096
NO_ROOM = passes.LookAhead(-1, 4096)  # So that each pass is planned, and none looks ahead.


def catalog():
    codes = np.random.default_rng(0).integers(0, CODES, (10_000_000, LEVELS), dtype=np.int32)
    return Trie.from_sequences(codes + np.int32(16) + CODES * np.arange(LEVELS, dtype=np.int32))


def thin_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_attention_heads=1, initializer_range=0.5, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def free_logits():
    """A table that costs nothing to make: each row is the one before, moved by a column."""
    values = -np.random.default_rng(1).exponential(4, VOCABULARY + 4096).astype(np.float32)
    return torch.from_numpy(values).as_strided((4096, VOCABULARY), (1, 1))


def steps(trie, width, logits):
    """Run a search on ready logits, and return a function that makes its hits."""
    options = SearchOptions(num_beams=width, max_new_tokens=LEVELS)
    state, logits = BeamSearch([Query(trie, options)], (EOS,)), logits.numpy()
    while not state.done:
        assert passes.plan(state, NO_ROOM) is None
        ranker, rows = state.ranker(step := state.step()), state.live.size
        ranker.add_logits(logits[:rows], np.zeros(rows, np.float32), None)
        state.advance(step, *ranker.finish())
    return state.hits


def own_cost(trie):
    rows, logits, rng = [], free_logits(), np.random.default_rng(0)
    for width in WIDTHS:
        floats = rng.random(CODES + width * len(trie) // CODES, np.float32)
        rivals = {
            "ranking": partial(steps, trie, width, logits),
            "plain": partial(np.argpartition, floats, width),
            "hits": steps(trie, width, logits),
        }
        rows.append([f"{width:,}", *map(duration, race(rivals).values())])
    return Table(
        "The search's own cost",
        "10 million IDs of 3 × 8,192 codes, and a model that costs nothing. The plain selection is "
        "NumPy's `argpartition` of as many floats as there are moves.",
        ["Beams", "Ranking", "Plain selection", "Hits"],
        rows,
    )


def crossing(trie):
    from benchmarks.waits import bytes_crossing

    model, rows, per_beam = thin_model(), [], []
    boost = dict.fromkeys(range(100), 1.0)
    rules = {
        "None": (trie, None),
        "100 exclusions, 100 boosts": (trie.filter(exclude=range(100, 200)), boost),
    }
    for width in WIDTHS:
        for name, (own, boost) in rules.items():
            for _ in range(2 if width == 256 else 1):  # The first uploads the trie.
                with bytes_crossing() as counts:
                    search(model, own, [[5]], num_beams=width, max_new_tokens=LEVELS, boost=boost)
            moves = CODES + width * len(trie) // CODES
            rows.append(
                [f"{width:,}", name, f"{moves:,}", *(f"{counts[k]:,}" for k in ("sent", "fetched"))]
            )
            per_beam.append(counts.total() / width)
    return Table(
        "Bytes to and from the device",
        "`hf.search` over those IDs, in all of its three passes. "
        "The code that CUDA gets runs on the CPU, and "
        "each copy that would cross is counted. The trie is already on the device.",
        ["Beams", "Rules", "Moves, about", "Sent", "Fetched"],
        rows,
        [Target("Bytes that cross for each beam of a search", max(per_beam), 1000, True, "")],
    )


def run():
    torch.set_num_threads(1)
    trie = catalog()
    gc.freeze()  # As vLLM does. Otherwise a collection walks all of torch.
    yield own_cost(trie)
    yield crossing(trie)


if __name__ == "__main__":
    show(run())
