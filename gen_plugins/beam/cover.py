"""The part of the trees that must be run to score chosen items, and how their scores add up."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gen_plugins.beam.passes import Pass
from gen_plugins.beam.search import BeamSearch
from gen_plugins.beam.state import Places
from gen_plugins.rows.arrays import Array, Ragged, distinct, starts_of
from gen_plugins.trie.walk import EOS, TWIN, Walk


class Steps(NamedTuple):
    """Each token of each sequence, EOS included."""

    moves: Array  # [steps, choices]: a step counts as the best of these. Only EOS has a choice.
    counts: Array  # [sequences]


class Cover:
    """For each prompt, the nodes from the root to each of its `ends`. Each is listed once."""

    def __init__(self, search: BeamSearch, ends: Sequence[Array]) -> None:
        self._eos = search.queries[0].eos(search.eos_token_ids)
        places, paths = [], []
        for prompt, (query, own) in enumerate(zip(search.queries, ends, strict=True)):
            walk = Walk(query.trie, ())
            path = walk.paths(own)
            nodes = distinct(
                path.values if self._eos else walk.parents(path.values), np.zeros(1, int)
            )
            owners = np.full(len(nodes), prompt)
            places.append(Places(owners, nodes, walk.parents(nodes), *walk.places(nodes)))
            paths.append(Ragged(prompt << 32 | path.values.astype(np.int64), path.starts))
        self._paths, joined = Ragged.join(paths), Places.join(places)
        moves = search.moves(joined)
        kept = np.flatnonzero(moves.kinds != TWIN)
        counts = np.bincount(moves.rows()[kept], minlength=len(joined.nodes))
        self.whole = Pass(joined, moves.take(kept, counts))

    def parts(self, most_leaves: int) -> Iterator[Array]:
        """Rows of `whole`, each with its ancestors. Neighbours share at most one line of them."""
        lines = lines_of(self.whole.places)
        lines = lines[np.lexsort(lines.T[::-1])]
        for first in range(0, len(lines), most_leaves):
            yield distinct(lines[first : first + most_leaves].ravel())

    def steps(self) -> Steps:
        (places, moves), paths = self.whole, self._paths
        children = np.flatnonzero(moves.kinds != EOS)
        names = places.prompts[moves.rows()[children]] << 32 | moves.targets[children]
        found = children[np.searchsorted(names, paths.values), None]
        if not self._eos:
            return Steps(found, paths.lengths)
        rows = np.searchsorted(places.names(), paths.values[paths.starts[1:] - 1])
        endings = starts_of(moves.counts)[rows, None] + np.arange(len(self._eos))
        found = np.insert(found.repeat(len(self._eos), 1), paths.starts[1:], endings, 0)
        return Steps(found, paths.lengths + 1)


def lines_of(places: Places) -> Array:
    """[leaves, greatest depth + 1]: the rows from a root down to each leaf, which then repeats.

    `places` must hold the ancestors of each node.
    """
    parents = np.searchsorted(places.names(), places.parent_names())
    at = np.setdiff1d(np.arange(len(parents)), parents[places.depths > 0])
    lines = np.empty((len(at), places.depths.max() + 1), np.int64)
    for depth in reversed(range(lines.shape[1])):
        lines[:, depth] = at = np.where(places.depths[at] > depth, parents[at], at)
    return lines
