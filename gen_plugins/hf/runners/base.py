"""What the runners of a transformers model have in common."""

from collections.abc import Iterator, Sequence
from functools import partial, update_wrapper
from itertools import chain
from types import MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.hf.inputs.adapters import using_adapters
from gen_plugins.hf.model import dtype_of
from gen_plugins.rows.arrays import Array
from gen_plugins.runtime.columns import Columns
from gen_plugins.runtime.runner import Runner, in_order
from gen_plugins.runtime.self_check import Unsupported, is_plain


class ModelRunner(Runner):
    """A model's output layer is part of its `forward`, so a head here is a view of the model."""

    def __init__(self, model: Any, vocab_size: int | None) -> None:
        self.model, self.vocab_size = model, vocab_size
        self.device, self.dtype = model.device, dtype_of(model)

    def output_layer(self, columns: Columns | None) -> Any:
        if columns is None or self.vocab_size is None:
            return self.model
        return narrowed(self.model, self.vocab_size, columns.on(self.device))


class SplitRunner(ModelRunner):
    """Prompts that cannot share a batch: a runner for each group, with the group's numbers."""

    def __init__(self, runners: list[tuple[Array, ModelRunner]], adapters: Sequence[str]) -> None:
        self._runners, self._adapters, first = runners, adapters, runners[0][1]
        super().__init__(first.model, first.vocab_size)
        self.look_ahead = first.look_ahead

    def schedule(self, depths: Array, *, is_first: bool) -> Iterator[Array]:
        return self._runners[0][1].schedule(depths, is_first=is_first)

    def run_prompts(self, roots: NodeBatch, head: Any) -> Iterator[Tensor]:
        return self.run_nodes(roots, head)

    def run_nodes(self, nodes: NodeBatch, head: Any) -> Iterator[Tensor]:
        parts: list[Tensor] = []
        order = []
        for numbers, runner in self._runners:
            if len(rows := np.flatnonzero(np.isin(nodes.prompts, numbers))):
                own = nodes.take(rows)
                own = own._replace(prompts=numbers.searchsorted(own.prompts))
                with using_adapters(self._adapters[numbers[0] :][:1]):
                    parts += runner.run(own, head)
                order.append(rows)
        yield in_order(parts, order)


def narrowed(model: Any, vocab_size: int, tokens: Tensor) -> Any:
    """A view of the model with a logit for each of `tokens` alone.

    The view is a shallow copy that runs the model's own `forward`, so whatever that does to the
    logits, such as a scale or a cap, still applies. The model itself is not changed.
    """
    head = model.get_output_embeddings()
    if not all(map(is_plain, chain(head.parameters(), head.buffers()))):
        raise Unsupported("its output layer is quantized, sharded or offloaded")
    route = next(name for name, module in model.named_modules() if module is head).split(".")
    view = parent = shallow_copy(model)
    for name in route:
        for key, buffer in parent._buffers.items():  # BART keeps the head's bias on the way to it.
            if buffer is not None and buffer.shape[-1:] == (vocab_size,):
                parent._buffers[key] = buffer.index_select(-1, tokens.to(buffer.device))
        parent._modules[name] = parent = shallow_copy(parent._modules[name])
    _keep_rows(parent, vocab_size, tokens)
    return view


def _keep_rows(copy: Any, vocab_size: int, tokens: Tensor) -> None:
    """Cut whatever has a row for each token: a weight, a bias, or an adapter's last matrix."""
    for tensors in (copy._parameters, copy._buffers):
        for name, tensor in tensors.items():
            if tensor is not None and tensor.shape[:1] == (vocab_size,):
                tensors[name] = tensor.index_select(0, tokens.to(tensor.device))
    for name, child in copy._modules.items():
        if child is not None:
            copy._modules[name] = shallow_copy(child)
            _keep_rows(copy._modules[name], vocab_size, tokens)


def shallow_copy(module: nn.Module) -> Any:
    """A module with the same parameters and children, in tables of its own."""
    copy = object.__new__(type(module))
    tables = {name: dict(vars(module)[name]) for name in ("_modules", "_parameters", "_buffers")}
    vars(copy).update(vars(module) | tables)
    # accelerate's hooks replace `forward` by functions that are bound to the original.
    for name in vars(module).keys() & {"forward", "_old_forward"}:
        if isinstance(old := vars(module)[name], MethodType) and old.__self__ is module:
            vars(copy)[name] = MethodType(old.__func__, copy)
        elif isinstance(old, partial) and old.args == (module,):
            vars(copy)[name] = update_wrapper(partial(old.func, copy), old)
    return copy
