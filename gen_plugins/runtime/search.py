"""The loop of passes for a beam search."""

from contextlib import suppress

import torch

from gen_plugins.beam import passes
from gen_plugins.beam.ranking import Step
from gen_plugins.beam.search import BeamSearch
from gen_plugins.kernels.device import fetch
from gen_plugins.kernels.device_moves import Family
from gen_plugins.kernels.ranking import BYTES_FOR_EACH_MOVE, DeviceRanker
from gen_plugins.rows.arrays import Array
from gen_plugins.runtime.output_layer import OutputLayer
from gen_plugins.runtime.runner import Runner


def ranks_on(device: torch.device) -> bool:
    """Whether moves are ranked on the device. That needs float64, which few but CUDA have."""
    return device.type == "cuda"


def run_search(search: BeamSearch, runner: Runner) -> None:
    """Advance the search to its end, with one wait for the device in each pass."""
    output, families = OutputLayer(search, runner), None
    if ranks_on(runner.device):
        # Uploading a large trie waits, once. If it does not fit, the host ranks instead.
        with runner.waiting(), suppress(torch.OutOfMemoryError):
            families = Family.all_of(search, runner.device, runner.uploads)
    while not search.done:
        if (ahead := passes.plan(search, runner.look_ahead)) is not None:
            scores = output.scores(*ahead)
            with runner.waiting():
                passes.advance(search, ahead, fetch(scores))
            continue
        step = search.step()
        if families is None:
            search.advance(step, *_rank_on_host(search, step, output, runner))
        else:
            search.advance(step, *_rank_on_device(search, step, output, runner, families))


def _rank_on_host(
    search: BeamSearch, step: Step, output: OutputLayer, runner: Runner
) -> tuple[Array, Array]:
    ranker = search.ranker(step)
    for _, values, totals, columns in output.logits(step.beams.at):
        places = None if columns is None else columns.places(output.vocab_size)
        values = values if values.stride(1) == 1 else values.contiguous()
        with runner.waiting():
            ranker.add_logits(fetch(values.float()), fetch(totals), places)
        del values
    return ranker.finish()


def _rank_on_device(
    search: BeamSearch, step: Step, output: OutputLayer, runner: Runner, families: list[Family]
) -> tuple[Array, Array]:
    device = runner.device
    ranker = DeviceRanker(search, step, families, device, most_moves(runner))
    for _, values, totals, columns in output.logits(step.beams.at):
        tokens = None if columns is None else columns.on(device)
        ranker.add_logits(values.to(device), totals.to(device), tokens)
        del values
    with runner.waiting():
        return ranker.finish()


def most_moves(runner: Runner) -> int:
    """How many moves a device ranks at once."""
    return max(runner.working_bytes // BYTES_FOR_EACH_MOVE, 1)
