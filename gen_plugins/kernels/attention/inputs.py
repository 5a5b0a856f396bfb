"""The inputs of attention over a tree: a batch of nodes, and one layer's keys and values.

A batch has a row for each node. Its arrays, on the host, are:

    prompts  [rows]         each row's prompt. The rows of one prompt are adjacent.
    ranges   [prompts, 2]   each prompt's first and end positions. The rest is padding.
    paths    [rows, depth]  the slots from the root's child down to the node, whose own slot fills
                            the rest. With no columns, as for cross-attention, the nodes attend to
                            the prompt alone.
    depths   [rows]         1 for a child of the root.
"""

from dataclasses import dataclass, field
from operator import ge
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Array

TILE_ROWS = 64  # A tile is up to this many rows of one prompt.
# A prompt is split only while at most 128 programs are busy, so no tile needs more counters.
# A batch of more tiles than a graph's has enough programs without splitting.
COUNTERS_FOR_A_TILE, _MOST_SPLIT_TILES = 128, 64


class Span(NamedTuple):
    """Adjacent rows that hang from one prompt."""

    first_row: int
    end_row: int
    prompt: int  # The prompt's row of `Layer.table`, or without a table its block.
    first: int  # The prompt's first and end positions.
    end: int


class TreeShape(NamedTuple):
    """The sizes of a tree's buffer. With the layer, they decide all of a kernel's launch."""

    rows: int
    depth: int
    tiles: int
    is_nested: bool  # Whether some node has an ancestor in the same batch.

    @staticmethod
    def of(prompts: Array, paths: Array) -> "TreeShape":
        """The tightest shape that holds a batch."""
        tiles = sum(-((first - end) // TILE_ROWS) for first, end in _runs(prompts))
        return TreeShape(len(prompts), paths.shape[1], tiles, _is_nested(paths))

    @staticmethod
    def padded(rows: int, depth: int, prompts: int, is_nested: bool) -> "TreeShape":
        """A shape that holds any batch of up to that many rows, levels and prompts."""
        prompts = min(prompts, rows)
        return TreeShape(rows, depth, prompts + (rows - prompts) // TILE_ROWS, is_nested)

    def holds(self, other: "TreeShape") -> bool:
        """Whether a batch of the other shape can be packed in this one."""
        if not other.rows:
            return True
        # Paths are widened with the node's own slot, which a path of no columns lacks.
        return bool(self.depth) == bool(other.depth) and all(map(ge, self, other))

    @property
    def sections(self) -> list[int]:
        """The lengths of the buffer's parts: count, counters, tiles, depths and paths."""
        counters = COUNTERS_FOR_A_TILE * min(self.tiles, _MOST_SPLIT_TILES)
        return [1, counters, len(Span._fields) * self.tiles, self.rows, self.rows * self.depth]


def _runs(prompts: Array) -> list[tuple[int, int]]:
    """The first and end rows of each prompt."""
    if not len(prompts):
        return []
    changes = (np.flatnonzero(prompts[1:] != prompts[:-1]) + 1).tolist()
    return list(zip([0, *changes], [*changes, len(prompts)], strict=True))


def _is_nested(paths: Array) -> bool:
    if not paths.size or paths.shape[1] == 1:
        return False
    in_batch = np.zeros(paths.max() + 1, bool)
    in_batch[paths[:, -1]] = True
    return bool((in_batch.take(paths) & (paths != paths[:, -1:])).any())


def spans_of(prompts: Array, ranges: Array) -> list[Span]:
    """A span for each prompt of a batch."""
    runs = np.array(_runs(prompts), np.int64).reshape(-1, 2)
    owners = prompts[runs[:, 0]]
    return list(map(Span._make, np.column_stack([runs, owners, ranges[owners]]).tolist()))


def pack(shape: TreeShape, prompts: Array, ranges: Array, paths: Array, depths: Array) -> Array:
    """Lay a batch out as one int32 array, whose length depends on `shape` alone.

    `shape` must hold the batch. Padding is zeros: rows of depth 0, and tiles of no rows.
    """
    buffer, rows = np.zeros(sum(shape.sections), np.int32), len(prompts)
    if not rows:
        return buffer
    tiles = [
        (row, min(row + TILE_ROWS, span.end_row), *span[2:])
        for span in spans_of(prompts, ranges)
        for row in range(span.first_row, span.end_row, TILE_ROWS)
    ]
    if not shape.holds(needed := TreeShape(rows, paths.shape[1], len(tiles), False)):
        raise ValueError(f"a batch of {needed} does not fit in {shape}")
    tiles_at = sum(shape.sections[:2])
    depths_at = tiles_at + shape.sections[2]
    buffer[0] = rows
    buffer[tiles_at:depths_at].reshape(shape.tiles, -1)[: len(tiles)] = tiles
    buffer[depths_at:][:rows] = depths
    if shape.depth:
        widened = buffer[depths_at + shape.rows :].reshape(shape.rows, shape.depth)[:rows]
        widened[:, : needed.depth], widened[:, needed.depth :] = paths, paths[:, -1:]
    return buffer


@dataclass(eq=False)
class Tree:
    """A batch of nodes on the device, as views into one int32 buffer. All layers share it."""

    shape: TreeShape
    spans: list[Span]  # On the host, so only the torch twin may read them.
    count: Tensor  # [1]: how many rows are not padding.
    counters: Tensor  # The Triton kernel's. Zeros before and after each launch.
    tiles: Tensor  # [tiles, 5]: the fields of a span.
    depths: Tensor  # [rows]
    paths: Tensor  # [rows, depth]
    derived: dict[Any, Any] = field(default_factory=dict)  # What the twin works out for all layers.

    @staticmethod
    def over(buffer: Tensor, shape: TreeShape, spans: list[Span]) -> "Tree":
        """View a buffer that `pack` has filled, or will fill."""
        count, counters, tiles, depths, paths = buffer.split_with_sizes(shape.sections)
        tiles, paths = tiles.view(-1, len(Span._fields)), paths.view(shape.rows, shape.depth)
        return Tree(shape, spans, count, counters, tiles, depths, paths)

    @staticmethod
    def of(
        prompts: Array, ranges: Array, paths: Array, depths: Array, device: torch.device
    ) -> "Tree":
        """Pack a batch in its tightest shape, and send it to the device in one copy."""
        shape = TreeShape.of(prompts, paths)
        buffer = send(pack(shape, prompts, ranges, paths, depths), device)
        return Tree.over(buffer, shape, spans_of(prompts, ranges))


class Layer(NamedTuple):
    """One layer's keys and values, and how it attends. The last dimension is always packed."""

    keys: Tensor  # The prompts': [blocks, key heads, block size, head size], as are the values.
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
    # [rows, key heads, head size]. If given, they are stored in each row's own slot.
    new_keys: Tensor | None = None
    new_values: Tensor | None = None
    # A node sees only its own chunk of this many positions, counted from the prompt's first.
    chunk: int | None = None
    # float32 [] or [key heads]: what the prompts' keys and values are multiplied by, as in FP8.
    key_scale: Tensor | None = None
    value_scale: Tensor | None = None

    def first_seen(self, firsts: Array, ends: Array) -> Array:
        """For prompts with these first and end positions, the first that any node can see."""
        in_window = ends - self.window + 1 if self.window else 0
        in_chunk = ends - (ends - firsts) % self.chunk if self.chunk else 0
        return np.maximum(np.maximum(firsts, self.dropped), np.maximum(in_window, in_chunk))
