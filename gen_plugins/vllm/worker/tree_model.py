"""Calls vLLM's model on a micro-batch of nodes, between two of vLLM's own steps."""

from typing import Any

import torch
from torch import Tensor

from gen_plugins.kernels.attention import torch_twin
from gen_plugins.kernels.attention.choice import Attend
from gen_plugins.runtime.graphs import Graphs
from gen_plugins.runtime.tree import Inputs, MicroBatch
from gen_plugins.vllm.compat import (
    BatchDescriptor,
    CUDAGraphMode,
    build_slot_mappings_by_layer,
    set_forward_context,
)
from gen_plugins.vllm.worker.attention import TreeAttention, TreeMetadata
from gen_plugins.vllm.worker.layers import layers_of


class TreeModel:
    """One worker's model, with our attention installed. The self-check turns its fast paths on.

    Args:
        runner: vLLM's model runner.
    """

    def __init__(self, runner: Any) -> None:
        self.runner, self.dtype = runner, runner.vllm_config.model_config.dtype
        self.layers = [
            TreeAttention(layer, self.dtype, runner.device) for layer in layers_of(runner).values()
        ]
        self.attend: Attend = torch_twin.attend
        self.can_narrow = False
        self.graphs: Graphs | None = None  # Ours, each of which holds a whole call.
        self.uses_piecewise_graphs = False  # vLLM's, which hold what lies between two attentions.

    def hidden(self, batch: MicroBatch, active_adapters: int = 0) -> Tensor:
        """[nodes, hidden size]: the last hidden states, valid until the next call."""
        if self.graphs and (shape := self.graphs.shape_for(batch)):
            return self.graphs.run(shape, batch)
        runner, inputs = self.runner, batch.sent(self.runner.device)
        graph = runner.cudagraph_manager.dispatch(1, batch.nodes.size, None, active_adapters)
        # A full graph of vLLM's holds its own attention, so only a piecewise one can serve.
        if self.uses_piecewise_graphs and graph.cg_mode == CUDAGraphMode.PIECEWISE:
            return self.forward(inputs, graph.num_tokens, graph.num_active_loras)
        return self.forward(inputs, None, graph.num_active_loras)

    def forward(
        self, inputs: Inputs, padded: int | None = None, active_adapters: int = 0
    ) -> Tensor:
        """Run the model: with `padded`, through vLLM's piecewise graph of that many tokens."""
        runner, rows = self.runner, len(inputs.tokens)
        buffers, size = runner.input_buffers, padded or rows
        # vLLM's graphs read these very buffers.
        buffers.input_ids[:rows], buffers.positions[:rows] = inputs.tokens, inputs.positions
        torch.eq(inputs.tree.depths, 0, out=buffers.is_padding[:rows])
        if size > rows:
            buffers.is_padding[rows:size] = True
        errors: list[Exception] = []
        metadata: dict[str, TreeMetadata] = {}
        groups = runner.kv_cache_config.kv_cache_groups
        for table, group in zip(runner.block_tables.block_tables, groups, strict=True):
            own = TreeMetadata(inputs.tree, table.gpu, self.attend, errors)
            metadata |= dict.fromkeys(group.layer_names, own)
        no_slots = runner.block_tables.get_dummy_slot_mappings(size)  # So vLLM writes to no cache.
        arguments = {"input_ids": buffers.input_ids[:size], "positions": buffers.positions[:size]}
        arguments |= {"inputs_embeds": None, "intermediate_tensors": None}
        with set_forward_context(
            metadata,
            runner.vllm_config,
            num_tokens=size,
            cudagraph_runtime_mode=CUDAGraphMode.PIECEWISE if padded else CUDAGraphMode.NONE,
            batch_descriptor=BatchDescriptor(size, num_active_loras=active_adapters),
            slot_mapping=build_slot_mappings_by_layer(no_slots, runner.kv_cache_config),
            is_padding=buffers.is_padding[:size],
        ):
            if padded:
                hidden = runner.cudagraph_manager.run_pw_graph(runner.model, arguments)
            else:
                hidden = runner.model(**arguments)
        if errors:
            raise errors[0]
        return hidden[:rows]
