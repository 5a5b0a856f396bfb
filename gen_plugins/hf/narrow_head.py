"""A view of a model whose output layer has the rows of a few tokens alone.

The view is a shallow copy that runs the model's own `forward`, so whatever that does to the logits,
such as a scale or a cap, still applies. The model itself is not changed.
"""

from typing import Any

from torch import Tensor, nn

from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Array


class NarrowHead:
    def __init__(self, model: Any, vocab_size: int) -> None:
        head = model.get_output_embeddings()
        name = next(name for name, module in model.named_modules() if module is head)
        self._model, self._route, self._vocab_size = model, name.split("."), vocab_size
        self._last: tuple[Array, Any] | None = None

    def view(self, columns: Array) -> Any:
        """The model, with a logit for each of `columns`."""
        if self._last is None or self._last[0] is not columns:
            tokens = send(columns, self._model.device).long()
            self._last = columns, self._along(self._model, self._route, tokens)
        return self._last[1]

    def _along(self, module: Any, route: list[str], tokens: Tensor) -> Any:
        """Copies the modules on the way to the head. BART keeps its bias on one of them."""
        if not route:
            return self._narrowed(module, tokens)
        copy = _shallow(module)
        copy._modules[route[0]] = self._along(module._modules[route[0]], route[1:], tokens)
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.shape[-1:] == (self._vocab_size,):
                copy._buffers[name] = buffer.index_select(-1, tokens.to(buffer.device))
        return copy

    def _narrowed(self, module: Any, tokens: Tensor) -> Any:
        """Cuts whatever has a row for each token: a weight, a bias, or an adapter's last matrix."""
        copy = _shallow(module)
        for tensors in (copy._parameters, copy._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and tensor.shape[:1] == (self._vocab_size,):
                    tensors[name] = tensor.index_select(0, tokens.to(tensor.device))
        for name, child in module._modules.items():
            copy._modules[name] = child if child is None else self._narrowed(child, tokens)
        return copy


def _shallow(module: nn.Module) -> Any:
    copy = object.__new__(type(module))
    tables = {name: dict(vars(module)[name]) for name in ("_modules", "_parameters", "_buffers")}
    vars(copy).update(vars(module) | tables)
    return copy
