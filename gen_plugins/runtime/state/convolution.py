"""What a short causal convolution keeps for a node: its input."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gen_plugins.kernels.attention.inputs import Tree
from gen_plugins.kernels.device import row_numbers
from gen_plugins.runtime.state.tables import PromptState, grown, steps_up, stored


class ConvolutionCache(NamedTuple):
    """One depthwise convolution's inputs of nodes, as [slots, channels]."""

    inputs: Tensor

    @staticmethod
    def empty(channels: int, slots: int, **like: Any) -> "ConvolutionCache":
        """`like` has a dtype and a device."""
        return ConvolutionCache(torch.empty(slots, channels, **like))

    @property
    def slot_bytes(self) -> int:
        return self.inputs.shape[1] * self.inputs.itemsize

    def with_room(self, slots: int) -> "ConvolutionCache":
        """This cache, or a larger copy of it if it has fewer slots."""
        return ConvolutionCache(grown(self.inputs, slots))

    def convolve(
        self, tree: Tree, inputs: Tensor, tail_of: PromptState, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, "ConvolutionCache"]:
        """Store each node's input, and convolve it with its ancestors' and its prompt's last few.

        Args:
            inputs: [rows, channels]. Rows past the tree's nodes are ignored.
            tail_of: Gives a prompt's last inputs, oldest first, as [channels, width - 1 or more].
                They start with zeros if the prompt is shorter.
            weight: [channels, width], with the node's own tap last.
            bias: [channels].

        Returns:
            The outputs before any activation, as [nodes, channels] in float32 or wider, and the
            cache to use from now on. Without gradients that has the same memory as this one.
        """
        reach, dtype = weight.shape[1] - 1, torch.promote_types(inputs.dtype, torch.float32)
        slots, is_node = steps_up(tree, reach)
        inputs, taps = inputs[: len(slots)], weight.T.flip(0).to(dtype).contiguous()
        table = stored(self.inputs, slots[:, 0], inputs)
        out = inputs * taps[0] if bias is None else torch.addcmul(bias, inputs, taps[0])
        if reach:
            tails = torch.cat([tail_of(span)[:, -reach:].T for span in tree.spans])
            counts = np.array([span.end_row - span.first_row for span in tree.spans])
            # Where each node would be among `tails`, if its prompt's tail went on down its path.
            places = (row_numbers(counts, out.device) + 1) * reach + tree.depths[: len(slots)] - 1
        for step in range(1, reach + 1):
            above = tails.index_select(0, (places - step).clip(max=len(tails) - 1))
            if step < slots.shape[1]:
                above = table.index_select(0, slots[:, step]).where(is_node[:, step, None], above)
            out = out.addcmul(above, taps[step])
        return out, ConvolutionCache(table)
