"""A trie's arrays as tensors, uploaded once per device."""

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from gen_plugins.rows.arrays import Array
from gen_plugins.trie.nodes import Nodes
from gen_plugins.trie.trie import Trie, contents_of


@dataclass(frozen=True, eq=False)
class DeviceNodes:
    """The arrays of `Nodes`. They live as long as the trie, so a CUDA graph may point at them."""

    tokens: Tensor
    offsets: Tensor
    reach: Tensor  # The same bits as int16, since torch can do little with uint16.
    changed: Tensor
    changed_reach: Tensor
    _eos: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + self.offsets.nbytes + self.reach.nbytes

    def eos(self, token_ids: tuple[int, ...]) -> Tensor:
        if token_ids not in self._eos:
            self._eos[token_ids] = upload(np.array(token_ids, np.int64), self.tokens.device)
        return self._eos[token_ids]

    def reach_of(self, nodes: Tensor) -> Tensor:
        """The fewest further tokens that complete an item, with any filter applied."""
        count = len(self.reach)
        stored = self.reach[nodes.clip(max=count - 1)].long() & 0xFFFF
        reach = torch.where(nodes < count, stored, 0)
        if len(self.changed):
            at = torch.searchsorted(self.changed, nodes).clip(max=len(self.changed) - 1)
            reach = torch.where(self.changed[at] == nodes, self.changed_reach[at], reach)
        return reach

    def children(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """The first child of each node, and the number of its children: none for node -1."""
        at = nodes.clip(0, len(self.offsets) - 2)
        first = self.offsets[at].long()
        return first, torch.where(at == nodes, self.offsets[at + 1] - first, 0)


_uploaded: WeakKeyDictionary[Nodes, dict[torch.device, DeviceNodes]] = WeakKeyDictionary()
_uploading = threading.RLock()
_MOST_PINNED_BYTES = 16 << 20
_derived: dict[int, dict[Hashable, Any]] = {}

Value = TypeVar("Value")


def upload(array: Array, device: torch.device) -> Tensor:
    """A large array waits for the device, since torch would keep its pinned copy for ever."""
    if array.nbytes <= _MOST_PINNED_BYTES:
        return send(array, device)
    with warnings.catch_warnings(action="ignore"):  # torch warns of writes that never come.
        return torch.from_numpy(array).to(device)


def send(array: Array, device: torch.device) -> Tensor:
    """Copy a small array to the device without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def fetch(tensor: Tensor) -> Array:
    """Copy a tensor to the host. It waits for all the work that is queued on the device."""
    return tensor.cpu().numpy()


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def row_numbers(counts: Array, device: torch.device) -> Tensor:
    """int64 [sum of counts]: each row's number, as many times as its count. It does not wait."""
    return torch.repeat_interleave(send(counts, device), output_size=int(counts.sum()))


def kept_with(array: Array, key: Hashable, make: Callable[[], Value]) -> Value:
    """Call `make` once for this array and key, and keep the result while the array lives.

    The result must not refer to the array, or neither is ever freed.
    """
    with _uploading:
        if id(array) not in _derived:
            _derived[id(array)] = {}
            weakref.finalize(array, _derived.pop, id(array))
        if key not in (own := _derived[id(array)]):
            own[key] = make()
        return own[key]


class UploadCache:
    """Keeps the arrays of filters and boosts on a device, within a fixed number of bytes.

    The least recently used go first, once they take over `most_bytes`. A larger one is never kept.
    """

    def __init__(self, device: torch.device, most_bytes: int) -> None:
        # By the array's id, which is safe as the entry holds the array.
        self._held = LRUCache[int, tuple[Array, Tensor]](most_bytes, lambda entry: entry[1].nbytes)
        self._device, self.clear = device, self._held.clear

    @property
    def nbytes(self) -> int:
        return int(self._held.currsize)

    def get(self, array: Array) -> Tensor:
        if (entry := self._held.get(id(array))) is None:
            signed = array.view(np.int16) if array.dtype == np.uint16 else array
            entry = array, upload(signed, self._device)
            if array.nbytes <= self._held.maxsize:
                self._held[id(array)] = entry
        return entry[1]

    def nodes(self, nodes: Nodes) -> DeviceNodes:
        """As `on_device`, for nodes with no overrides. What is already there is not sent again."""
        whole = _uploaded.get(nodes.whole, {}).get(self._device)
        if whole is not None:
            return whole if nodes.base is None else replace(whole, reach=self.get(nodes.reach))
        tokens, offsets, reach = map(self.get, (nodes.tokens, nodes.offsets, nodes.reach))
        return DeviceNodes(tokens, offsets, reach, tokens[:0], tokens[:0])


def on_device(nodes: Nodes, device: torch.device) -> DeviceNodes:
    with _uploading:
        copies = _uploaded.setdefault(nodes, {})
        if device not in copies:
            changes = np.array([nodes.changed, nodes.changed_reach], np.int64)
            changed, changed_reach = upload(changes, device)
            if nodes.base is None:
                arrays = nodes.tokens, nodes.offsets, nodes.reach.view(np.int16)
                tokens, offsets, reach = (upload(array, device) for array in arrays)
                copies[device] = DeviceNodes(tokens, offsets, reach, changed, changed_reach)
            else:
                shared = on_device(nodes.base, device)
                if nodes.reach is not nodes.base.reach:
                    shared = replace(shared, reach=upload(nodes.reach.view(np.int16), device))
                copies[device] = replace(shared, changed=changed, changed_reach=changed_reach)
        return copies[device]


def upload_trie(trie: Trie, device: torch.device) -> DeviceNodes:
    """Upload now what the first mask would."""
    return on_device(contents_of(trie).nodes, device)


def unload_trie(trie: Trie, device: torch.device) -> None:
    _uploaded.get(contents_of(trie).nodes, {}).pop(device, None)


def is_uploaded(trie: Trie, device: torch.device) -> bool:
    return device in _uploaded.get(contents_of(trie).nodes, ())
