"""The tables that a search keeps: the settings of its prompts, and its beams."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.sampling import as_int64
from gen_plugins.rows.arrays import Array
from gen_plugins.rows.limits import MAX_ITEM_TOKENS


class Settings(NamedTuple):
    """The options that ranking reads, as arrays with an entry for each prompt."""

    widths: Array
    over_allowed: Array
    samples: Array
    temperatures: Array
    seeds: Array
    cap_depths: Array  # Of `max_per_prefix`. Without one, deeper than any item.
    cap_counts: Array

    @staticmethod
    def of(options: Sequence[SearchOptions]) -> "Settings":
        caps = [each.max_per_prefix or (2 * MAX_ITEM_TOKENS, 1) for each in options]
        return Settings(
            np.array([each.num_beams for each in options], np.int64),
            np.array([each.over_allowed for each in options]),
            np.array([each.do_sample for each in options]),
            np.array([each.temperature for each in options], np.float64),
            np.array([as_int64(each.seed or 0) for each in options], np.int64),
            *np.array(caps, np.int64).reshape(-1, 2).T,
        )


class Places(NamedTuple):
    """Nodes in the trees that hang from the prompts, sorted by prompt and then by node.

    So a parent comes before its children, and siblings are in token order: ties go the same way
    in every engine. All are int64.
    """

    prompts: Array
    nodes: Array
    parents: Array  # The node above.
    tokens: Array  # The token that leads to the node.
    depths: Array  # How many tokens lead to it from the root.

    def take(self, rows: Array | slice) -> "Places":
        return Places(*(column[rows] for column in self))

    def names(self) -> Array:
        """A number for each that no other prompt's node has. They are sorted."""
        return self.prompts << 32 | self.nodes

    def parent_names(self) -> Array:
        return self.prompts << 32 | self.parents

    @staticmethod
    def join(parts: Sequence["Places"]) -> "Places":
        return Places(*map(np.concatenate, zip(*parts, strict=True)))


class Beams(NamedTuple):
    """Paths from the root: where each stands, and how it has fared."""

    places: Places
    logprobs: Array
    chances: Array  # The log-probability of being drawn.
    keys: Array  # Its log-probability, or when sampling its Gumbel key.
    bonuses: Array  # The largest that it can reach. It is ranked by its key plus this.
    prefixes: Array  # Its node at the depth of `max_per_prefix`, or above that its own.
    entries: Array  # Its last move, in the search's history.

    def take(self, rows: Array) -> "Beams":
        return Beams(self.places.take(rows), *(column[rows] for column in self[1:]))

    @staticmethod
    def join(parts: Sequence["Beams"]) -> "Beams":
        places, *columns = zip(*parts, strict=True)
        return Beams(Places.join(places), *map(np.concatenate, columns))
