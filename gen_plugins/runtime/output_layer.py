"""From a batch of nodes to log-probabilities: which logits are computed, and what they sum over.

Under `renormalize`, only some tokens enter a softmax. The output layer is then *narrowed* to their
rows, which for a catalog of IDs is a small part of the vocabulary.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.nodes import NodeBatch, run_starts
from gen_plugins.beam.search import BeamSearch
from gen_plugins.errors import InputError
from gen_plugins.kernels.device import row_numbers, send
from gen_plugins.kernels.totals import log_totals
from gen_plugins.runtime.columns import Columns
from gen_plugins.runtime.runner import Head, Runner, with_rows
from gen_plugins.trie.fit import check_model
from gen_plugins.trie.trie import catalog_tokens
from gen_plugins.trie.walk import Moves

_FEW_MOVES = 1024  # Up to this many, listing the moves is the cheapest way to learn their tokens.


class Logits(NamedTuple):
    """One part of a batch's logits. A log-probability is a value less its row's log-sum-exp."""

    rows: slice  # Which nodes of the batch these are.
    values: Tensor  # [rows, columns]
    totals: Tensor  # float32 [rows]: that log-sum-exp, or 0 under `renormalize=True`.
    columns: Columns | None  # None for the whole vocabulary.


class OutputLayer:
    """Serves one search or one score.

    A narrowed layer's rows are copied when the columns change, and dropped when the call ends. So
    weights that change between two calls are always seen.
    """

    def __init__(self, search: BeamSearch, runner: Runner) -> None:
        self._search, self._runner = search, runner
        self._last_union: dict[tuple[Columns, ...], Columns] = {}
        self._head: tuple[Columns | None, Head] | None = None
        kinds = [
            query.options.renormalize
            and (query.options.renormalize, walk.unfiltered, walk.eos, query.marks)
            for query, walk in zip(search.queries, search.walks, strict=True)
        ]
        # A number for each prompt. Adjacent prompts whose softmax has the same tokens share theirs.
        self._kinds = np.cumsum([0, *(one != other for one, other in pairwise(kinds))])
        self.vocab_size = 0
        if runner.vocab_size is not None:
            self._check_tries(runner.vocab_size)

    def _check_tries(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        for query in dict(zip(self._search.walks, self._search.queries, strict=True)).values():
            check_model(query.trie, query.eos(self._search.eos_token_ids), vocab_size)
            if max(query.marks, default=0) >= vocab_size:
                raise InputError("the trie was built for a tokenizer larger than the model's")

    def _runs(self, nodes: NodeBatch) -> Iterator[tuple[int, slice]]:
        """For each run of nodes whose softmax has the same tokens, one prompt, and the rows."""
        firsts = np.flatnonzero(run_starts(self._kinds[nodes.prompts])).tolist()
        for first, end in pairwise([*firsts, nodes.size]):
            yield int(nodes.prompts[first]), slice(first, end)

    def logits(self, nodes: NodeBatch) -> Iterator[Logits]:
        """Run the nodes, and yield their logits in parts."""
        for rows, values, columns in self.parts(nodes):
            yield Logits(rows, values, self.totals(nodes.take(rows), values, columns), columns)
            del values

    def parts(self, nodes: NodeBatch) -> Iterator[tuple[slice, Tensor, Columns | None]]:
        """The same without the totals."""
        columns = self._columns(nodes) if self._runner.can_narrow else None
        if columns is not None and 2 * len(columns) > self.vocab_size:
            columns = None  # Copying so many rows would cost more than it saves.
        if self._head is None or self._head[0] is not columns:
            self._head = None  # Frees the old rows first.
            self._head = columns, self._runner.output_layer(columns)
        for rows, values in with_rows(self._runner.run(nodes, self._head[1])):
            if not self.vocab_size:
                self._check_tries(values.shape[1])
            yield rows, values, columns
            del values

    def scores(self, nodes: NodeBatch, moves: Moves) -> Tensor:
        """float32 [moves]: run the nodes, and give each of their moves' log-probability.

        Where the softmax is over the allowed tokens, these are logits, and the caller applies it.
        """
        parts, first = [], 0
        for rows, values, totals, columns in self.logits(nodes):
            counts = moves.counts[rows]
            tokens = moves.tokens[first : (first := first + int(counts.sum()))]
            places = tokens if columns is None else columns.tokens.searchsorted(tokens)
            owners = row_numbers(counts, values.device)
            parts.append(
                values[owners, send(places, values.device).long()].float() - totals[owners]
            )
            del values
        return torch.cat(parts)

    def _catalog(self, prompt: int) -> Columns:
        """The tokens of the prompt's catalog before any filter, EOS and any marks."""
        query = self._search.queries[prompt]
        tokens, ends = catalog_tokens(query.trie), (*self._search.eos_token_ids, *query.marks)
        # An item that a filter hides, or an EOS that is not scored, may be beyond the vocabulary.
        return Columns.of(tokens, ends, self.vocab_size)

    def _columns(self, nodes: NodeBatch) -> Columns | None:
        """The tokens whose logits the nodes need, or None for all."""
        parts: list[Columns] = []
        for prompt, rows in self._runs(nodes):
            if not (renormalize := self._search.queries[prompt].options.renormalize):
                return None
            parts += (
                [self._catalog(prompt)]
                if renormalize == "catalog"
                else self._allowed(prompt, nodes.take(rows))
            )
        if len(key := tuple(dict.fromkeys(parts))) == 1:
            return key[0]
        if key not in self._last_union:
            self._last_union = {key: Columns(*(part.tokens for part in key))}
        return self._last_union[key]

    def _allowed(self, prompt: int, nodes: NodeBatch) -> list[Columns]:
        """The tokens of the nodes' moves or, where those are many, of their whole levels."""
        walk = self._search.walks[prompt]
        if (count := self._search.fan_outs(nodes).sum()) > _FEW_MOVES:
            depths = np.unique(nodes.depths).tolist()
            tokens = map(walk.level_tokens, depths)
            levels = [Columns.of(own, walk.eos, self.vocab_size) for own in tokens]
            if sum(map(len, levels)) <= 2 * count:
                return levels
        return [Columns(self._search.moves(nodes).tokens)]

    def sums_whole_rows(self, nodes: NodeBatch, width: int) -> bool:
        """Whether each node's total is over all of its `width` logits."""
        kinds = ((n, self._search.queries[n].options.renormalize) for n, _ in self._runs(nodes))
        return all(not k or (k == "catalog" and len(self._catalog(n)) == width) for n, k in kinds)

    def totals(self, nodes: NodeBatch, values: Tensor, columns: Columns | None) -> Tensor:
        """float32 [nodes]: the log-sum-exp of each row, over what its `renormalize` says."""
        totals = []
        for prompt, rows in self._runs(nodes):
            renormalize, own = self._search.queries[prompt].options.renormalize, values[rows]
            if renormalize is True:
                totals.append(own.new_zeros(len(own), dtype=torch.float32))
            elif not renormalize or len(catalog := self._catalog(prompt)) == own.shape[1]:
                totals.append(log_totals(own))
            else:
                places = catalog.on(own.device)
                if columns is not None:
                    places = torch.searchsorted(columns.on(own.device), places)
                totals.append(log_totals(own, places))
        return totals[0] if len(totals) == 1 else torch.cat(totals)
