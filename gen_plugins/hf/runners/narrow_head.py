"""A view of a model whose output layer has the rows of a few tokens alone.

The view is a shallow copy that runs the model's own `forward`, so whatever that does to the logits,
such as a scale or a cap, still applies. The model itself is not changed.
"""

from typing import Any

from torch import Tensor, nn


def narrowed(model: Any, vocab_size: int, tokens: Tensor) -> Any:
    """The model, with a logit for each of `tokens`."""
    head = model.get_output_embeddings()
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
    return copy
