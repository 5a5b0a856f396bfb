"""The stepwise fallback, for an engine that cannot run a tree: each beam is a one-token request.

The state of the search stays here. For each beam, the engine is asked for the log-probabilities of
the best of some tokens.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gen_plugins.beam.query import Query
from gen_plugins.beam.search import BeamSearch
from gen_plugins.rows.arrays import Ragged, starts_of
from gen_plugins.trie.trie import catalog_tokens
from gen_plugins.trie.walk import EOS


class Question(NamedTuple):
    """What one beam asks. It brings its candidates along, so the engine needs no trie."""

    tokens: bytes  # int32: each EOS id if an item ends here, then the children's tokens.
    sure: int  # This many at the start are wanted whatever they score.
    keep: int  # How many are wanted in all.
    catalog: bytes  # As packed bits, the tokens that the softmax is over. Empty for all.


class Steps:
    def __init__(
        self, query: Query, eos_token_ids: tuple[int, ...], vocab_size: int, rounding: float
    ) -> None:
        self.search, options = BeamSearch([query], eos_token_ids, rounding), query.options
        # Whether every child counts, since all enter each one's score, or a rule reorders them.
        self._needs_all = options.over_allowed or options.do_sample or options.exact
        self._needs_all |= query.bonuses is not None or options.max_per_prefix is not None
        self._catalog = b""
        if options.renormalize == "catalog":
            used = np.zeros(vocab_size, bool)
            used[catalog_tokens(query.trie)] = used[list(eos_token_ids)] = True
            self._catalog = np.packbits(used).tobytes()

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
        paths = walk.paths(live.nodes)
        tails = Ragged(walk.tokens_and_depths(paths.values)[0], paths.starts).tolist()
        rows = tails, pairwise(starts.tolist()), sure.tolist(), self._keep.tolist()
        return [
            (tail, Question(moves.tokens[first:end].tobytes(), own_sure, keep, self._catalog))
            for tail, (first, end), own_sure, keep in zip(*rows, strict=True)
        ]

    def take(self, answers: Sequence[tuple[Sequence[int], Sequence[float]]]) -> None:
        """Advance. An answer has the places in its question's `tokens`, and their scores."""
        places, logprobs = (np.concatenate(column) for column in zip(*answers, strict=True))
        scores = np.full(self._starts[-1], -np.inf)  # A move that was left out cannot win.
        scores[places + np.repeat(self._starts[:-1], self._keep)] = logprobs
        self.search.advance_by(scores)
