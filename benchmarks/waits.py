"""Counts, on a machine with no GPU, how often a search would wait for one and what it sends."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from gen_plugins.kernels import triton_backend
from gen_plugins.runtime import search
from tests.rig.site.tape import waits as reads_values

CPU = torch.device("cpu")


@contextmanager
def as_on_cuda(device=CPU, note=lambda _: None):
    """Picks moves with the code that a CUDA device gets, and calls `note` with each kernel's name.

    What Triton's interpreter does to run a kernel is hidden from the counters of this module.
    """
    run = triton_backend.run_launches

    def hidden(device, launches):
        for launch in launches:
            note(launch.kernel.__name__)
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                run(device, [launch])

    with patch.object(search, "ranks_on", lambda _: True):
        assert search.has_kernel(device, torch.float32)  # Its check waits, once.
        with patch.object(triton_backend, "run_launches", hidden):
            yield


class _Operators(TorchDispatchMode):
    """Sees `item`, `nonzero`, indexing by a mask, and whatever else needs values on the host."""

    def __init__(self, note):
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if reads_values(function, args, kwargs or {}):
            self._note(function.__name__)
        return function(*args, **kwargs or {})


class _Copies(TorchFunctionMode):
    """Sees copies to the host, which on a CPU reach no operator."""

    def __init__(self, note):
        super().__init__()
        self._note = note

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("cpu", "tolist"):
            self._note(function.__name__)
        return function(*args, **kwargs or {})


@contextmanager
def noting_waits(note):
    """Calls `note` with the name of each operation that would wait for a GPU."""
    with _Copies(note), _Operators(note):
        yield


@contextmanager
def waits_by_pass(model):
    """Yields a list that gets, for each call of the model, the waits from it to the next."""
    waits, found = [], []

    def count(*_):
        found.append(waits[:])
        waits.clear()

    with model.register_forward_pre_hook(count), as_on_cuda(), noting_waits(waits.append):
        yield found
    found[:] = [*found[1:], waits]


@contextmanager
def bytes_crossing(device=CPU, note=lambda *_: None):
    """Yields a counter of the bytes that would be "sent" to a GPU and "fetched" from it.

    `note` is also called with each of those words and a count.
    """
    counts, from_numpy, cpu = Counter(), torch.from_numpy, torch.Tensor.cpu

    def send(array):
        counts["sent"] += array.nbytes
        note("sent", array.nbytes)
        return from_numpy(array)

    def fetch(tensor):
        counts["fetched"] += tensor.nbytes
        note("fetched", tensor.nbytes)
        return cpu(tensor)

    with as_on_cuda(device), patch("torch.from_numpy", send), patch("torch.Tensor.cpu", fetch):
        yield counts
