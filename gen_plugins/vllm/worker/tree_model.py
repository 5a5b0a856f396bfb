"""Runs the passes of some searches with vLLM's model, between two of its steps."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import BatchDescriptor, set_forward_context
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.lora_utils import get_num_active_loras_for_dispatch

from gen_plugins.beam.passes import Pass
from gen_plugins.beam.slots import Slots
from gen_plugins.beam.state import Places
from gen_plugins.kernels.attention.choice import Attend
from gen_plugins.kernels.attention.inputs import Tree
from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Array
from gen_plugins.vllm.worker import ranks
from gen_plugins.vllm.worker.attention import TreeMetadata
from gen_plugins.vllm.worker.head import Head

LOGITS_AT_ONCE = 1 << 25


class Prompt(NamedTuple):
    """A request whose prompt is in vLLM's cache."""

    request_id: str
    row: int  # Its row in the runner's tables.
    length: int
    hidden: Tensor  # [1, hidden size], of its last token.


class Way(NamedTuple):
    attend: Attend
    with_graphs: bool


class TreeModel:
    def __init__(self, runner: Any, head: Head, way: Way, prompts: Sequence[Prompt]) -> None:
        self._runner, self._head, self._way, self._prompts = runner, head, way, prompts
        self._slots = Slots()
        self._indices = np.array([prompt.row for prompt in prompts])
        self._ranges = np.zeros((runner.max_num_reqs, 2), np.int64)
        self._ranges[self._indices, 1] = [prompt.length for prompt in prompts]
        self._adapters = np.zeros(len(prompts), np.int64)
        if runner.lora_config:
            self._adapters = runner.lora_state.lora_ids[self._indices]

    def logits(
        self, ran: Pass, columns: Array | None
    ) -> Iterator[tuple[Pass, Tensor, Array | None]]:
        """The pass in parts, each with its logits and their tokens: `columns`, or None for all."""
        is_worthwhile = columns is not None and 2 * len(columns) <= self._head.vocab_size
        narrow = None
        if (
            columns is not None
            and is_worthwhile
            and self._head.can_narrow
            and not self._adapters.any()
        ):
            narrow = self._head.narrow(columns)
        width = len(columns) if narrow and columns is not None else self._head.vocab_size
        most = max(LOGITS_AT_ONCE // width, 1)
        if self._runner.lora_config and not narrow:  # Its buffers have a row for each request.
            most = min(most, self._runner.max_num_reqs)
        for chunk, hidden in self._hidden(ran):
            for rows, part in chunk.chunks(most):
                if not narrow:
                    self._use_adapters(part.places.prompts)
                ranks.agree(_name(part.places))
                logits = narrow(hidden[rows]) if narrow else self._head.whole(hidden[rows])
                yield part, logits, columns if narrow else None

    def _hidden(self, ran: Pass) -> Iterator[tuple[Pass, Tensor]]:
        if not ran.places.depths[0]:
            yield ran, torch.cat([self._prompts[n].hidden for n in ran.places.prompts.tolist()])
            return
        paths = self._slots.assign(ran.places)
        for rows, chunk in ran.chunks(self._runner.max_num_tokens):
            yield chunk, self._forward(chunk.places, paths[rows])

    def _forward(self, places: Places, paths: Array) -> Tensor:
        runner, count = self._runner, len(places.nodes)
        buffers, device, indices = (
            runner.input_buffers,
            runner.device,
            self._indices[places.prompts],
        )
        graph = runner.cudagraph_manager.dispatch(
            1, count, None, self._use_adapters(places.prompts)
        )
        # A full graph holds vLLM's own attention, so only the piecewise ones can serve.
        in_graph = self._way.with_graphs and graph.cg_mode == CUDAGraphMode.PIECEWISE
        padded = graph.num_tokens if in_graph else count
        positions = self._ranges[indices, 1] + places.depths - 1
        tokens, positions, slots = send(np.stack([places.tokens, positions, paths[:, -1]]), device)
        # Graphs read these very buffers. Every cache slot is -1, so vLLM writes to none.
        buffers.input_ids[:count], buffers.positions[:count] = tokens, positions
        buffers.is_padding[:count], buffers.is_padding[count:padded] = False, True
        no_slots = runner.block_tables.get_dummy_slot_mappings(padded)
        tree = Tree.of(indices, self._ranges, paths, places.depths, device)
        errors: list[Exception] = []
        metadata: dict[str, TreeMetadata] = {}
        groups = runner.kv_cache_config.kv_cache_groups
        for table, group in zip(runner.block_tables.block_tables, groups, strict=True):
            own = TreeMetadata(tree, table.gpu, slots, self._way.attend, errors)
            metadata |= dict.fromkeys(group.layer_names, own)
        inputs = {"input_ids": buffers.input_ids[:padded], "positions": buffers.positions[:padded]}
        inputs |= {"inputs_embeds": None, "intermediate_tensors": None}
        context = set_forward_context(
            metadata,
            runner.vllm_config,
            num_tokens=padded,
            cudagraph_runtime_mode=CUDAGraphMode.PIECEWISE if in_graph else CUDAGraphMode.NONE,
            batch_descriptor=BatchDescriptor(padded, num_active_loras=graph.num_active_loras),
            slot_mapping=build_slot_mappings_by_layer(no_slots, runner.kv_cache_config),
            is_padding=buffers.is_padding[:padded],
        )
        with context:
            ranks.agree(_name(places))
            if in_graph:
                hidden = runner.cudagraph_manager.run_pw_graph(runner.model, inputs)
            else:
                hidden = runner.model(**inputs)
        if errors:
            raise errors[0]
        return hidden[:count]

    def _use_adapters(self, prompts: Array) -> int:
        """Gives each row its prompt's LoRA. Returns how many vLLM counts as active."""
        runner = self._runner
        if not runner.lora_config:
            return 0
        ids = [self._prompts[prompt].request_id for prompt in np.unique(prompts).tolist()]
        rows = tuple(self._adapters[prompts].tolist())
        active = runner.lora_state.get_activate_loras(ids)
        runner._set_active_loras(rows[: runner.max_num_reqs], rows, active)
        return get_num_active_loras_for_dispatch(runner.lora_config, runner.lora_state, ids, False)


def _name(places: Places) -> int:
    return xxhash.xxh3_64_intdigest(places.names().data) >> 2
