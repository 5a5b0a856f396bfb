"""The stepwise fallback, for an engine that cannot run a tree: each beam is a one-token request.

The state of the search or the score stays here. For each beam, the engine is asked for the
log-probabilities of the best of some tokens.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gen_plugins.beam.cover import Cover
from gen_plugins.beam.query import Query
from gen_plugins.beam.search import BeamSearch
from gen_plugins.rows.arrays import Array, Ragged, starts_of
from gen_plugins.trie.trie import catalog_tokens
from gen_plugins.trie.walk import EOS, Moves, Walk

# The answer to a `Question`: places in its `tokens`, and their log-probabilities.
Answer = tuple[Sequence[int], Sequence[float]]


class Question(NamedTuple):
    """What one beam asks. It brings its candidates along, so the engine needs no trie."""

    tokens: bytes  # int32: each EOS id if an item ends here, then the children's tokens.
    sure: int  # This many at the start are wanted whatever they score.
    keep: int  # How many are wanted in all.
    catalog: bytes  # As packed bits, the tokens that the softmax is over. Empty for all.


class Steps:
    """A search, a level at a time."""

    def __init__(
        self, query: Query, eos_token_ids: tuple[int, ...], vocab_size: int, rounding: float
    ) -> None:
        self.search, options = BeamSearch([query], eos_token_ids, rounding), query.options
        # Whether every child counts, since all enter each one's score, or a rule reorders them.
        self._needs_all = options.over_allowed or options.do_sample or options.exact
        self._needs_all |= query.bonuses is not None or options.max_per_prefix is not None
        self._catalog = _catalog(query, eos_token_ids, vocab_size)

    def questions(self) -> list[tuple[list[int], Question]]:
        """For each live beam, its tokens and its question."""
        search, live = self.search, self.search.live
        moves, walk = search.moves(live), search.walks[0]
        starts = starts_of(moves.counts)
        sure, onward = (
            np.add.reduceat(flags, starts[:-1], dtype=np.int64)
            for flags in (moves.kinds == EOS, moves.onward)
        )
        # Only a beam's best children can make the shortlist, unless some of them end an item
        # while others go on.
        is_mixed = (onward > 0) & (sure + onward < moves.counts)
        best = np.minimum(moves.counts, sure + search.step().limits.max())
        self._keep, self._starts = np.where(is_mixed | self._needs_all, moves.counts, best), starts
        return _questions(walk, live.nodes, moves, sure, self._keep, self._catalog)

    def take(self, answers: Sequence[Answer]) -> None:
        """Advance, given the answer to each question."""
        self.search.advance_by(_scores(answers, self._starts, self._keep))


class ScoreSteps:
    """A score. The prompt goes alone, so that the nodes then find it in the prefix cache.

    Args:
        ends: int64 [sequences], the nodes where the sequences to score end.
        width: How many questions are asked at a time.
    """

    def __init__(
        self, query: Query, ends: Array, eos_token_ids: tuple[int, ...], vocab_size: int, width: int
    ) -> None:
        search = BeamSearch([query], eos_token_ids)
        self._cover, self._walk = Cover(search, [ends]), search.walks[0]
        self._catalog = _catalog(query, eos_token_ids, vocab_size)
        self._over_allowed, self._width = query.options.over_allowed, width
        self._rows = np.arange(1)  # Of the cover's nodes: those to ask about next.
        self._scores: list[Array] = []

    @property
    def done(self) -> bool:
        return not len(self._rows)

    def questions(self) -> list[tuple[list[int], Question]]:
        """For each of the next nodes, its tokens and its question."""
        nodes, moves = self._cover.nodes.nodes[self._rows], self._cover.moves.of_rows(self._rows)
        sure = np.zeros_like(moves.counts)
        return _questions(self._walk, nodes, moves, sure, moves.counts, self._catalog)

    def take(self, answers: Sequence[Answer]) -> None:
        """Advance, given the answer to each question."""
        counts, first = self._cover.moves.counts[self._rows], self._rows[-1] + 1
        self._scores.append(_scores(answers, starts_of(counts), counts))
        self._rows = np.arange(first, min(first + self._width, self._cover.nodes.size))

    def logprobs(self) -> Array:
        """float64 [sequences], once it is done."""
        scores, counts = np.concatenate(self._scores), self._cover.moves.counts
        if self._over_allowed:
            totals = np.logaddexp.reduceat(scores, starts_of(counts)[:-1])
            scores -= np.where(totals == -np.inf, 0, totals).repeat(counts)
        tokens = self._cover.scored_tokens()
        return np.add.reduceat(scores[tokens.moves].max(1), starts_of(tokens.counts)[:-1])


def _catalog(query: Query, eos_token_ids: tuple[int, ...], vocab_size: int) -> bytes:
    if query.options.renormalize != "catalog":
        return b""
    used = np.zeros(vocab_size, bool)
    used[catalog_tokens(query.trie)] = used[list(eos_token_ids)] = True
    return np.packbits(used).tobytes()


def _questions(
    walk: Walk, nodes: Array, moves: Moves, sure: Array, keep: Array, catalog: bytes
) -> list[tuple[list[int], Question]]:
    paths = walk.paths(nodes)
    tails = Ragged(walk.tokens_and_depths(paths.values)[0], paths.starts).tolist()
    rows = tails, pairwise(starts_of(moves.counts).tolist()), sure.tolist(), keep.tolist()
    return [
        (tail, Question(moves.tokens[first:end].tobytes(), own_sure, own_keep, catalog))
        for tail, (first, end), own_sure, own_keep in zip(*rows, strict=True)
    ]


def _scores(answers: Sequence[Answer], starts: Array, keep: Array) -> Array:
    """float64 [moves]. A move that was left out gets -inf, so that it cannot win."""
    places, logprobs = (np.concatenate(column) for column in zip(*answers, strict=True))
    scores = np.full(starts[-1], -np.inf)
    scores[places + np.repeat(starts[:-1], keep)] = logprobs
    return scores
