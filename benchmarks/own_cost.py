"""What a search costs the host apart from the model, beside the release before."""

import gc
import time

import numpy as np
import torch
import transformers

from benchmarks.released import RELEASE, race_with_release
from benchmarks.timing import Table, Target, duration, race, show
from gen_plugins import Trie
from gen_plugins.beam import passes
from gen_plugins.beam.options import SearchOptions
from gen_plugins.hf import search

CODES, LEVELS, EOS = 8192, 3, 2
VOCABULARY = 16 + LEVELS * CODES
WIDTHS = {256: 3, 1024: 4, 4096: 4}  # With how many times less each is to cost.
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


def steps_now(trie, options, logits):
    from gen_plugins.beam.query import Query
    from gen_plugins.beam.search import BeamSearch

    state, logits = BeamSearch([Query(trie, options)], (EOS,)), logits.numpy()
    while not state.done:
        assert passes.plan(state, NO_ROOM) is None
        ranker, rows = state.ranker(step := state.step()), state.live.size
        ranker.add_logits(logits[:rows], np.zeros(rows, np.float32), None)
        state.advance(step, *ranker.finish())
    return lambda: state.found(0).hits(trie)


def steps_in_the_release(trie, options, logits):
    from gen_plugins.kernels.scoring import for_ranking, look_up

    from gen_plugins.beam.search import BeamSearch, Query

    state = BeamSearch([Query(trie, options)], (EOS,))
    passes.run(state, lambda ran: for_ranking(look_up(logits, ran.moves)), NO_ROOM)
    return lambda: [finish.hit for finish in state.results(0)]


def prepare():
    torch.set_num_threads(1)
    trie, logits, model = catalog(), free_logits(), thin_model()
    steps = steps_in_the_release if hasattr(passes, "run") else steps_now
    gc.collect()
    gc.freeze()  # As vLLM does. Otherwise a collection walks all of torch, on either side.

    def measure(case):
        width, with_model = case
        options = {"num_beams": width, "max_new_tokens": LEVELS}
        times = [time.process_time()]
        if with_model:
            (hits,) = search(model, trie, [[5, 6, 7, 8]], **options)
            sum(hit.score + len(hit.items) + len(hit.token_ids) for hit in hits)
        else:
            make_hits = steps(trie, SearchOptions(**options), logits)
            times.append(time.process_time())
            hits = make_hits()
        times.append(time.process_time())
        return np.diff(times).tolist(), hash(frozenset(hit.items[0] for hit in hits))

    return measure


def own_cost(trie, raced):
    rows, targets, rng = [], [], np.random.default_rng(0)
    for width, factor in WIDTHS.items():
        (ranking, hits), (our_ranking, our_hits) = raced[width, False]
        floats = rng.random(CODES + width * len(trie) // CODES, np.float32)
        (plain,) = race({"": lambda: np.argpartition(floats, width)}).values()  # noqa: B023
        times = ranking, our_ranking, plain, hits, our_hits
        rows.append([f"{width:,}", *map(duration, times)])
        for name, ratio in (
            ("planning and ranking", ranking / our_ranking),
            ("hits", hits / our_hits),
        ):
            targets.append(Target(f"{width:,} beams, {name}, against {RELEASE}", ratio, factor))
    return Table(
        "The search's own cost",
        "10 million IDs of 3 × 8,192 codes, and a model that costs nothing: both releases read the "
        "same ready logits, and return the same items. The plain selection is NumPy's "
        "`argpartition` of as many floats as there are moves. CPU time.",
        ["Beams", f"Ranking, {RELEASE}", "Ranking", "Plain selection", f"Hits, {RELEASE}", "Hits"],
        rows,
        targets,
    )


def whole_search(raced):
    (before,), (now,) = raced[4096, True]
    return Table(
        "A search through a very thin model",
        "`hf.search` of 4,096 beams over those IDs, with every hit read. The model has one layer "
        "of width 8, and 24,592 tokens. CPU time.",
        ["", "Time"],
        [[RELEASE, duration(before)], ["Now", duration(now)]],
        [Target(f"4,096 beams through a thin model, against {RELEASE}", before / now, 1.6)],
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
        "The same search, in all of its three passes. The code that CUDA gets runs on the CPU, and "
        "each copy that would cross is counted. The trie is already on the device.",
        ["Beams", "Rules", "Moves, about", "Sent", "Fetched"],
        rows,
        [Target("Bytes that cross for each beam of a search", max(per_beam), 1000, True, "")],
    )


def run():
    torch.set_num_threads(1)
    cases = [*((width, False) for width in WIDTHS), (4096, True)]
    raced, trie = race_with_release("benchmarks.own_cost", cases), catalog()
    yield own_cost(trie, raced)
    yield whole_search(raced)
    yield crossing(trie)


if __name__ == "__main__":
    show(run())
