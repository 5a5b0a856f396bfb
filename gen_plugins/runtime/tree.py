"""What the runners share whose nodes run as single tokens, against one copy of their prompt."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.kernels.attention.inputs import Span, Tree, TreeShape, pack, spans_of
from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Array
from gen_plugins.runtime.noise import Noise
from gen_plugins.runtime.runner import Head, Runner, micro_batches
from gen_plugins.runtime.slots import Slots


class PromptLayout(NamedTuple):
    """Where the prompts are in the engine's cache."""

    rows: Array  # int64 [prompts]: each prompt's row of the cache, or of its table of blocks.
    ranges: Array  # int64 [rows of the cache, 2]: where a row starts and ends, less any padding.
    positions: Array  # int64 [prompts]: the position of the first token after each prompt.


class Inputs(NamedTuple):
    """All that varies between two calls of the model, as int32 views into one device buffer."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    tree: Tree

    @staticmethod
    def size(shape: TreeShape) -> int:
        return sum(shape.sections) + 2 * shape.rows

    @staticmethod
    def over(buffer: Tensor, shape: TreeShape, spans: list[Span]) -> "Inputs":
        tree, tokens, positions = buffer.split([sum(shape.sections), shape.rows, shape.rows])
        return Inputs(tokens, positions, Tree.over(tree, shape, spans))


class MicroBatch(NamedTuple):
    """The nodes of one call of the model, on the host. No node comes before its ancestors."""

    nodes: NodeBatch
    paths: Array  # int32 [nodes, greatest depth], as `Slots.assign` gives it.
    layout: PromptLayout

    @property
    def shape(self) -> TreeShape:
        return TreeShape.of(self.nodes.prompts, self.paths)

    def packed(self, shape: TreeShape) -> Array:
        """int32: the buffer of `Inputs`, padded with zeros to a shape that holds this batch."""
        nodes, (rows, ranges, positions) = self.nodes, self.layout
        rest = np.zeros((2, shape.rows), np.int32)
        rest[:, : nodes.size] = nodes.tokens, positions[nodes.prompts] + nodes.depths - 1
        tree = pack(shape, rows[nodes.prompts], ranges, self.paths, nodes.depths)
        return np.concatenate([tree, *rest])

    def sent(self, device: torch.device) -> Inputs:
        """The inputs without padding, sent in one copy."""
        shape, (rows, ranges, _) = self.shape, self.layout
        spans = spans_of(rows[self.nodes.prompts], ranges)
        return Inputs.over(send(self.packed(shape), device), shape, spans)


class TreeRunner(Runner):
    """Gives the nodes their slots, and cuts them into micro-batches for `forward`.

    Args:
        keeps: As for `Slots`.
    """

    layout: PromptLayout  # It must be set by the end of `run_prompts`.
    noise = Noise()  # The model's, by which its graphs are checked.

    def __init__(self, keeps: Array | None = None) -> None:
        self.slots = Slots(keeps)

    @abstractmethod
    def most_rows(self, head: Head) -> int:
        """How many nodes one call of the model may run."""

    @abstractmethod
    def forward(self, batch: MicroBatch, head: Head) -> Iterator[Tensor]:
        """Call the model once, with each node as one token, and yield the logits."""

    def run_nodes(self, nodes: NodeBatch, head: Head) -> Iterator[Tensor]:
        paths = self.slots.assign(nodes)
        for rows in micro_batches(nodes.size, self.most_rows(head)):
            own = nodes.take(rows)
            yield from self.forward(
                MicroBatch(own, paths[rows, : own.depths.max()], self.layout), head
            )

    def schedule(self, depths: Array, *, is_first: bool) -> Iterator[Array]:
        """The prompts run once, and a runner that can look ahead takes all levels together."""
        levels = depths if self.look_ahead is None else depths.clip(max=1)
        return (levels == level for level in range(0 if is_first else 1, levels.max() + 1))
