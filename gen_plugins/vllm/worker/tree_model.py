"""Calls vLLM's model on a micro-batch of nodes, between two of vLLM's own steps."""

from bisect import bisect_left
from typing import Any

import torch
from torch import Tensor

from gen_plugins.kernels.attention import torch_twin
from gen_plugins.kernels.attention.choice import Attend
from gen_plugins.kernels.attention.inputs import Tree
from gen_plugins.runtime.graphs import Graphs
from gen_plugins.runtime.noise import Noise
from gen_plugins.runtime.tree import Inputs, MicroBatch
from gen_plugins.vllm.compat import BatchDescriptor, CUDAGraphMode, set_forward_context
from gen_plugins.vllm.worker import layers
from gen_plugins.vllm.worker.attention import TreeAttention, TreeLatentAttention
from gen_plugins.vllm.worker.recurrent import TreeGatedDelta, TreeMamba2, TreeShortConvolution
from gen_plugins.vllm.worker.tree_layer import StandIn, TreeMetadata

_STAND_INS: dict[str | None, type[StandIn]] = {
    "attention": TreeAttention,
    "latent attention": TreeLatentAttention,
    "short convolution": TreeShortConvolution,
    "gated delta rule": TreeGatedDelta,
    "Mamba2": TreeMamba2,
}


class TreeModel:
    """One worker's model, with our stand-ins installed. The self-check turns its fast paths on.

    Args:
        runner: vLLM's model runner.
    """

    def __init__(self, runner: Any) -> None:
        self.runner, self.dtype = runner, runner.vllm_config.model_config.dtype
        ours: dict[str, Any] = {}
        for name, layer in layers.layers_of(runner).items():
            ours[name] = _STAND_INS[layers.kind_of(layer)](layer, self.dtype, runner.device)
            if target := getattr(layer, "kv_sharing_target_layer_name", None):
                ours[name].source = ours[target].source or ours[target]
        self.layers: list[StandIn] = list(ours.values())
        self.attend: Attend = torch_twin.attend
        self.can_narrow, self.noise = False, Noise()
        self.graphs: Graphs | None = None  # Ours, each of which holds a whole call.
        self.uses_piecewise_graphs = False  # vLLM's, which hold what lies between two attentions.
        self.graph_nodes = 0  # The most that a graph of either kind holds.
        self.logit_bytes = 4  # Of one logit, as the output layer gives it.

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

    def find_largest_graph(self) -> None:
        """Set `graph_nodes`, once the graphs of both kinds have been checked."""

        def is_eager(tokens: int) -> bool:
            graph = self.runner.cudagraph_manager.dispatch(1, tokens, None, 0)
            return graph.cg_mode != CUDAGraphMode.PIECEWISE

        most = self.runner.max_num_tokens if self.uses_piecewise_graphs else 0
        piecewise = bisect_left(range(1, most + 1), True, key=is_eager)
        self.graph_nodes = max(piecewise, self.graphs.shapes[-1].rows if self.graphs else 0)

    def forward(
        self, inputs: Inputs, padded: int | None = None, active_adapters: int = 0
    ) -> Tensor:
        """Run the model: with `padded`, through vLLM's piecewise graph of that many tokens."""
        runner, rows = self.runner, len(inputs.tokens)
        buffers, size = runner.input_buffers, padded or rows
        arguments = self._arguments(inputs, size)
        torch.eq(inputs.tree.depths, 0, out=buffers.is_padding[:rows])
        if size > rows:
            buffers.is_padding[rows:size] = True
        errors: list[Exception] = []
        if padded:  # A graph may have captured the cache writes. Slots of -1 void them.
            runner.block_tables.get_dummy_slot_mappings(size)
        with set_forward_context(
            self._metadata(inputs.tree, errors),
            runner.vllm_config,
            num_tokens=size,
            cudagraph_runtime_mode=CUDAGraphMode.PIECEWISE if padded else CUDAGraphMode.NONE,
            batch_descriptor=BatchDescriptor(size, num_active_loras=active_adapters),
            slot_mapping={},  # A layer that is not listed skips its cache write.
            is_padding=buffers.is_padding[:size],
        ):
            if padded:
                hidden = runner.cudagraph_manager.run_pw_graph(runner.model, arguments)
            else:
                hidden = runner.model(**arguments)
        if errors:
            raise errors[0]
        # For some drafters, the model also returns the hidden states of its inner layers.
        return (hidden[0] if runner.use_aux_hidden_state_outputs else hidden)[:rows]

    def _arguments(self, inputs: Inputs, size: int) -> dict[str, Any]:
        """The model's arguments, in the very buffers that vLLM's graphs read."""
        runner, rows, embeddings = self.runner, len(inputs.tokens), None
        tokens, positions = runner.input_buffers.input_ids[:size], runner.input_buffers.positions
        if (rope := runner.model_state.rope_state) is not None:
            positions = rope.positions  # [3, tokens] for M-RoPE. Text has the same in each.
        tokens[:rows], positions[..., :rows] = inputs.tokens, inputs.positions
        if runner.supports_mm_inputs:
            embeddings = runner.model_state.dummy_inputs_embeds(size)
            embeddings[:rows] = runner.model.embed_input_ids(tokens[:rows])
            if not getattr(runner.model, "requires_raw_input_tokens", False):
                tokens = None
        arguments = {"input_ids": tokens, "positions": positions[..., :size]}
        return arguments | {"inputs_embeds": embeddings, "intermediate_tensors": None}

    def _metadata(self, tree: Tree, errors: list[Exception]) -> dict[str, TreeMetadata]:
        runner = self.runner
        metadata: dict[str, TreeMetadata] = {}
        groups, tables = runner.kv_cache_config.kv_cache_groups, runner.block_tables.block_tables
        sizes, splits = runner.kernel_block_sizes, layers.splits(runner)
        for group, table, size, split in zip(groups, tables, sizes, splits, strict=True):
            blocks = table.gpu if split == 1 else _split_blocks(table.gpu, split, size, tree)
            own = TreeMetadata(tree, blocks, size, self.attend, errors)
            metadata |= dict.fromkeys(group.layer_names, own)
        return metadata


def _split_blocks(table: Tensor, split: int, size: int, tree: Tree) -> Tensor:
    """The table with each block as `split` blocks of `size` tokens, up to the longest prompt.

    Its width is a multiple of 16, since Triton compiles anew for a stride that is not.
    """
    width = -(-max(span.end for span in tree.spans) // (16 * size)) * 16
    columns = torch.arange(width, dtype=table.dtype, device=table.device)
    return table[:, (columns // split).clip(max=table.shape[1] - 1)] * split + columns % split
