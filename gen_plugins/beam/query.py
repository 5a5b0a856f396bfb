"""What one prompt is searched with."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gen_plugins.beam.options import SearchOptions
from gen_plugins.trie.bonuses import Bonuses
from gen_plugins.trie.trie import Trie
from gen_plugins.trie.walk import Walk


class Query(NamedTuple):
    """One prompt's trie, options and bonuses. The prompt's tokens stay with the engine."""

    trie: Trie
    options: SearchOptions
    bonuses: Bonuses | None = None

    def eos(self, eos_token_ids: tuple[int, ...]) -> tuple[int, ...]:
        """The model's EOS ids if this search scores EOS, and otherwise none."""
        return eos_token_ids if self.options.score_eos else ()

    def limit(self, eos_token_ids: tuple[int, ...]) -> int:
        """The most tokens that a beam can write, EOS included."""
        longest = self.trie.max_length + bool(self.eos(eos_token_ids))
        return min(self.options.max_new_tokens or longest, longest)

    def most_nodes(self, eos_token_ids: tuple[int, ...]) -> int:
        """The most nodes that the model must run for this search, without looking ahead."""
        sizes = Walk(self.trie, ()).level_sizes[1 : self.limit(eos_token_ids)]
        widths = np.take(self.options.widths, np.arange(len(sizes)), mode="clip")
        beams = int(np.minimum(sizes, widths).sum())
        return max(beams, min(self.options.node_budget, int(sizes.sum())))

    def no_item_fits(self) -> str | None:
        """If every item is longer than the limit, a message that says so."""
        limit, shortest = self.options.max_new_tokens, Walk(self.trie, ()).shortest
        if limit is None or shortest <= limit:
            return None
        return f"no item fits within {limit:,} new tokens: the shortest has {shortest:,}"


def warn_if_nothing_fits(queries: Sequence[Query]) -> None:
    for number, query in enumerate(queries):
        if reason := query.no_item_fits():
            warnings.warn(f"Prompt {number} gets no hits, as {reason}", UserWarning, stacklevel=3)
            return
