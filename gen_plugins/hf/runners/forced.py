"""Teacher forcing, where the tree does not hold: each leaf is a whole row, prompt and all.

It uses no cache. So it is right for any model, has gradients, and can return to any node, as an
exact search does.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.cover import leaf_paths
from gen_plugins.beam.nodes import NodeBatch, ranks_within
from gen_plugins.hf.inputs.prompts import PromptBatch
from gen_plugins.hf.runners.base import ModelRunner
from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Array

MOST_TOKENS = 1 << 14  # In one call of the model.


class ForcedRunner(ModelRunner):
    def __init__(self, model: Any, vocab_size: int | None, prompts: PromptBatch) -> None:
        super().__init__(model, vocab_size)
        self._prompts = prompts.without_cache()
        roots = np.zeros(len(prompts), np.int64)
        self._seen = NodeBatch(np.arange(len(prompts)), roots, roots, roots, roots)

    def schedule(self, depths: Array, *, is_first: bool) -> Iterator[Array]:
        """A leaf's row has the logits of all its ancestors, so they come in one batch."""
        yield np.ones(len(depths), bool)

    def run_prompts(self, roots: NodeBatch, head: Any) -> Iterator[Tensor]:
        return self.run_nodes(roots, head)

    def run_nodes(self, nodes: NodeBatch, head: Any) -> Iterator[Tensor]:
        joined = NodeBatch.join([self._seen, nodes])
        seen = self._seen = joined.take(np.unique(joined.keys(), return_index=True)[1])
        wanted, device = seen.keys().searchsorted(nodes.keys()), self._prompts.input_ids.device
        is_leaf = ~np.isin(nodes.keys(), nodes.parent_keys()[nodes.depths > 0])
        tables: list[Tensor] = []
        sources = np.full(seen.size, -2)  # Where each wanted node's logits are among `tables`.
        sources[wanted] = -1
        for paths in self._calls(leaf_paths(seen, wanted[is_leaf])):
            paths, prompts = paths[:, : seen.depths[paths].max() + 1], self._prompts
            if prompts.can_split:
                prompts = prompts.select(send(seen.prompts[paths[:, 0]], device))
            prompts = prompts.followed_by(head, send(seen.tokens[paths[:, 1:]], device))
            paths = paths[:, min(nodes.depths.min(), paths.shape[1] - 1) :]
            logits = prompts.last_logits(head, paths.shape[1]).flatten(0, 1)
            rows, firsts = np.unique(paths, return_index=True)
            rows, firsts = rows[sources[rows] == -1], firsts[sources[rows] == -1]
            sources[rows] = sum(map(len, tables)) + np.arange(len(rows))
            tables.append(logits[send(firsts, logits.device)])
        yield torch.cat(tables)[send(sources[wanted], tables[0].device)]

    def _calls(self, paths: Array) -> Iterator[Array]:
        """Cut the leaves' paths, [leaves, depth + 1], into the rows of each call of the model."""
        seen, prompts = self._seen, self._prompts
        owners, depths = seen.prompts[paths[:, 0]], seen.depths[paths[:, -1]]
        if not prompts.can_split:  # Each call then has the rows that the inputs have.
            roots, turns = np.flatnonzero(seen.depths == 0), ranks_within(owners)
            for turn in range(turns.max() + 1):
                rows = roots[:, None].repeat(paths.shape[1], 1)
                rows[owners[turns == turn]] = paths[turns == turn]
                yield rows.repeat(prompts.copies, 0)
            return
        for depth in np.unique(depths).tolist():
            alike = paths[depths == depth]
            size = max(MOST_TOKENS // (prompts.mask.shape[1] + depth), 1)
            yield from np.split(alike, range(size, len(alike), size))
