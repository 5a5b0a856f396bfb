"""The beams of one prompt, from the root to ranked hits."""

import secrets
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gen_plugins.beam.moves import Moves, Step
from gen_plugins.beam.ops import HOST, Ops, Vector
from gen_plugins.beam.options import Options
from gen_plugins.errors import InputError
from gen_plugins.trie.ids import ItemId
from gen_plugins.trie.trie import Trie, contents_of, items_at


@dataclass(frozen=True)
class Hit:
    """One whole sequence of the catalog."""

    items: list[ItemId]  # Every item that has this sequence.
    token_ids: list[int]  # Without EOS.
    logprob: float  # The sum over the generated tokens.
    score: float  # logprob / length ** length_penalty


class Finish(NamedTuple):
    hit: Hit
    eos_token_id: int | None  # None for an item that ends at the token limit.

    @property
    def tokens(self) -> list[int]:
        """All that was generated."""
        return self.hit.token_ids + ([] if self.eos_token_id is None else [self.eos_token_id])


class BeamSearch:
    """Drive it by `while search.width: search.advance(search.step.score(scorer))`.

    Rows are in node order, which is token order, so ties go the same way in every engine.
    """

    remembers_tokens = False  # Set it before the first step to use `token_logprobs`.

    def __init__(
        self, trie: Trie, eos_token_ids: tuple[int, ...], options: Options, ops: Ops = HOST
    ) -> None:
        nodes = contents_of(trie).nodes
        shortest = int(HOST.reach(nodes, np.zeros(1, np.int64))[0])
        if not eos_token_ids and shortest < nodes.depth:
            raise InputError("items of different lengths need an EOS token, and the model has none")
        if options.do_sample and options.seed is None:
            options = replace(options, seed=secrets.randbits(63))
        longest = nodes.depth + bool(eos_token_ids)
        limit = min(options.max_new_tokens or longest, longest)
        live = ops.full(int(shortest <= limit), 0)
        self.step = Step(nodes, live, limit, eos_token_ids, options, ops)
        self._trie = trie
        # Per beam: its log-probability, and for sampling its chance and the key it is ranked by.
        self._logprobs = self._chances = self._keys = ops.full(len(live), 0.0)
        self._taken: list[Moves] = []
        self._pool: list[tuple[Vector, Vector, Vector, Vector]] = []

    @property
    def width(self) -> int:
        """The number of live beams. At 0 the search is over."""
        return len(self.step.live)

    def advance(self, moves: Moves) -> tuple[Vector, Vector]:
        """Keep the best moves. Returns each new row's parent row and token."""
        step, ops = self.step, self.step.ops
        keys = logprobs = chances = self._logprobs[moves.rows] + moves.logprobs
        if step.options.do_sample:
            chances, keys = self._chances[moves.rows] + moves.chances, self._sampling_keys(moves)
        is_end = moves.nodes == step.live[moves.rows]
        ends, onward = ops.indices(is_end), ops.indices(~is_end)
        self._pool.append((moves.nodes[ends], moves.tokens[ends], logprobs[ends], keys[ends]))
        kept = onward[ops.best(keys[onward], step.options.num_beams)]
        if self.remembers_tokens:
            self._taken.append(moves.take(ops.xp.concatenate([kept, ends])))
        if step.room == 1:
            no_eos = ops.full(len(kept), -1)
            self._pool.append((moves.nodes[kept], no_eos, logprobs[kept], keys[kept]))
            kept = kept[:0]
        self._logprobs, self._chances, self._keys = logprobs[kept], chances[kept], keys[kept]
        self.step = replace(step, live=moves.nodes[kept], room=step.room - 1)
        return moves.rows[kept], moves.tokens[kept]

    def _sampling_keys(self, moves: Moves) -> Vector:
        """Gumbel draws, shifted so that the best of a row equals its parent's key.

        The top keys are then a sample of whole items without replacement (Kool, van Hoof and
        Welling, "Stochastic Beams and Where to Find Them", 2019).
        """
        ops, xp = self.step.ops, self.step.ops.xp
        draws = self.step.draws(moves)
        gap = draws - ops.row_max(draws, moves.rows, self.width)[moves.rows]
        with np.errstate(divide="ignore"):
            rest = xp.log(-xp.expm1(gap)) - draws - self._chances[moves.rows]
        return -xp.logaddexp(-self._keys[moves.rows], rest)

    def token_logprobs(self, finishes: list[Finish]) -> list[list[float]]:
        """The log-probability of each token of each finish."""
        known = {
            (node, token): logprob
            for moves in self._taken
            for node, token, logprob in zip(
                moves.nodes.tolist(), moves.tokens.tolist(), moves.logprobs.tolist(), strict=True
            )
        }
        rows = []
        for finish in finishes:
            path = list(accumulate(finish.hit.token_ids, self.step.nodes.walker.step, initial=0))
            rows.append(
                [known[move] for move in zip(path[1:] + path[-1:], finish.tokens, strict=False)]
            )
        return rows

    def results(self) -> list[Finish]:
        """The best ends that were reached, best first."""
        if not self._pool:
            return []
        ops, nodes, options = self.step.ops, self.step.nodes, self.step.options
        columns = zip(*self._pool, strict=True)
        ends, eos, logprobs, keys = (ops.to_host(ops.xp.concatenate(part)) for part in columns)
        lengths = np.searchsorted(nodes.levels, ends, "right") - 1 + (eos >= 0)
        scores = logprobs / lengths ** float(options.length_penalty)
        chosen = np.arange(len(ends))
        if options.do_sample:
            chosen = HOST.best(keys, options.num_beams)
        elif len(ends) > options.num_beams:
            chosen = np.flatnonzero(scores >= HOST.kth_largest(scores, options.num_beams))
        hits = map(
            Hit,
            items_at(self._trie, ends[chosen]),
            nodes.sequences(ends[chosen]).tolist(),
            logprobs[chosen].tolist(),
            scores[chosen].tolist(),
        )
        found = [
            Finish(hit, None if token < 0 else token)
            for hit, token in zip(hits, eos[chosen].tolist(), strict=True)
        ]
        found.sort(key=lambda finish: (-finish.hit.score, finish.hit.token_ids))
        return found[: options.num_beams]
