"""The loop of passes for a beam search."""

from contextlib import suppress

import torch

from gen_plugins.beam import passes
from gen_plugins.beam.ranking import Step
from gen_plugins.beam.search import BeamSearch
from gen_plugins.kernels.best_moves import BestMoves, DeviceRules, kernel_passes
from gen_plugins.kernels.device import fetch
from gen_plugins.rows.arrays import Array
from gen_plugins.runtime.output_layer import OutputLayer
from gen_plugins.runtime.runner import Runner
from gen_plugins.switches import enabled


def ranks_on(device: torch.device) -> bool:
    """Whether the device picks the best moves, so that the host need not read every logit."""
    return device.type == "cuda" or enabled("triton")


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """The first call compiles and checks it, for logits in the model's dtype and in float32."""
    return ranks_on(device) and all(kernel_passes(device, own) for own in (dtype, torch.float32))


def run_search(search: BeamSearch, runner: Runner) -> None:
    """Advance the search to its end, with one wait for the device in each pass."""
    output, rules = OutputLayer(search, runner), None
    if ranks_on(runner.device):
        # Uploading a large trie waits, once. If it does not fit, the host reads the logits.
        with runner.waiting(), suppress(torch.OutOfMemoryError):
            if has_kernel(runner.device, runner.dtype):
                rules = DeviceRules(search, runner.device, runner.uploads)
        # The two ways round a log-sum-exp differently, so all ranks must take the same one.
        rules = rules if runner.on_every_rank(rules is not None) else None
    while not search.done:
        if (ahead := passes.plan(search, runner.look_ahead)) is not None:
            scores = output.scores(*ahead)
            with runner.waiting():
                passes.advance(search, ahead, fetch(scores))
            continue
        step = search.step()
        if rules is None:
            search.advance(step, *_rank_all(search, step, output, runner))
        else:
            search.advance(step, *_rank_the_best(search, step, output, runner, rules))


def _rank_all(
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


def _rank_the_best(
    search: BeamSearch, step: Step, output: OutputLayer, runner: Runner, rules: DeviceRules
) -> tuple[Array, Array]:
    ranker, device = BestMoves(search, step, rules, runner.working_bytes), runner.device
    for rows, values, columns in output.parts(step.beams.at):
        dtype = runner.dtype if values.dtype == runner.dtype else torch.float32
        values, nodes, totals = values.to(device, dtype), step.beams.at.take(rows), None
        values = values if values.stride(1) == 1 else values.contiguous()
        if not output.sums_whole_rows(nodes, values.shape[1]):
            totals = output.totals(nodes, values, columns)
        with runner.waiting():  # It waits only if the scores of the earlier parts fill its room.
            ranker.add_logits(values, totals, None if columns is None else columns.on(device))
        del values
    with runner.waiting():
        return ranker.finish()
