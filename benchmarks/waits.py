"""Counts, on a machine with no GPU, how often a search would wait for one and what it sends."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.rig.site.tape import waits as reads_values


def as_on_cuda():
    """Ranks with the code that a CUDA device gets."""
    return patch("gen_plugins.runtime.search.ranks_on", lambda _: True)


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
def bytes_crossing():
    """Yields a counter of the bytes that would be "sent" to a GPU and "fetched" from it."""
    counts, from_numpy, cpu = Counter(), torch.from_numpy, torch.Tensor.cpu

    def send(array):
        counts["sent"] += array.nbytes
        return from_numpy(array)

    def fetch(tensor):
        counts["fetched"] += tensor.nbytes
        return cpu(tensor)

    with as_on_cuda(), patch("torch.from_numpy", send), patch("torch.Tensor.cpu", fetch):
        yield counts
