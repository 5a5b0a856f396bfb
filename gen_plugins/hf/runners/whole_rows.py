"""Steps for those who see every logit: `generate`'s logits processors and per-step outputs.

Both rely on `num_beams` rows for each prompt. A spare row repeats a live one, and what comes of it
is not read.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.beam.search import BeamSearch
from gen_plugins.hf.processor import OverruleWarning
from gen_plugins.kernels.device import send
from gen_plugins.kernels.device_moves import Family
from gen_plugins.kernels.ranking import DeviceRanker
from gen_plugins.kernels.totals import log_totals
from gen_plugins.rows.arrays import Array
from gen_plugins.runtime.output_layer import OutputLayer
from gen_plugins.runtime.runner import Runner
from gen_plugins.runtime.search import most_moves, ranks_on

Processor = Callable[[Tensor, Tensor], Tensor]


class WholeRows:
    def __init__(
        self,
        prompt_ids: Tensor,
        num_beams: int,
        processors: Sequence[Processor],
        *,
        keep_scores: bool,
        keep_logits: bool,
    ) -> None:
        self.scores: list[Tensor] | None = [] if keep_scores else None
        self.logits: list[Tensor] | None = [] if keep_logits else None
        self._prompts, self._num_beams, self._processors = len(prompt_ids), num_beams, processors
        self._ids = prompt_ids  # The prompt and the tokens of each live beam.
        self._keys: Array = np.arange(self._prompts) << 32

    def run_search(self, search: BeamSearch, runner: Runner) -> None:
        """As the runtime's `run_search`, with the processors called in each step."""
        device = runner.device if ranks_on(runner.device) else torch.device("cpu")
        output, families = OutputLayer(search, runner), Family.all_of(search, device)
        warn = OverruleWarning()
        while not search.done:
            step = search.step()
            ranker = DeviceRanker(search, step, families, device, most_moves(runner))
            parts = [(part.values, part.totals) for part in output.logits(search.live)]
            logits, totals = (torch.cat(column) for column in zip(*parts, strict=True))
            if search.queries[0].options.over_allowed:  # Processors expect log-probabilities.
                totals = log_totals(logits)
            self._rank(ranker, search.live, logits, totals, device)
            search.advance(step, *ranker.finish())
            if ranker.was_overruled:
                warn()

    def _rank(
        self,
        ranker: DeviceRanker,
        live: NodeBatch,
        logits: Tensor,
        totals: Tensor,
        on: torch.device,
    ) -> None:
        """`logits` has a row for each live beam. The processors see `num_beams` for each prompt."""
        firsts = live.prompts.searchsorted(np.arange(self._prompts + 1))
        ranks = np.minimum(np.arange(self._num_beams), np.diff(firsts)[:, None] - 1)
        # The live beam of each of the processors' rows, and the row of each live beam.
        beams = send((firsts[:-1, None] + ranks).flatten().clip(min=0), logits.device)
        rows = send(
            live.prompts * self._num_beams + np.arange(live.size) - firsts[live.prompts], on
        )
        adjusted = shown = None
        if self._processors:
            input_ids = self._extended(live).to(logits.device)[beams]
            adjusted = (logits - totals[:, None])[beams]
            for processor in self._processors:
                adjusted = processor(input_ids, adjusted)
            adjusted = adjusted.to(on)[rows]
        if self.scores is not None:  # One more entry takes the moves that cannot be made.
            shown = torch.full((len(beams) * logits.shape[1] + 1,), -torch.inf, device=on)
        for moves in ranker.scored(logits.to(on), totals.to(on), None, adjusted):
            ranker.add(moves)
            if shown is not None:
                places = (rows[moves.rows] * logits.shape[1] + moves.tokens).where(
                    moves.is_usable, -1
                )
                shown[places] = moves.logprobs.float()
        if self.logits is not None:
            self.logits.append(logits[beams].float())
        if self.scores is not None and shown is not None:
            self.scores.append(shown[:-1].view(len(beams), -1).to(logits.device))

    def _extended(self, live: NodeBatch) -> Tensor:
        device = self._ids.device
        self._ids = self._ids[send(self._keys.searchsorted(live.parent_keys()), device)]
        if live.depths[0]:
            self._ids = torch.cat([self._ids, send(live.tokens, device)[:, None]], 1)
        self._keys = live.keys()
        return self._ids

    def prepend_forced(self, token: int) -> None:
        """A first step that gives `token` all the probability."""
        for steps in (self.scores, self.logits):
            if steps:
                steps.insert(0, torch.full_like(steps[0], -torch.inf))
                steps[0][:, token] = 0
