"""A small tree on which an engine can compare its ways of running nodes."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gen_plugins.beam import passes
from gen_plugins.beam.ops import HOST
from gen_plugins.beam.options import SearchOptions
from gen_plugins.beam.search import BeamSearch, Query
from gen_plugins.trie.trie import Trie

# Cousins that differ only in their ancestors, and in their order.
_ITEMS = [[0, 1, 2, 0], [0, 2, 1, 0], [1, 2, 0, 1]]


class TrialTree:
    def __init__(self, vocab_size: int) -> None:
        tokens = [vocab_size * share // 7 for share in (2, 3, 4)]  # Special ones keep to the ends.
        items = [[tokens[number] for number in item] for item in _ITEMS]
        self._trie = Trie.from_sequences(items)
        found = {tuple(item[:length]) for item in items for length in range(len(item))}
        # The tokens of the nodes that are run, from the root down, a level at a time.
        self.prefixes = sorted(found, key=lambda prefix: (len(prefix), prefix))
        self.nodes, self.depth = len(found) - 1, len(self.prefixes[-1])

    def run(
        self,
        logits: Callable[[passes.Pass], Iterable[Any]],
        prompts: int = 1,
        *,
        ahead: bool = True,
    ) -> list[Any]:
        """`logits` gives a pass's rows in parts. Returns each alone, by node and then by prompt."""
        rows: list[Any] = []
        order = []

        def engine(ran: passes.Pass) -> tuple[Any, Any]:
            rows.extend(part[at : at + 1] for part in logits(ran) for at in range(len(part)))
            order.append(ran.places.nodes << 32 | ran.places.prompts)
            return np.zeros(len(ran.moves.tokens)), HOST

        query = Query(self._trie, SearchOptions(num_beams=len(_ITEMS), score_eos=False))
        passes.run(
            BeamSearch([query] * prompts, ()), engine, passes.LookAhead(0, 1024) if ahead else None
        )
        return [rows[at] for at in np.argsort(np.concatenate(order))]
