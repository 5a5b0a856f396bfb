"""The fallback: the front end keeps the books, and each live beam is a one-token request."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from gen_plugins.beam.search import BeamSearch, Query
from gen_plugins.rows.arrays import starts_of
from gen_plugins.trie.trie import catalog_tokens
from gen_plugins.trie.walk import EOS, ROOT
from gen_plugins.vllm import wire


class BeamSteps:
    def __init__(self, query: Query, eos_token_ids: tuple[int, ...], vocab_size: int) -> None:
        self._search, self._options = BeamSearch([query], eos_token_ids), query.options
        self._has_rules = query.bonuses is not None or query.options.max_per_prefix is not None
        self._tails: dict[int, list[int]] = {ROOT: []}  # The tokens of each live node.
        self._catalog = b""
        if query.options.renormalize == "catalog":
            used = np.zeros(vocab_size, bool)
            used[catalog_tokens(query.trie)] = used[list(eos_token_ids)] = True
            self._catalog = np.packbits(used).tobytes()

    def plan(self) -> list[tuple[list[int], wire.BeamStep]]:
        """For each live beam, its tokens and what it asks of the sampler."""
        options, moves = self._options, self._search.moves(self._search.live)
        starts = starts_of(moves.counts)
        ends, onward = (
            np.add.reduceat(flags, starts[:-1], dtype=np.int64)
            for flags in (moves.kinds == EOS, moves.onward)
        )
        # Only a beam's best `num_beams` children can survive, unless all enter each one's score,
        # some end an item while others go on, or a boost or a cap changes their order.
        is_mixed = (onward > 0) & (ends + onward < moves.counts)
        needs_all = is_mixed | options.over_allowed | options.do_sample | self._has_rules
        keep = np.where(needs_all, moves.counts, np.minimum(moves.counts, ends + options.num_beams))
        self._moves, self._keep = moves, keep
        rows = self._tails.values(), pairwise(starts.tolist()), ends.tolist(), keep.tolist()
        return [
            (tail, wire.BeamStep(moves.tokens[first:end].tobytes(), sure, kept, self._catalog))
            for tail, (first, end), sure, kept in zip(*rows, strict=True)
        ]

    def take(self, answers: Sequence[tuple[Sequence[int], Sequence[float]]]) -> BeamSearch:
        """Advance by the places and log-probabilities that each step was answered with."""
        places, scores = (np.concatenate(column) for column in zip(*answers, strict=True))
        places = places + np.repeat(starts_of(self._moves.counts)[:-1], self._keep)
        order, search = np.argsort(places), self._search
        search.advance(search.step(self._moves.take(places[order], self._keep), scores[order]))
        live = search.live
        moved = zip(live.nodes.tolist(), live.parents.tolist(), live.tokens.tolist(), strict=True)
        self._tails = {node: [*self._tails[parent], token] for node, parent, token in moved}
        return search
