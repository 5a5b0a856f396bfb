"""The part of the trees that must be run to score chosen items, and how their scores add up."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.beam.search import BeamSearch
from gen_plugins.rows.arrays import Array, Ragged, distinct, starts_of
from gen_plugins.trie.walk import EOS, ROOT, TWIN


class ScoredTokens(NamedTuple):
    """Which of a cover's moves make up each sequence, a row for each token, EOS included."""

    moves: Array  # int64 [tokens, EOS ids]: a token counts as the best of these. Only EOS differs.
    counts: Array  # int64 [sequences]: how many rows each sequence has.


class Cover:
    """The nodes from each prompt's root to its chosen items, each listed once, and their moves.

    Args:
        search: It gives each prompt's trie and options, and is not advanced.
        ends: For each prompt, int64 [sequences]: the nodes where its chosen sequences end.
    """

    def __init__(self, search: BeamSearch, ends: Sequence[Array]) -> None:
        self._eos = search.walks[0].eos
        batches, paths = [], []
        for prompt, (walk, own) in enumerate(zip(search.walks, ends, strict=True)):
            path = walk.paths(own)
            # The node where a sequence ends is run only for the sake of EOS.
            needed = path.values if self._eos else np.delete(path.values, path.starts[1:] - 1)
            nodes = distinct(needed, np.full(1, ROOT))
            tokens, depths = walk.tokens_and_depths(nodes)
            owners = np.full(len(nodes), prompt)
            batches.append(NodeBatch(owners, nodes, walk.parents(nodes), tokens, depths))
            paths.append(Ragged(prompt << 32 | path.values.astype(np.int64), path.starts))
        self._paths, self.nodes = Ragged.join(paths), NodeBatch.join(batches)
        moves = search.moves(self.nodes)
        kept = np.flatnonzero(moves.kinds != TWIN)
        self.moves = moves.take(kept, np.bincount(moves.rows()[kept], minlength=self.nodes.size))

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
        found = children[np.searchsorted(keys, paths.values), None]
        if not self._eos:
            return ScoredTokens(found, paths.lengths)
        rows = np.searchsorted(nodes.keys(), paths.values[paths.starts[1:] - 1])
        endings = starts_of(moves.counts)[rows, None] + np.arange(len(self._eos))
        found = np.insert(found.repeat(len(self._eos), 1), paths.starts[1:], endings, 0)
        return ScoredTokens(found, paths.lengths + 1)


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
