"""Teacher forcing, for gradients where the tree does not hold: a whole row for each leaf."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.cover import lines_of
from gen_plugins.beam.passes import Pass
from gen_plugins.beam.state import Places
from gen_plugins.hf.prompts import Prompts
from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Array

MOST_TOKENS = 1 << 14  # In one call of the model.


class ForcedPath:
    """A pass must hold the ancestors of each node. No cache is used."""

    def __init__(self, prompts: Prompts) -> None:
        self._prompts = prompts.without_cache()

    def logits(self, model: Any, ran: Pass) -> Iterator[tuple[Pass, Tensor]]:
        places, device = ran.places, self._prompts.input_ids.device
        tables: list[Tensor] = []
        sources = np.full(len(places.nodes), -1)  # Where each node's logits are among `tables`.
        for lines in self._batches(places):
            lines, prompts = lines[:, : places.depths[lines].max() + 1], self._prompts
            if prompts.can_split:
                prompts = prompts.select(send(places.prompts[lines[:, 0]], device))
            prompts = prompts.followed_by(model, send(places.tokens[lines[:, 1:]], device))
            logits = prompts.last_logits(model, lines.shape[1]).flatten(0, 1)
            rows, firsts = np.unique(lines, return_index=True)
            rows, firsts = rows[sources[rows] < 0], firsts[sources[rows] < 0]
            sources[rows] = sum(map(len, tables)) + np.arange(len(rows))
            tables.append(logits[send(firsts, logits.device)])
        yield ran, torch.cat(tables)[send(sources, tables[0].device)]

    def _batches(self, places: Places) -> Iterator[Array]:
        lines = lines_of(places)
        owners, depths = places.prompts[lines[:, 0]], places.depths[lines[:, -1]]
        if not self._prompts.can_split:  # Then each call has one row for each prompt.
            firsts, counts = np.unique(owners, return_index=True, return_counts=True)[1:]
            for turn in range(counts.max()):
                yield lines[firsts + turn % counts]
            return
        for depth in np.unique(depths).tolist():
            alike = lines[depths == depth]
            size = max(MOST_TOKENS // (self._prompts.mask.shape[1] + depth), 1)
            yield from np.split(alike, range(size, len(alike), size))
