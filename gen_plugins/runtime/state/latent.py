"""What latent attention keeps for a node: its latent, followed by its rotary key.

Every head's key and value are linear in the latent. So those two projections are folded into the
query and the output, and what remains is attention with one key head, whose values are the start
of its keys.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gen_plugins.kernels.attention.choice import Attend, attend
from gen_plugins.kernels.attention.inputs import Layer, Tree
from gen_plugins.runtime.state.tables import grown, stored


class LatentCache(NamedTuple):
    """One layer's latents of nodes, as [1, slots, rank + rotary size]."""

    latents: Tensor

    @staticmethod
    def empty(size: int, slots: int, **like: Any) -> "LatentCache":
        """`size` is the rank plus the rotary size, and `like` has a dtype and a device."""
        return LatentCache(torch.empty(1, slots, size, **like))

    @property
    def slot_bytes(self) -> int:
        return self.latents.shape[2] * self.latents.itemsize

    def with_room(self, slots: int) -> "LatentCache":
        """This cache, or a larger copy of it if it has fewer slots."""
        return LatentCache(grown(self.latents, slots))

    def attend(
        self,
        tree: Tree,
        queries: Tensor,
        latents: Tensor,
        prompts: Tensor,
        up: tuple[Tensor, Tensor],
        scale: float,
        kernel: Attend = attend,
        **options: Any,
    ) -> tuple[Tensor, "LatentCache"]:
        """Store each node's latent, and attend.

        Args:
            queries: [rows, heads, key size + rotary size].
            latents: [rows, rank + rotary size]. Rows past the tree's nodes are ignored.
            prompts: The prompts' latents, as [blocks, 1, block size, rank + rotary size].
            up: The projections to keys and to values, each [heads, its size, rank].
            options: Those of `Layer`, such as its `table`.

        Returns:
            The outputs, as [nodes, heads, value size], and the cache to use from now on. Without
            gradients that has the same memory as this one.
        """
        count, (to_keys, to_values) = tree.spans[-1].end_row, up
        heads, size, rank = to_keys.shape
        table = stored(self.latents, tree.paths[:count, -1].long(), latents[None, :count])
        folded = (queries[:count, :, :size].transpose(0, 1) @ to_keys).transpose(0, 1)
        folded = torch.cat([folded, queries[:count, :, size:].to(folded.dtype)], 2)
        layer = Layer(prompts, prompts[..., :rank], table, table[..., :rank], scale, **options)
        mixed = folded.new_empty(tree.shape.rows, heads, rank)
        kernel(folded, layer, tree, mixed)
        return (mixed[:count].transpose(0, 1) @ to_values.mT).transpose(0, 1), LatentCache(table)
