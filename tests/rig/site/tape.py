"""Stands in for a CUDA graph on a CPU: it records what some work launches, and replays just that.

As in a graph, a replay runs no Python of the work's, and has the very tensors, sizes and numbers
of the recording. So a value that was read on the host is baked in, and shows as a wrong result.
"""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ON_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
REPLAYS = []  # How many launches each replay made.


def waits(function, args, kwargs):
    """Whether an operator needs a value on the host, as `item` and `nonzero` do."""
    if function.__name__.startswith(("index.", "index_put")):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(_READS_VALUES & set(function.tags)) and kwargs.get("output_size") is None


class _Operators(TorchDispatchMode):
    def __init__(self, steps):
        super().__init__()
        self._steps = steps

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if waits(function, args, kwargs):
            raise RuntimeError(f"{function} is not permitted while a graph is captured")
        if function.namespace == "vllm":  # Such an operator is Python, which no graph records.
            with self:
                return function.redispatch(_ON_CPU, *args, **kwargs)
        result = function(*args, **kwargs)
        # A view needs no replay. But some, such as `reshape` and `to`, may have made a copy.
        if not function.is_view or _memory(tree_leaves(result)[0]) != _memory(args[0]):
            self._steps.append(partial(_again, function, args, kwargs, result))
        return result


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


def _again(function, args, kwargs, old):
    for held, new in zip(tree_leaves(old), tree_leaves(function(*args, **kwargs)), strict=True):
        if isinstance(held, torch.Tensor) and held.data_ptr() != new.data_ptr():
            held.copy_(new)


def record(work, device, pool):
    """In place of `gen_plugins.runtime.graphs.record`."""
    from triton.runtime.interpreter import GridExecutor

    steps, launch = [], GridExecutor.__call__

    def recorded(*args, **kwargs):
        steps.append(partial(launch, *args, **kwargs))
        with _disable_current_modes():
            steps[-1]()

    def replay():
        REPLAYS.append(len(steps))
        with torch.inference_mode():
            for step in steps:
                step()

    with patch.object(GridExecutor, "__call__", recorded), _Operators(steps):
        return work(), replay


@contextmanager
def in_place_of_cuda_graphs():
    """GEN_PLUGINS_ENABLE=graphs then holds on a CPU too."""
    from gen_plugins.runtime import graphs
    from gen_plugins.switches import enabled

    with ExitStack() as stack:
        stack.enter_context(patch.object(graphs, "record", record))
        stack.enter_context(patch.object(graphs, "are_wanted", lambda _: enabled("graphs")))
        yield
