"""Steps for those who see every logit: `generate`'s logits processors and per-step outputs.

Both rely on `num_beams` rows for each prompt. A spare row repeats a live one, and what comes of it
is not read.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.passes import Pass
from gen_plugins.beam.ranking import Step
from gen_plugins.beam.search import BeamSearch
from gen_plugins.kernels.device import send
from gen_plugins.kernels.scoring import Scorer, for_ranking, look_up
from gen_plugins.rows.arrays import Array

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
        self._names: Array = np.arange(self._prompts) << 32

    def step(self, search: BeamSearch, scorer: Scorer, ran: Pass, logits: Tensor) -> Step:
        device, owners = logits.device, ran.places.prompts
        firsts = np.searchsorted(owners, np.arange(self._prompts + 1))
        ranks = np.minimum(np.arange(self._num_beams), np.diff(firsts)[:, None] - 1)
        spread = send((firsts[:-1, None] + ranks).flatten().clip(min=0), device)
        places = owners * self._num_beams + np.arange(len(owners)) - firsts[owners]
        table, adjusted = scorer.table(logits, ran), None
        scores, ops = for_ranking(look_up(table, ran.moves))
        if self._processors:
            input_ids, table = self._extended(ran).to(device)[spread], table[spread]
            for processor in self._processors:
                table = processor(input_ids, table)
            adjusted, _ = for_ranking(look_up(table[send(places, device)], ran.moves))
        step = search.step(ran.moves, scores, adjusted=adjusted, ops=ops)
        if self.logits is not None:
            self.logits.append(logits[spread].float())
        if self.scores is not None:
            kept = torch.as_tensor(ops.xp.where(step.usable, step.logprobs, -np.inf))
            shown = torch.full((len(spread), logits.shape[1]), -torch.inf, device=device)
            at = (send(a, device) for a in (places[ran.moves.rows()], ran.moves.tokens))
            shown[tuple(at)] = kept.float().to(device)
            self.scores.append(shown)
        return step

    def _extended(self, ran: Pass) -> Tensor:
        places, device = ran.places, self._ids.device
        self._ids = self._ids[send(np.searchsorted(self._names, places.parent_names()), device)]
        if places.depths[0]:
            self._ids = torch.cat([self._ids, send(places.tokens, device)[:, None]], 1)
        self._names = places.names()
        return self._ids

    def prepend_forced(self, token: int) -> None:
        """A first step that gives `token` all the probability."""
        for steps in (self.scores, self.logits):
            if steps:
                steps.insert(0, torch.full_like(steps[0], -torch.inf))
                steps[0][:, token] = 0
