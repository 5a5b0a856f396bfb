"""Makes vLLM's short convolutions, gated delta rules and Mamba2 layers run a tree.

Each has a state for each request, in the block that holds the request's last token. Without
prefix caching, one block spans the longest request.
"""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from gen_plugins.kernels.attention.inputs import Span
from gen_plugins.runtime.self_check import Unsupported
from gen_plugins.runtime.state.convolution import ConvolutionCache
from gen_plugins.runtime.state.recurrence import RecurrenceCache
from gen_plugins.vllm.compat import get_forward_context
from gen_plugins.vllm.worker.tree_layer import StandIn, TreeMetadata


def _state(states: Tensor, of: TreeMetadata, span: Span) -> Tensor:
    """A copy of a prompt's state. Indexing by one number of the table would wait for the device."""
    column = (span.end - 1) // of.block_size
    return states[of.table[span.prompt, column : column + 1]][0]


class _Convolving(StandIn):
    """A layer that starts with a short convolution, whose last inputs are its first state."""

    _CONVOLUTION = "conv1d"  # The name of its module, whose weight is [channels, 1, width].

    @property
    def slot_bytes(self) -> int:
        return self._inputs.slot_bytes

    def resize(self, slots: int) -> None:
        self._convolution = getattr(self._layer, self._CONVOLUTION)
        self._inputs = ConvolutionCache.empty(len(self._convolution.weight), slots, **self._like)

    def check_cache(self) -> None:
        channels, _, width = self._convolution.weight.shape
        tail, *rest = shapes = [tuple(states.shape[1:]) for states in self._layer.kv_cache]
        if sorted(tail) != sorted((channels, width - 1)) or rest != self._other_states():
            raise Unsupported(f"a layer's states have the shapes {shapes}")

    def _other_states(self) -> list[tuple[int, ...]]:
        return []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        by_layer = get_forward_context().attn_metadata
        of = by_layer.get(self._layer.prefix) if isinstance(by_layer, dict) else None
        if type(of) is not TreeMetadata:
            return self._stock(*args, **kwargs)
        return self._run(of, *args, **kwargs)

    @abstractmethod
    def _run(self, of: TreeMetadata, *args: Any, **kwargs: Any) -> None:
        """Do for the nodes what the method does, given the method's own arguments."""

    def _convolve(self, of: TreeMetadata, inputs: Tensor) -> Tensor:
        """inputs: [tokens, channels]. Returns float32 [nodes, channels]."""
        weight, bias = self._convolution.weight[:, 0], self._convolution.bias
        tails = self._layer.kv_cache[0]
        tails = tails if tails.shape[1] == len(weight) else tails.mT  # vLLM has both layouts.
        return self._inputs.convolve(
            of.tree, inputs, lambda span: _state(tails, of, span), weight, bias
        )[0]


class TreeShortConvolution(_Convolving):
    """Stands in for the forward of a `ShortConv`, with its two projections."""

    _CONVOLUTION = "conv"

    def _seam(self) -> tuple[Any, str]:
        is_cpu = self._like["device"].type == "cpu"
        return self._layer, "forward_native" if is_cpu else "forward_cuda"

    def _run(self, of: TreeMetadata, hidden_states: Tensor, output: Tensor) -> None:
        before, after, inputs = self._layer.in_proj(hidden_states)[0].chunk(3, 1)
        mixed, rows = torch.empty_like(inputs), of.tree.shape.rows
        of.fill(mixed, lambda: mixed[:rows].copy_(self._convolve(of, before * inputs)))
        output[:] = self._layer.out_proj(after * mixed)[0]  # A collective, so it always runs.


class _Recurrent(_Convolving):
    """A convolution and then a recurrence, whose state is [heads, value size, key size]."""

    @abstractmethod
    def _sizes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """This rank's numbers of key heads and of heads, and the sizes of a key and of a value."""

    @property
    def slot_bytes(self) -> int:
        return super().slot_bytes + self._nodes.slot_bytes

    def resize(self, slots: int) -> None:
        super().resize(slots)
        heads, sizes = self._sizes()
        self._nodes = RecurrenceCache.empty(heads, slots, sizes, **self._like)

    def _other_states(self) -> list[tuple[int, ...]]:
        (_, heads), (key_size, value_size) = self._sizes()
        return [(heads, value_size, key_size)]

    def _matrix(self, of: TreeMetadata, span: Span) -> Tensor:
        """[heads, key size, value size]"""
        return _state(self._layer.kv_cache[1], of, span).mT


class TreeGatedDelta(_Recurrent):
    """Stands in for the `_forward_core` of a gated delta rule."""

    def _seam(self) -> tuple[Any, str]:
        return self._layer, "_forward_core"

    def _sizes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        layer = self._layer
        heads = layer.num_k_heads // layer.tp_size, layer.num_v_heads // layer.tp_size
        return heads, (layer.head_k_dim, layer.head_v_dim)

    def _run(
        self, of: TreeMetadata, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor
    ) -> None:
        """mixed_qkv: [tokens, channels]. a, b: [tokens, heads]. out: [tokens, heads, size]."""
        layer, rows = self._layer, of.tree.shape.rows
        (key_heads, heads), (key_size, value_size) = self._sizes()

        def work() -> None:
            widths = [key_heads * key_size, key_heads * key_size, heads * value_size]
            queries, keys, values = silu(self._convolve(of, mixed_qkv)).split(widths, 1)
            core_attn_out[:rows] = self._nodes.gated_delta(
                of.tree,
                queries.unflatten(1, (key_heads, -1)),
                keys.unflatten(1, (key_heads, -1)),
                values.unflatten(1, (heads, -1)),
                -layer.A_log.float().exp() * softplus(a[:rows].float() + layer.dt_bias),
                b[:rows].float().sigmoid() * getattr(layer, "beta_scale", 1.0),
                lambda span: self._matrix(of, span),
            )[0]

        of.fill(core_attn_out, work)


class TreeMamba2(_Recurrent):
    """Stands in for the `conv_ssm_forward` of a `MambaMixer2`."""

    def _seam(self) -> tuple[Any, str]:
        return self._layer, "conv_ssm_forward"

    def _sizes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        layer = self._layer
        heads = layer.n_groups // layer.tp_size, layer.num_heads // layer.tp_size
        return heads, (layer.ssm_state_size, layer.head_dim)

    def _run(self, of: TreeMetadata, projected_states: Tensor, output: Tensor) -> None:
        """projected_states: [tokens, the gate, x, B, C and dt]. output: [tokens, as wide as x]."""
        layer, rows = self._layer, of.tree.shape.rows
        (groups, heads), (state_size, head_size) = self._sizes()

        def work() -> None:
            widths = [heads * head_size, groups * state_size, groups * state_size]
            _, inputs, steps = projected_states[:rows].split([widths[0], sum(widths), heads], 1)
            values, keys, queries = silu(self._convolve(of, inputs)).split(widths, 1)
            output[:rows] = self._nodes.mamba2(
                of.tree,
                queries.unflatten(1, (groups, -1)),
                keys.unflatten(1, (groups, -1)),
                values.unflatten(1, (heads, -1)),
                softplus(steps.float() + layer.dt_bias),
                layer.A,
                layer.D,
                lambda span: self._matrix(of, span),
            )[0].flatten(1)

        of.fill(output, work)
