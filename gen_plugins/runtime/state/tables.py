"""What the kinds of layer share: tables with a row for each slot, and the way up a node's path."""

from collections.abc import Callable

import torch
from torch import Tensor

from gen_plugins.kernels.attention.inputs import Span, Tree

# Gives the state that a span's prompt left in a layer. It is only read, so it may be a view of the
# engine's cache: `lambda span: states[span.prompt]`.
PromptState = Callable[[Span], Tensor]


def grown(table: Tensor, slots: int) -> Tensor:
    """A table, [..., slots, size], or a larger copy of it if it has fewer slots."""
    held = table.shape[-2]
    if slots <= held:
        return table
    larger = table.new_empty(*table.shape[:-2], max(slots, held * 3 // 2), table.shape[-1])
    larger[..., :held, :] = table
    return larger


def stored(table: Tensor, slots: Tensor, vectors: Tensor) -> Tensor:
    """A table, [..., slots, size], with `vectors`, [..., rows, size], in the int64 `slots`.

    With gradients it is a copy, since a backward pass needs the table as each batch found it.
    """
    store = table.index_copy if torch.is_grad_enabled() else table.index_copy_
    return store(-2, slots, vectors.to(table.dtype))


def steps_up(tree: Tree, most: int) -> tuple[Tensor, Tensor]:
    """Follow each node's path upwards for at most `most` steps. Padding rows are left out.

    Returns:
        slots: int64 [nodes, steps + 1], the node's own, then its parent's, and so on.
        is_node: bool, of the same shape. It is false where the path has reached the prompt, and
            the slot there is that of the path's first node.
    """
    count, width = tree.spans[-1].end_row, min(most + 1, tree.shape.depth)
    columns = tree.depths[:count, None] - torch.arange(1, width + 1, device=tree.depths.device)
    return tree.paths[:count].gather(1, columns.clip(min=0)).long(), columns >= 0
