"""The part of the trees that must be run to score chosen items, and how their scores add up."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.beam.options import MAX_BEAMS, SearchOptions
from gen_plugins.beam.per_prompt import items_of_each
from gen_plugins.beam.query import Query
from gen_plugins.beam.search import BeamSearch
from gen_plugins.rows.arrays import Array, Ragged, distinct, starts_of
from gen_plugins.trie.trie import Trie, view_of
from gen_plugins.trie.walk import EOS, ONWARD, ROOT, TWIN, Moves, Walk


def scored_items(
    tries: Sequence[Trie], items: Any, options: SearchOptions
) -> tuple[list[Query], list[Ragged]]:
    """Check a score's `items`, and give each prompt's query and `Query.scored_ends`.

    A query's width and length are those of its items, so that it shows what memory they need.
    """
    made: dict[tuple[int, int], tuple[Query, Ragged]] = {}
    each = []
    for trie, (name, ids) in zip(tries, items_of_each(items, len(tries)), strict=True):
        if (key := (id(trie), id(ids))) not in made:
            if ids is not None:
                view_of(trie).check_known(ids, name)
            ends = Query(trie, options).scored_ends(ids)
            deepest = Walk(trie, ()).tokens_and_depths(ends.values.max(initial=ROOT))[1]
            sizes = {"num_beams": min(len(ends.values) or 1, MAX_BEAMS)}
            sizes["max_new_tokens"] = int(deepest) + 1
            made[key] = Query(trie, options.changed(**sizes)), ends
        each.append(made[key])
    return [query for query, _ in each], [ends for _, ends in each]


class ScoredTokens(NamedTuple):
    """Which of a cover's moves make up each sequence, a row for each scored token."""

    moves: Array  # int64 [tokens, ends]: a token counts as the best of these. Only ends differ.
    counts: Array  # int64 [sequences]: how many rows each sequence has.


class Cover:
    """The nodes from each prompt's root to its chosen items, each listed once, and their moves.

    Args:
        search: It gives each prompt's trie and options, and is not advanced.
        ends: For each prompt, int64 [sequences]: the nodes where its chosen sequences end.
    """

    def __init__(self, search: BeamSearch, ends: Sequence[Array]) -> None:
        self._ends = np.array([len(walk.eos) for walk in search.walks])  # Moves that end an item.
        nodes, paths = [], []
        for _, run in groupby(range(len(ends)), lambda prompt: search.walks[prompt].unfiltered):
            prompts = np.array(list(run))
            walk, own = search.walks[prompts[0]], [ends[prompt] for prompt in prompts]
            path, owners = walk.paths(np.concatenate(own)), prompts.repeat(list(map(len, own)))
            paths.append(Ragged(owners.repeat(path.lengths) << 32 | path.values, path.starts))
            keys = distinct(paths[-1].values, prompts << 32 | ROOT)
            numbers = keys & 0xFFFFFFFF
            steps = walk.parents(numbers), *walk.tokens_and_depths(numbers)
            nodes.append(NodeBatch(keys >> 32, numbers, *steps))
        self._paths, passed = Ragged.join(paths), NodeBatch.join(nodes)
        # The node where a sequence ends is run only if the token after it is scored.
        is_run = (self._ends[passed.prompts] > 0) | np.isin(passed.keys(), passed.parent_keys())
        self.nodes = passed.take(np.flatnonzero(is_run))
        if search.queries[0].options.over_allowed:  # Every move enters the softmax.
            moves = search.moves(self.nodes)
            rows, kept = moves.rows(), np.flatnonzero(moves.kinds != TWIN)
        else:
            moves, rows = self._along_the_paths(search, passed.take(np.flatnonzero(passed.depths)))
            kept = np.argsort(rows, kind="stable")
        self.moves = moves.take(kept, np.bincount(rows[kept], minlength=self.nodes.size))

    def _along_the_paths(self, search: BeamSearch, children: NodeBatch) -> tuple[Moves, Array]:
        """The moves that end an item, then those to `children`, and the row of each."""
        ends = search.moves(self.nodes, only_ends=True)
        onward = children.tokens, children.nodes, np.full(children.size, ONWARD)
        pairs = zip(ends[1:], onward, strict=True)
        columns = (np.concatenate(pair, dtype=pair[0].dtype, casting="unsafe") for pair in pairs)
        rows = np.append(ends.rows(), self.nodes.keys().searchsorted(children.parent_keys()))
        return Moves(ends.counts, *columns), rows

    def parts(self, most_leaves: int) -> Iterator[Array]:
        """Cut `nodes` into sets of rows, each with `most_leaves` leaves and all their ancestors.

        Leaves are taken in the order of their tokens, so two parts share at most one path.
        """
        if len(self._paths) <= most_leaves:
            yield np.arange(self.nodes.size)
            return
        paths = leaf_paths(self.nodes)
        paths = paths[np.lexsort(paths.T[::-1])]
        for first in range(0, len(paths), most_leaves):
            yield distinct(paths[first : first + most_leaves].ravel())

    def scored_tokens(self) -> ScoredTokens:
        nodes, moves, paths = self.nodes, self.moves, self._paths
        children = np.flatnonzero(moves.kinds != EOS)
        keys = nodes.prompts[moves.rows()[children]] << 32 | moves.targets[children]
        found, lasts = children[np.searchsorted(keys, paths.values), None], paths.starts[1:] - 1
        ends, width = self._ends[paths.values[lasts] >> 32], max(self._ends.max(), 1)
        scored = np.flatnonzero(ends)
        rows = np.searchsorted(nodes.keys(), paths.values[lasts[scored]])
        endings = starts_of(moves.counts)[rows, None] + np.arange(width) % ends[scored, None]
        found = np.insert(found.repeat(width, 1), lasts[scored] + 1, endings, 0)
        return ScoredTokens(found, paths.lengths + (ends > 0))


def leaf_paths(nodes: NodeBatch, leaves: Array | None = None) -> Array:
    """int64 [leaves, greatest depth + 1]: the rows of `nodes` from a root down to each leaf.

    A shorter path repeats its leaf. `nodes` must hold the ancestors of each node. `leaves` are
    rows, and by default those that have no child among `nodes`.
    """
    parents = np.searchsorted(nodes.keys(), nodes.parent_keys())
    at = (
        np.setdiff1d(np.arange(nodes.size), parents[nodes.depths > 0]) if leaves is None else leaves
    )
    paths = np.empty((len(at), nodes.depths[at].max() + 1), np.int64)
    for depth in reversed(range(paths.shape[1])):
        paths[:, depth] = at = np.where(nodes.depths[at] > depth, parents[at], at)
    return paths
