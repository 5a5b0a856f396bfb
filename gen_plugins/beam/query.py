"""What one prompt is searched with."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gen_plugins.beam.options import SearchOptions
from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array, Ragged, distinct
from gen_plugins.rows.ids import Ids
from gen_plugins.trie.bonuses import Bonuses
from gen_plugins.trie.trie import Trie, catalog_tokens, view_of
from gen_plugins.trie.walk import Walk


class Query(NamedTuple):
    """One prompt's trie, options and bonuses. The prompt's tokens stay with the engine."""

    trie: Trie
    options: SearchOptions
    bonuses: Bonuses | None = None

    @property
    def scores_end(self) -> bool:
        """Whether the token after an item is scored. By default the catalog decides."""
        score_eos = self.options.score_eos
        return view_of(self.trie).contents.end.is_scored if score_eos is None else score_eos

    @property
    def marks(self) -> tuple[int, ...]:
        """The tokens that end an item besides EOS. A constrained sampler can write none."""
        options = self.options
        is_plain = options.score_eos is None and not (options.over_allowed or options.do_sample)
        return view_of(self.trie).contents.end.marks if is_plain else ()

    def eos(self, eos_token_ids: tuple[int, ...]) -> tuple[int, ...]:
        """The model's EOS ids if an item's end is scored, and otherwise none."""
        return eos_token_ids if self.scores_end else ()

    def walk(self, eos_token_ids: tuple[int, ...]) -> Walk:
        """The trie with the tokens that this query scores after an item."""
        eos = self.eos(eos_token_ids)
        walk = Walk(self.trie, eos, self.marks if eos else ())
        if not eos_token_ids and self.scores_end and walk.shortest < self.trie.max_length:
            raise InputError(
                "items of different lengths need an EOS token, and the model has none. "
                "Set score_eos=False to end each item at its last token"
            )
        return walk

    def softmax_tokens(self, eos_token_ids: tuple[int, ...]) -> Array:
        """The sorted tokens over which `renormalize="catalog"` takes a softmax."""
        return distinct(catalog_tokens(self.trie), np.array((*eos_token_ids, *self.marks), int))

    def limit(self, eos_token_ids: tuple[int, ...]) -> int:
        """The most tokens that a beam can write, its end included."""
        longest = self.trie.max_length + bool(self.eos(eos_token_ids))
        return min(self.options.max_new_tokens or longest, longest)

    @property
    def longest_answer(self) -> int:
        """`limit`, for a model that has an EOS."""
        longest = self.trie.max_length + self.scores_end
        return min(self.options.max_new_tokens or longest, longest)

    @property
    def most_sequences(self) -> int:
        """The most sequences that one id has."""
        return view_of(self.trie).contents.items.most_sequences

    @property
    def widths(self) -> tuple[int, ...]:
        """How many beams stay live after 1, 2, ... tokens. The last value repeats.

        A draw of ids is fair only if it prunes by chance alone, so it needs a beam for each of an
        id's sequences.
        """
        widths = self.options.widths
        return tuple(n * self.most_sequences for n in widths) if self.options.do_sample else widths

    @property
    def needs_every_move(self) -> bool:
        """Whether a beam's best few children are too few: a softmax or a rule needs them all."""
        options = self.options
        has_rules = self.bonuses is not None or options.max_per_prefix is not None
        return has_rules or options.over_allowed or options.do_sample or options.exact

    def most_nodes(self, eos_token_ids: tuple[int, ...]) -> int:
        """The most nodes that the model must run for this search, without looking ahead."""
        sizes = Walk(self.trie, ()).level_sizes[1 : self.limit(eos_token_ids)]
        widths = np.take(self.widths, np.arange(len(sizes)), mode="clip")
        beams = int(np.minimum(sizes, widths).sum())
        return max(beams, min(self.options.node_budget, int(sizes.sum())))

    def scored_ends(self, ids: Ids | None) -> Ragged:
        """For each of `ids`, or each id, the last nodes of the sequences that its score adds up.

        Where no end is scored, "York" already counts all that begins with it, so "York City" under
        the same id is left out.
        """
        ends = view_of(self.trie).ends(ids)
        if self.scores_end or len(ends.values) == len(ends):
            return ends
        owners, paths = (
            np.arange(len(ends)).repeat(ends.lengths),
            Walk(self.trie, ()).paths(ends.values),
        )
        passed = np.isin(
            owners.repeat(paths.lengths) << 32 | paths.values, owners << 32 | ends.values
        )
        return ends.where(paths.where(passed).lengths == 1)

    def no_item_fits(self) -> str | None:
        """If every item is longer than the limit, a message that says so."""
        limit = self.options.max_new_tokens
        if limit is None or (shortest := Walk(self.trie, ()).shortest) <= limit:
            return None
        return f"no item fits within {limit:,} new tokens: the shortest has {shortest:,}"


def warn_if_nothing_fits(queries: Sequence[Query]) -> None:
    for number, query in enumerate(queries):
        if reason := query.no_item_fits():
            warnings.warn(f"Prompt {number} gets no hits, as {reason}", UserWarning, stacklevel=3)
            return
