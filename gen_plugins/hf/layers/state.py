"""Makes a transformers model run its convolutions and recurrences over a tree.

Every model that has them calls three functions of its own Python module, which a pass replaces.
They lie above the choice of kernel, so flash-linear-attention, mamba_ssm and hub kernels run the
prompt alone. The model's cache hands out a `TreeState` in place of a tensor, and takes back the
next. A model that does anything else with it fails the self-check.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.cache_utils import LinearAttentionLayer

from gen_plugins.hf.layers.attention import Seams, TreeLayer, current_pass
from gen_plugins.kernels.attention.inputs import Tree
from gen_plugins.runtime.self_check import Unsupported
from gen_plugins.runtime.state.convolution import ConvolutionCache
from gen_plugins.runtime.state.recurrence import RecurrenceCache


class TreeState(NamedTuple):
    """One convolution's or recurrence's state."""

    prompts: Tensor  # [prompts, ...], as the stock cache held it.
    nodes: Any = None  # A `ConvolutionCache` or a `RecurrenceCache`, once a node has run.

    def entered(self, empty: Callable[[], Any]) -> tuple[Tree, Any]:
        """The running pass's tree, and the nodes' cache with room for it."""
        ran = current_pass()
        nodes = (self.nodes or empty()).with_room(ran.slot_count)
        return ran.tree_on(self.prompts.device, False), nodes


class StateLayer(LinearAttentionLayer):
    """Takes over from a cache layer that holds the prompts' states.

    Its tables are replaced and never changed, so that a shallow copy stays as it was.
    """

    conv_states: dict[int, Any]
    recurrent_states: dict[int, Any]

    def __init__(self, filled: Any) -> None:
        self.__dict__.update(filled.__dict__)
        self.conv_states, self.recurrent_states = (
            {number: None if held is None else TreeState(held) for number, held in table.items()}
            for table in (filled.conv_states, filled.recurrent_states)
        )

    def update_conv_state(self, state: Any, state_idx: int = 0, *_: Any, **__: Any) -> Any:
        self.conv_states = self.conv_states | {state_idx: _ours(state)}

    def update_recurrent_state(self, state: Any, state_idx: int = 0, **_: Any) -> Any:
        self.recurrent_states = self.recurrent_states | {state_idx: _ours(state)}

    def get_seq_length(self) -> int:
        return current_pass().seen_length


class HybridLayer(TreeLayer, StateLayer):
    """Takes over from a cache layer that has keys and values beside its states, as in Falcon-H1."""

    def __init__(self, filled: Any) -> None:
        TreeLayer.__init__(self, filled)
        StateLayer.__init__(self, filled)


def _ours(state: Any) -> TreeState:
    if not isinstance(state, TreeState):
        raise Unsupported("a layer keeps a state in a way of its own")
    return state


def _convolve(
    conv1d: Any,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **_: Any,
) -> Tensor:
    """hidden_states: [nodes, channels, 1], as is the result."""
    state, inputs = cache.get_conv_state(layer_idx, state_idx), hidden_states[:, :, 0]
    tails, like = state.prompts, {"dtype": inputs.dtype, "device": inputs.device}
    tree, nodes = state.entered(lambda: ConvolutionCache.empty(inputs.shape[1], 0, **like))
    out, nodes = nodes.convolve(
        tree, inputs, lambda span: tails[span.prompt], conv1d.weight[:, 0], conv1d.bias
    )
    cache.update_conv_state(TreeState(tails, nodes), layer_idx, state_idx)
    return (ACT2FN[activation](out) if activation else out).to(inputs.dtype)[:, :, None]


def _gated_delta(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: TreeState,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, TreeState]:
    """Each tensor is [nodes, 1, heads, ...]."""
    if not use_qk_l2norm_in_kernel:
        raise Unsupported("its delta rule does not normalize its keys")
    states, keys, values = initial_state.prompts, key[:, 0], value[:, 0]
    tree, nodes = _recurrence(initial_state, keys, values)
    out, nodes = nodes.gated_delta(
        tree, query[:, 0], keys, values, g[:, 0], beta[:, 0], lambda span: states[span.prompt]
    )
    return out.to(query.dtype).contiguous()[:, None], TreeState(states, nodes)


def _mamba2(
    module: Any, hidden_states: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: Any, **_: Any
) -> Tensor:
    """Each tensor is [nodes, 1, numbers], as is the result."""
    state = cache.get_recurrent_state(module.layer_idx)
    states, values = state.prompts, hidden_states[:, 0].unflatten(1, (module.num_heads, -1))
    queries, keys = (each[:, 0].unflatten(1, (module.n_groups, -1)) for each in (C, B))
    steps = nn.functional.softplus(dt[:, 0].float() + module.dt_bias).clip(*module.time_step_limit)
    rates = -module.A_log.float().exp()
    tree, nodes = _recurrence(state, keys, values)
    out, nodes = nodes.mamba2(
        tree, queries, keys, values, steps, rates, module.D, lambda span: states[span.prompt].mT
    )
    cache.update_recurrent_state(TreeState(states, nodes), module.layer_idx)
    return out.to(values.dtype, memory_format=torch.contiguous_format).flatten(1)[:, None]


def _recurrence(state: TreeState, keys: Tensor, values: Tensor) -> tuple[Tree, RecurrenceCache]:
    heads, sizes = zip(keys.shape[1:], values.shape[1:], strict=True)
    return state.entered(lambda: RecurrenceCache.empty(heads, 0, sizes, device=keys.device))


def state_seams(modules: list[nn.Module], layers: list[StateLayer]) -> Seams:
    """Raises `Unsupported` if the model's code lacks a seam for what its cache layers hold."""
    names = {kind.__module__ for own in set(map(type, modules)) for kind in own.__mro__}
    owners = [sys.modules[name] for name in names if name.startswith("transformers.models.")]

    def found(**ours: Callable[..., Any]) -> Seams:
        return {(owner, name): ours[name] for owner in owners for name in ours.keys() & vars(owner)}

    convolutions = found(causal_conv1d_forward=_convolve)
    recurrences = found(torch_recurrent_gated_delta_rule=_gated_delta, mamba2_scan_forward=_mamba2)
    if not convolutions:
        raise Unsupported("its convolutions are its own, or this transformers is too old to share")
    if not recurrences and any(any(layer.recurrent_states.values()) for layer in layers):
        raise Unsupported("its recurrence is neither a gated delta rule nor Mamba2")
    return {**convolutions, **recurrences}
