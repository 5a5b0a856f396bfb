"""The per-step outputs of `generate`, kept only when they are asked for."""

from itertools import accumulate

import torch
from torch import Tensor

from gen_plugins.beam.moves import Moves, Step
from gen_plugins.beam.search import Finish


class Trace:
    """`scores`, `logits` and `beam_indices`, with `num_beams` rows per prompt."""

    def __init__(self, num_beams: int, *, keep_scores: bool, keep_logits: bool) -> None:
        self.scores: list[Tensor] | None = [] if keep_scores else None
        self.logits: list[Tensor] | None = [] if keep_logits else None
        self._num_beams = num_beams
        self._steps: dict[int, list[Step]] = {}

    def start_step(self, logits: Tensor) -> None:
        if self.logits is not None:
            self.logits.append(logits.float())
        if self.scores is not None:
            self.scores.append(torch.full_like(logits, -torch.inf, dtype=torch.float32))

    def record(self, prompt: int, step: Step, moves: Moves) -> None:
        self._steps.setdefault(prompt, []).append(step)
        if self.scores is not None:
            scores = self.scores[-1][prompt * self._num_beams :]
            values = torch.as_tensor(moves.logprobs).to(scores.device, scores.dtype)
            scores[torch.as_tensor(moves.rows), torch.as_tensor(moves.tokens)] = values

    def prepend_forced(self, token: int) -> None:
        """A first step that gives `token` all the probability."""
        for steps in (self.scores, self.logits):
            if steps:
                steps.insert(0, torch.full_like(steps[0], -torch.inf))
                steps[0][:, token] = 0

    def beam_indices(self, prompt: int, finishes: list[Finish]) -> list[list[int]]:
        """For each finish, the row from which each of its tokens was chosen."""
        steps, first = self._steps.get(prompt, []), prompt * self._num_beams
        rows = {node: first + row for step in steps for row, node in enumerate(step.live.tolist())}
        paths = (
            accumulate(finish.tokens[:-1], steps[0].nodes.walker.step, initial=0)
            for finish in finishes
        )
        return [[rows[node] for node in path] for path in paths]
