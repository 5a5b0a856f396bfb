"""The runtime's runner for vLLM's worker."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.beam.passes import LookAhead
from gen_plugins.rows.arrays import Array
from gen_plugins.runtime import budget
from gen_plugins.runtime.columns import Columns
from gen_plugins.runtime.runner import micro_batches
from gen_plugins.runtime.tree import MicroBatch, PromptLayout, TreeRunner
from gen_plugins.vllm.compat import gpu_sync_allowed
from gen_plugins.vllm.worker import ranks
from gen_plugins.vllm.worker.adapters import Adapters
from gen_plugins.vllm.worker.head import NarrowHead, WholeHead
from gen_plugins.vllm.worker.tree_model import TreeModel

Head = WholeHead | NarrowHead


class Prompt(NamedTuple):
    """A request whose prompt vLLM has just run, and holds in its cache."""

    request_id: str
    row: int  # Its row in the model runner's tables.
    length: int
    hidden: Tensor  # [1, hidden size], of its last token.


class WorkerRunner(TreeRunner):
    """Runs the trees of some prompts that have ended in the same step.

    Args:
        memory: The bytes that are free for logits and ranking.
        keeps: As for `Slots`.
    """

    def __init__(
        self, model: TreeModel, prompts: Sequence[Prompt], memory: int, keeps: Array | None = None
    ) -> None:
        super().__init__(keeps)
        self._model, self._prompts, self._memory = model, prompts, memory
        self._runner = runner = model.runner
        self.device, self.dtype = runner.device, model.dtype
        self.vocab_size = runner.vllm_config.model_config.get_vocab_size()
        self.look_ahead = LookAhead.on(self.device.type)._replace(graph_nodes=model.graph_nodes)
        rows, lengths = np.array([(prompt.row, prompt.length) for prompt in prompts]).T
        ranges = np.zeros((runner.max_num_reqs, 2), np.int64)
        ranges[rows, 1] = lengths
        # Under M-RoPE, an image takes fewer positions than it has tokens.
        rope = runner.model_state.rope_state
        shifts = 0 if rope is None else rope.prefill_delta.np[rows]
        self.layout = PromptLayout(rows, ranges, lengths + shifts)
        self._adapters = Adapters(runner, [prompt.request_id for prompt in prompts], rows)
        self.can_narrow = model.can_narrow and not self._adapters.ids.any()
        self.counts = np.zeros((2, len(prompts)), np.int64)  # Each prompt's nodes, and its passes.

    @property
    def working_bytes(self) -> int:
        return self._memory // 4  # A softmax needs room beside the logits, and so does ranking.

    def waiting(self) -> AbstractContextManager[Any]:
        """With VLLM_GPU_SYNC_CHECK set, vLLM rejects any wait that is not marked."""
        return gpu_sync_allowed()

    def on_every_rank(self, is_so: bool) -> bool:
        return ranks.is_true_on_all(is_so)

    def output_layer(self, columns: Columns | None) -> Head:
        return WholeHead(self._runner) if columns is None else NarrowHead(self._runner, columns)

    def most_rows(self, head: Head) -> int:
        return self._runner.max_num_tokens

    def run_prompts(self, roots: NodeBatch, head: Head) -> Iterator[Tensor]:
        hidden = torch.cat([self._prompts[number].hidden for number in roots.prompts.tolist()])
        return self._logits(roots, hidden, head)

    def run_nodes(self, nodes: NodeBatch, head: Head) -> Iterator[Tensor]:
        counts = np.bincount(nodes.prompts, minlength=len(self._prompts))
        self.counts += np.stack([counts, counts > 0])
        return super().run_nodes(nodes, head)

    def forward(self, batch: MicroBatch, head: Head) -> Iterator[Tensor]:
        self._adapters.use(batch.nodes.prompts)
        ranks.agree_on(batch.nodes)
        hidden = self._model.hidden(batch, self._adapters.active_count)
        return self._logits(batch.nodes, hidden, head)

    def _logits(self, nodes: NodeBatch, hidden: Tensor, head: Head) -> Iterator[Tensor]:
        most = budget.rows_of_logits(self.working_bytes, head.width, self._model.logit_bytes)
        has_adapters = self._runner.lora_config and isinstance(head, WholeHead)
        if has_adapters:  # Their buffers for the output layer have a row for each request.
            most = min(most, self._runner.max_num_reqs)
        for rows in micro_batches(nodes.size, most):
            if has_adapters:
                self._adapters.use(nodes.prompts[rows])
            ranks.agree_on(nodes.take(rows))
            yield head(hidden[rows])
