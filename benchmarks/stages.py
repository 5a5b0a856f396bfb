"""Counts what each stage of NVIDIA's workload for SID-GR launches, waits for and copies.

Without a GPU, run `TRITON_INTERPRET=1 python -m benchmarks.stages`.
"""

from collections import Counter, defaultdict
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.device import DEVICE, HALF
from benchmarks.timing import Table, Target, show
from benchmarks.waits import as_on_cuda, bytes_crossing, reads_values
from benchmarks.workloads import WIDE_VOCABULARY
from gen_plugins import Trie
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.passes import LookAhead
from gen_plugins.beam.query import Query
from gen_plugins.beam.search import BeamSearch
from gen_plugins.kernels.attention import triton_launch
from gen_plugins.kernels.attention.choice import Variant, sample
from gen_plugins.runtime.search import has_kernel, run_search
from gen_plugins.runtime.tree import PromptLayout, TreeRunner
from gen_plugins.trie.bonuses import Booster

LAYERS, LEVELS, PROMPT_TOKENS = 28, 3, 1000
COLUMNS = "Triton launches", "torch operations", "Waits", "Bytes sent", "Bytes fetched"


class RandomLogits(TreeRunner):
    """Sends a pass's inputs and lists its attention's launches, but runs no model."""

    device, dtype, look_ahead = DEVICE, HALF, LookAhead.on("cuda")
    layout = PromptLayout(*map(np.array, ([0], [[0, PROMPT_TOKENS]], [PROMPT_TOKENS])))
    working_bytes = 128 << 20  # As in vLLM's worker on an H100.

    def __init__(self, logits, counter):
        super().__init__()
        self.vocab_size, self._logits, self._counter = logits.shape[1], logits, counter
        self._queries, self._layer, _, _ = sample(Variant(DEVICE, HALF, 2, 128, 128, paged=True))

    def output_layer(self, columns):
        return None

    def most_rows(self, head):
        return len(self._logits)

    def run_prompts(self, roots, head):
        with self._counter.during(None):
            logits = self._logits[:1]
        yield logits

    def forward(self, batch, head):
        depth, counter = int(batch.nodes.depths[0]), self._counter
        with counter.during(stage := f"Level {depth}: the tree's inputs and attention"):
            tree = batch.sent(DEVICE).tree
        with counter.during(None):
            launches = triton_launch.launches(self._queries, self._layer, tree, self._queries)
            logits = self._logits[: batch.nodes.size].roll(depth, 0)
        counter.counts[stage]["Triton launches"] += LAYERS * len(launches)
        counter.stage = f"Ranking level {depth + 1}"
        yield logits


class StageCounter(TorchDispatchMode):
    """Counts every operator that torch dispatches, views and allocations included."""

    def __init__(self):
        super().__init__()
        self.counts, self.stage = defaultdict(Counter), "Ranking level 1"

    def add(self, column, count=1):
        self.counts[self.stage][column] += count

    def add_copy(self, way, size):
        self.add(f"Bytes {way}", size)
        self.add("Waits", way == "fetched")

    @contextmanager
    def during(self, stage):
        with patch.object(self, "stage", stage):
            yield

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.add("torch operations")
        self.add("Waits", reads_values(function, args, kwargs or {}))
        return function(*args, **kwargs or {})


def counted(query, logits):
    """The counts of each stage of one search. Its trie is already on the device."""
    counter = StageCounter()
    runner, search = RandomLogits(logits, counter), BeamSearch([query], ())
    first = query._replace(options=SearchOptions(num_beams=1))
    with as_on_cuda(DEVICE):
        assert has_kernel(DEVICE, HALF)
        run_search(BeamSearch([first], ()), RandomLogits(logits, StageCounter()))
    with (
        bytes_crossing(DEVICE, counter.add_copy),
        as_on_cuda(DEVICE, lambda _: counter.add("Triton launches")),
        counter,
    ):
        run_search(search, runner)
    assert len(search.hits()[0]) == query.options.num_beams
    return {stage: own for stage, own in counter.counts.items() if stage}


def stage_counts(items=10_000_000, codes=8192, beams=256, vocabulary=WIDE_VOCABULARY):
    rng = np.random.default_rng(0)
    ids = rng.integers(0, codes, (items, LEVELS), dtype=np.int32)
    ids += vocabulary - codes * np.arange(LEVELS, 0, -1, dtype=np.int32)
    trie = Trie.from_sequences(ids, attributes={"lift": rng.integers(0, 10, items) / 10})
    narrowed = trie.filter(where={"lift": {"$gte": 0.5}}).filter(exclude=range(100))
    # Rounded as bfloat16 would be, so that ties are as common. The interpreter lacks that type.
    logits = torch.from_numpy(3 * rng.standard_normal((beams, vocabulary), np.float32))
    logits, options = logits.bfloat16().to(DEVICE, HALF), SearchOptions(num_beams=beams)
    plain = counted(Query(trie, options), logits)
    ruled = counted(Query(narrowed, options, Booster("lift").on(narrowed, None)), logits)
    rankings = [
        sum((counts for stage, counts in each.items() if "Ranking" in stage), Counter())
        for each in (plain, ruled)
    ]
    names = "All ranking", "The same with a `where`, 100 exclusions and a boost"
    rows = plain | dict(zip(names, rankings, strict=True))
    most = max(own["Triton launches"] + own["torch operations"] for own in rankings)
    return Table(
        "The stages of NVIDIA's workload",
        f"{beams} beams over {items:,} IDs of {LEVELS} × {codes:,} codes, {vocabulary:,} random "
        f"logits a row, and {LAYERS} layers. The model's own kernels are left out.",
        ["Stage", *COLUMNS],
        [[stage, *(f"{own[name]:,}" for name in COLUMNS)] for stage, own in rows.items()],
        [
            Target("Launches and operations to rank a search", most, 50, True, ""),
            Target("Waits of a search", max(own["Waits"] for own in rankings), LEVELS, True, ""),
        ],
    )


def run():
    yield stage_counts()


if __name__ == "__main__":
    show(run())
