"""What attention over a tree is given."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Array


class Span(NamedTuple):
    """The rows that hang from one prompt."""

    first_row: int
    end_row: int
    prompt: int  # Its row of `Layer.table`, or without a table its block.
    first: int  # Its positions, of which those outside are padding.
    end: int


@dataclass(eq=False)
class Tree:
    """The nodes of one pass, a row for each. All layers share it."""

    spans: list[Span]
    # int32 [rows, greatest depth], as `Slots.assign` gives it. With no columns, as for
    # cross-attention, the nodes attend to the prompt alone.
    paths: Tensor
    depths: Tensor  # int32 [rows]
    tiles: dict[tuple[int, int], Tensor] = field(default_factory=dict)  # The Triton kernel's.

    @staticmethod
    def of(
        prompts: Array, ranges: Array, paths: Array, depths: Array, device: torch.device
    ) -> "Tree":
        """prompts: each row's, in runs. ranges: [prompts, 2], the first and end positions."""
        firsts = np.flatnonzero(np.diff(prompts, prepend=-1))
        ends, owners = np.append(firsts[1:], len(prompts)), prompts[firsts]
        spans = [
            Span(*row) for row in np.column_stack([firsts, ends, owners, ranges[owners]]).tolist()
        ]
        sent = [send(np.ascontiguousarray(a, np.int32), device) for a in (paths, depths)]
        return Tree(spans, sent[0], sent[1])


class Layer(NamedTuple):
    """One layer's keys and values, and how it attends. The last dimension is always packed."""

    keys: Tensor  # Of the prompts: [blocks, key heads, block size, head size], as are the values.
    values: Tensor
    node_keys: Tensor  # [key heads, slots, head size], as are the values.
    node_values: Tensor
    scale: float
    table: Tensor | None = None  # int32 [prompts, blocks]. Without it, a prompt is one block.
    dropped: int = 0  # How many positions the blocks lack at the start, as a window leaves them.
    window: int | None = None  # A node sees this many positions, its own included.
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: one more logit for each softmax, with no value.
    bias: Tensor | None = None  # [heads, distances]: added to a logit by its key's distance.
    dropout: float = 0.0

    def first_seen(self, span: Span) -> int:
        """The first position of the prompt that any node can see."""
        return max(span.first, self.dropped, span.end - self.window + 1 if self.window else 0)
