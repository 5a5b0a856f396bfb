"""A trie's arrays as tensors, uploaded once per device, and the torch operations over them."""

import threading
import warnings
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.moves import Scorer
from gen_plugins.beam.ops import HOST, Ops, Vector
from gen_plugins.trie.arrays import Array
from gen_plugins.trie.nodes import Nodes


@dataclass(frozen=True)
class DeviceNodes:
    """The arrays of `Nodes`. They live as long as the trie, so a CUDA graph may point at them."""

    tokens: Tensor
    offsets: Tensor
    reach: Tensor  # The same bits as int16, since torch can do little with uint16.
    changed: Tensor
    changed_reach: Tensor
    _eos: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    def eos(self, token_ids: tuple[int, ...]) -> Tensor:
        if token_ids not in self._eos:
            self._eos[token_ids] = upload(np.array(token_ids, np.int64), self.tokens.device)
        return self._eos[token_ids]


_uploaded: WeakKeyDictionary[Nodes, dict[torch.device, DeviceNodes]] = WeakKeyDictionary()
_uploading = threading.RLock()


def upload(array: Array, device: torch.device) -> Tensor:
    if array.flags.writeable:
        return torch.from_numpy(array).to(device)
    with warnings.catch_warnings(action="ignore"):  # torch warns of writes that never come.
        return torch.from_numpy(array).to(device)


def send(array: Array, device: torch.device) -> Tensor:
    """Copy a small array to the device without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def on_device(nodes: Nodes, device: torch.device) -> DeviceNodes:
    with _uploading:
        copies = _uploaded.setdefault(nodes, {})
        if device not in copies:
            changes = np.array([nodes.changed, nodes.changed_reach], np.int64)
            changed, changed_reach = upload(changes, device)
            if nodes.unfiltered is None:
                arrays = nodes.tokens, nodes.offsets, nodes.reach.view(np.int16)
                tokens, offsets, reach = (upload(array, device) for array in arrays)
                copies[device] = DeviceNodes(tokens, offsets, reach, changed, changed_reach)
            else:
                shared = on_device(nodes.unfiltered, device)
                copies[device] = replace(shared, changed=changed, changed_reach=changed_reach)
        return copies[device]


class DeviceOps(Ops):
    """Keeps a search's nodes, candidates and top-k on one torch device."""

    xp = torch

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def arrays(self, nodes: Nodes) -> DeviceNodes:
        return on_device(nodes, self.device)

    def to_host(self, values: Tensor) -> Array:
        return values.cpu().numpy()

    def repeat(self, values: Tensor, counts: Tensor) -> Tensor:
        return values.repeat_interleave(counts)

    def kth_largest(self, values: Tensor, k: int) -> Tensor:
        return values.topk(k, sorted=False).values.min()

    def row_max(self, values: Tensor, rows: Tensor, count: int) -> Tensor:
        return self.full(count, -torch.inf).scatter_reduce_(0, rows, values, "amax")

    def row_sum(self, values: Tensor, rows: Tensor, count: int) -> Tensor:
        return self.full(count, 0.0).index_add_(0, rows, values)


def ops_for(device: torch.device) -> Ops:
    """Where a search keeps its books. They need float64, which few devices but CUDA's have."""
    return DeviceOps(device) if device.type == "cuda" else HOST


def scorer(logprobs: Tensor) -> Scorer:
    """Looks tokens up in [rows, vocabulary], for a search on the host or on the same device."""

    def look_up(rows: Vector, tokens: Vector) -> Vector:
        if isinstance(rows, Tensor):
            return logprobs[rows, tokens]
        if logprobs.is_cpu and logprobs.dtype == torch.float32:
            return logprobs.numpy()[rows, tokens]
        return logprobs[torch.from_numpy(rows), torch.from_numpy(tokens)].float().cpu().numpy()

    return look_up
