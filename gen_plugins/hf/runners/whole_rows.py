"""Runs a search for `generate`'s logits processors and per-step outputs, which see every logit.

Both expect `num_beams` rows for each prompt. A spare row repeats a live one, and its result is not
read.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.beam.ranking import Shortlist
from gen_plugins.beam.search import BeamSearch
from gen_plugins.hf.processor import OVERRULED
from gen_plugins.kernels.device import fetch, send
from gen_plugins.kernels.totals import log_totals
from gen_plugins.rows.arrays import Array
from gen_plugins.runtime.output_layer import OutputLayer
from gen_plugins.runtime.runner import Runner
from gen_plugins.trie.walk import EOS, FINISH, TOO_LONG, TWIN, Moves

_BANNED = -1e29  # Processors ban with -inf or the lowest float, and the ranker clips at -1e30.


class WholeRows:
    def __init__(
        self,
        prompt_ids: Tensor,
        num_beams: int,
        min_length: int,
        processors: Sequence[Callable[[Tensor, Tensor], Tensor]],
        *,
        keep_scores: bool,
        keep_logits: bool,
    ) -> None:
        self.scores: list[Tensor] | None = [] if keep_scores else None
        self.logits: list[Tensor] | None = [] if keep_logits else None
        self._prompts, self._num_beams, self._processors = len(prompt_ids), num_beams, processors
        self._ids, self._min_length = prompt_ids, min_length  # Each live beam's prompt and tokens.
        self._keys: Array = np.arange(self._prompts) << 32
        self._was_overruled = False

    def run_search(self, search: BeamSearch, runner: Runner) -> None:
        """As the runtime's `run_search`, with the processors called in each step."""
        output = OutputLayer(search, runner)
        while not search.done:
            ranker = search.ranker(step := search.step())
            ranker.add_scores(self._scores(search, output))
            shortlist, is_broken = ranker.finish()
            search.advance(step, shortlist[:, Shortlist(*shortlist).logprobs > _BANNED], is_broken)
        if self._was_overruled:
            warnings.warn(OVERRULED, UserWarning, stacklevel=2)

    def _scores(self, search: BeamSearch, output: OutputLayer) -> Array:
        """float64 [moves]: run the live beams, and score their moves after the processors."""
        live, eos = search.live, search.eos_token_ids
        parts = [(part.values, part.totals) for part in output.logits(live)]
        logits, totals = (torch.cat(column) for column in zip(*parts, strict=True))
        if over_allowed := search.queries[0].options.over_allowed:
            totals = log_totals(logits)  # Processors expect log-probabilities.
        # The live beam of each of the processors' rows, and the row of each live beam.
        firsts, device = live.prompts.searchsorted(np.arange(self._prompts + 1)), logits.device
        ranks = np.minimum(np.arange(self._num_beams), np.diff(firsts)[:, None] - 1)
        beams = send((firsts[:-1, None] + ranks).flatten().clip(min=0), device)
        own = live.prompts * self._num_beams + np.arange(live.size) - firsts[live.prompts]

        moves, table = search.moves(live), (logits - totals[:, None])[beams]
        at = tuple(send(np.stack([own[moves.rows()], moves.tokens]), device))
        scores = fetch(table[at]).astype(np.float64)
        if self._processors:
            input_ids = self._extended(live).to(device)[beams]
            for processor in self._processors:
                table = processor(input_ids, table)
            may_end = fetch((table[send(own, device)][:, list(eos)] > _BANNED).any(1))
            scores = self._without_banned(moves, scores, fetch(table[at].float()), may_end)
        if self.logits is not None:
            self.logits.append(logits[beams].float())
        if self.scores is not None:
            self.scores.append(_shown(table, own, moves, scores, eos, over_allowed=over_allowed))
        return scores

    def _without_banned(self, moves: Moves, raw: Array, scores: Array, may_end: Array) -> Array:
        """A beam that the processors would leave with no move keeps its `raw` scores."""
        rows = moves.rows()
        # What bans EOS also bans the other ways to end: by a mark, or at an item's last token.
        scores[(moves.kinds == EOS) & ~may_end[rows]] = -np.inf
        if self._ids.shape[1] + 1 < self._min_length:
            scores[np.isin(moves.kinds, (FINISH, TWIN))] = -np.inf
        is_stuck = np.bincount(rows, (moves.kinds != TOO_LONG) & ~(scores <= _BANNED)) == 0
        self._was_overruled |= bool(is_stuck.any())
        return np.where(is_stuck[rows], raw, scores)

    def _extended(self, live: NodeBatch) -> Tensor:
        device = self._ids.device
        self._ids = self._ids[send(self._keys.searchsorted(live.parent_keys()), device)]
        if live.depths[0]:
            self._ids = torch.cat([self._ids, send(live.tokens, device)[:, None]], 1)
        self._keys = live.keys()
        return self._ids

    def insert_certain(self, step: int, token: int) -> None:
        """Add a step that the search did not take, in which `token` has all the probability."""
        for steps in (self.scores, self.logits):
            if steps:
                steps.insert(step, torch.full_like(steps[0], -torch.inf))
                steps[step][:, token] = 0


def _shown(
    like: Tensor,
    own: Array,
    moves: Moves,
    scores: Array,
    eos: tuple[int, ...],
    *,
    over_allowed: bool,
) -> Tensor:
    """A step of `output_scores`. EOS stands for a mark there, as it does in the sequences."""
    rows, tokens = moves.rows(), moves.tokens.astype(np.int64)
    if over_allowed:
        totals = np.full(len(own), -np.inf)
        np.logaddexp.at(totals, rows, np.where(moves.kinds == TWIN, -np.inf, scores))
        scores = scores - totals[rows]
    tokens[(moves.kinds == EOS) & ~np.isin(tokens, eos)] = eos[:1]
    places = send(own[rows] * like.shape[1] + tokens, like.device)
    values = np.where(moves.kinds == TOO_LONG, -np.inf, scores).astype(np.float32)
    shown = torch.full((like.numel(),), -torch.inf, device=like.device)
    return shown.scatter_reduce_(0, places, send(values, like.device), "amax").view(like.shape)
