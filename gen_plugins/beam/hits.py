"""What a search returns."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gen_plugins.beam._hits import make_hits
from gen_plugins.rows.arrays import Array
from gen_plugins.rows.ids import ItemId
from gen_plugins.trie.trie import Trie, view_of


@dataclass(frozen=True)
class Hit:
    """One whole sequence of the catalog, as a search found it.

    Attributes:
        items: The id of every item that has this sequence, in catalog order.
        token_ids: The sequence, without EOS.
        logprob: The sum of the log-probabilities of the generated tokens, EOS included.
        score: What hits are ranked by: `(logprob + bonus) / length ** length_penalty`.
        proven: Whether it is certain that no item outside the list outranks this hit, so that its
            rank is its true one. Always False when sampling, or under `max_per_prefix`.
        token_logprobs: The log-probability of each scored token, EOS included.
        thought_ids: With `think`, the tokens between the prompt and the item.

    Only the first four are compared.

    Example:
        >>> hit = Hit(["sku-17"], [5, 9], logprob=-3.0, score=-1.0)
        >>> hit.items[0], hit.proven
        ('sku-17', False)
    """

    items: list[ItemId]
    token_ids: list[int]
    logprob: float
    score: float
    proven: bool = field(default=False, compare=False, repr=False)
    token_logprobs: list[float] | None = field(default=None, compare=False, repr=False)
    thought_ids: list[int] | None = field(default=None, compare=False, repr=False)


class Found(NamedTuple):
    """One prompt's best sequences as arrays, best first. `hits` turns them into `Hit`s."""

    nodes: Array  # int64 [hits]: where each sequence ends in the trie.
    logprobs: Array  # float64 [hits]
    scores: Array  # float64 [hits]
    proven: Array  # bool [hits]
    lengths: Array  # int64 [hits]: how many tokens were generated, EOS included.
    has_eos: Array  # bool [hits]
    # The next three are [hits, greatest length]. Past a hit's own length they mean nothing.
    tokens: Array  # int64
    token_logprobs: Array  # float64
    beam_ranks: Array  # int64: which of its prompt's live beams wrote the token.
    ran_out_of_nodes: Array  # bool []: whether `max_nodes` ended an exact search.

    def hits(self, trie: Trie) -> list[Hit]:
        ids, starts = view_of(trie).items_at(self.nodes)
        return make_hits(Hit, ids, starts, self)

    def rows(self, table: Array) -> list[list[int]]:
        """`tokens` or `beam_ranks` as a list for each hit, cut to the hit's length."""
        lengths = self.lengths.tolist()
        return [row[:length] for row, length in zip(table.tolist(), lengths, strict=True)]


def warn_if_out_of_nodes(results: Sequence[Found]) -> None:
    if count := sum(bool(found.ran_out_of_nodes) for found in results):
        warnings.warn(
            f"max_nodes ended the exact search of {count:,} of {len(results):,} prompts. They get "
            "the best hits found, and Hit.proven says which are certain",
            UserWarning,
            stacklevel=3,
        )
