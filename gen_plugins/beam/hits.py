"""What a search returns."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from gen_plugins.beam._hits import make_hits
from gen_plugins.beam.query import Query
from gen_plugins.rows.arrays import Array, Ragged, starts_of
from gen_plugins.rows.ids import ItemId
from gen_plugins.trie.trie import Trie, view_of
from gen_plugins.trie.view import items_of_siblings


@dataclass(frozen=True)
class Hit:
    """One whole sequence of the catalog, as a search found it.

    Attributes:
        items: The id of every item that has this sequence, in catalog order. An id with several
            sequences is listed only in its best hit.
        token_ids: The sequence, without EOS.
        logprob: The sum of the log-probabilities of the item's tokens, and of its end if that
            is scored.
        score: What hits are ranked by: `(logprob + bonus) / length ** length_penalty`.
        proven: Whether it is certain that no item outside the list outranks this hit, so that its
            rank is its true one. Always False when sampling, or under `max_per_prefix`.
        token_logprobs: The log-probability of each scored token.
        thought_ids: With `think`, the tokens between the prompt and the item.

    Only the first four are compared.

    Examples:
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
    """The best sequences as arrays, best first: one prompt's, or a batch's, prompt by prompt."""

    nodes: Array  # int64 [hits]: where each sequence ends in the trie.
    logprobs: Array  # float64 [hits]
    scores: Array  # float64 [hits]
    proven: Array  # bool [hits]
    lengths: Array  # int64 [hits]: how many tokens were scored, the end included.
    has_eos: Array  # bool [hits]: whether the last of those is EOS or a mark.
    # The next three are [hits, greatest length]. Past a hit's own length they mean nothing.
    tokens: Array  # int64
    token_logprobs: Array  # float64
    beam_ranks: Array  # int64: which of its prompt's live beams wrote the token.
    ran_out_of_nodes: Array  # bool []: whether `max_nodes` ended an exact search.

    def part(self, rows: slice, ran_out_of_nodes: Array) -> "Found":
        width = self.lengths[rows].max(initial=0)
        columns = (own[rows] if own.ndim == 1 else own[rows, :width] for own in self[:-1])
        return Found(*columns, ran_out_of_nodes)  # type: ignore[call-arg]

    def hits(self, trie: Trie) -> list[Hit]:
        return self.hits_of_each([trie], np.array([0, len(self.nodes)]))[0]

    def hits_of_each(self, tries: Sequence[Trie], starts: Array) -> list[list[Hit]]:
        """Each prompt's hits, given its trie and where its rows start (int64 [prompts + 1])."""
        ids, counts, first = [], [], 0
        for _, siblings in groupby(map(view_of, tries), lambda view: view.wide):
            views = list(siblings)
            own = starts[first : (first := first + len(views)) + 1]
            found = items_of_siblings(views, Ragged(self.nodes[own[0] : own[-1]], own - own[0]))
            ids += found[0]
            counts.append(np.diff(found[1]))
        hits = make_hits(Hit, ids, starts_of(np.concatenate(counts)), self)
        return [
            hits[first:end] if view_of(trie).aliases is None else each_id_once(hits[first:end])
            for trie, (first, end) in zip(tries, pairwise(starts.tolist()), strict=True)
        ]

    def generated(self, query: Query, eos_token_ids: tuple[int, ...]) -> list[list[int]]:
        """Each hit's tokens as a model's answer, which ends with EOS and never with a mark."""
        rows, options = self.rows(self.tokens), query.options
        if options.score_eos is not None or not eos_token_ids:
            return rows
        for row, has_end in zip(rows, self.has_eos.tolist(), strict=True):
            if has_end and row[-1] not in eos_token_ids:
                row[-1] = eos_token_ids[0]
            elif not has_end and len(row) != options.max_new_tokens:
                row.append(eos_token_ids[0])
        return rows

    def rows(self, table: Array) -> list[list[int]]:
        """`tokens` or `beam_ranks` as a list for each hit, cut to the hit's length."""
        lengths = self.lengths.tolist()
        return [row[:length] for row, length in zip(table.tolist(), lengths, strict=True)]


def each_id_once(hits: Iterable[Hit]) -> list[Hit]:
    """Take each id out of all but the first hit that has it, and drop hits that are left empty."""
    listed: set[ItemId] = set()
    kept = []
    for hit in hits:
        if items := [item for item in hit.items if item not in listed]:
            kept.append(hit if len(items) == len(hit.items) else replace(hit, items=items))
            listed.update(items)
    return kept


def warn_if_out_of_nodes(results: Sequence[Found] | Array) -> None:
    """`results` has each prompt's `Found`, or just its `ran_out_of_nodes`."""
    if count := sum(bool(getattr(own, "ran_out_of_nodes", own)) for own in results):
        warnings.warn(
            f"max_nodes ended the exact search of {count:,} of {len(results):,} prompts. They get "
            "the best hits found, and Hit.proven says which are certain",
            UserWarning,
            stacklevel=3,
        )
