"""What an attention layer keeps for a node: its key and its value."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gen_plugins.kernels.attention.inputs import Layer, Tree
from gen_plugins.runtime.state.tables import grown, stored


class NodeCache(NamedTuple):
    """One layer's keys and values of nodes, each [key heads, slots, head size]."""

    keys: Tensor
    values: Tensor

    @staticmethod
    def empty(heads: int, slots: int, sizes: tuple[int, int], **like: Any) -> "NodeCache":
        """`sizes` are those of a key and of a value, and `like` has a dtype and a device."""
        return NodeCache(*(torch.empty(heads, slots, size, **like) for size in sizes))

    @property
    def slots(self) -> int:
        return self.keys.shape[1]

    def with_room(self, slots: int) -> "NodeCache":
        """This cache, or a larger copy of it if it has fewer slots."""
        return self if slots <= self.slots else NodeCache(*(grown(part, slots) for part in self))

    def after(self, tree: Tree, keys: Tensor, values: Tensor) -> "NodeCache":
        """A copy with the batch's keys and values, each [rows, key heads, head size], stored.

        This is for gradients: a backward pass needs the cache as each batch found it. Otherwise
        attention stores them itself, in place.
        """
        slots, fresh = tree.paths[:, -1].long(), (keys, values)
        pairs = zip(self, fresh, strict=True)
        return NodeCache(*(stored(old, slots, new.transpose(0, 1)) for old, new in pairs))

    def beside(self, keys: Tensor, values: Tensor, scale: float, **options: Any) -> Layer:
        """The inputs of attention, given the prompts' keys and values and `Layer`'s options."""
        return Layer(keys, values, self.keys, self.values, scale, **options)
