"""Counts how often a search would wait for a GPU, on a machine that has none."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from gen_plugins.kernels.device_ops import DeviceOps

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def ranked_as_on_cuda(scores):
    return scores, DeviceOps(scores.device)


class _Operators(TorchDispatchMode):
    """Sees `item`, `nonzero`, indexing by a mask, and whatever else needs values on the host."""

    def __init__(self, waits):
        super().__init__()
        self._waits = waits

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, waits = kwargs or {}, bool(_READS_VALUES & set(function.tags))
        if function.__name__.startswith(("index.", "index_put")):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if waits and kwargs.get("output_size") is None:
            self._waits.append(function.__name__)
        return function(*args, **kwargs)


class _Copies(TorchFunctionMode):
    """Sees copies to the host, which on a CPU reach no operator."""

    def __init__(self, waits):
        super().__init__()
        self._waits = waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("cpu", "tolist"):
            self._waits.append(function.__name__)
        return function(*args, **kwargs or {})


@contextmanager
def waits_by_pass(model):
    """Yields a list that gets, for each call of the model, the waits from it to the next."""
    waits, found = [], []

    def count(*_):
        found.append(waits[:])
        waits.clear()

    hook = model.register_forward_pre_hook(count)
    with (
        patch("gen_plugins.hf.engine.for_ranking", ranked_as_on_cuda),
        _Copies(waits),
        _Operators(waits),
    ):
        yield found
    hook.remove()
    found[:] = [*found[1:], waits]
