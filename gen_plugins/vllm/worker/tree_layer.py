"""What the stand-ins for vLLM's layers share. Each runs a tree when it is handed one.

vLLM looks these methods up at each call, inside ops that it does not compile, so this works in
compiled models too. The nodes' state goes into slots of our own: vLLM's cache is only read.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gen_plugins.kernels.attention.choice import Attend
from gen_plugins.kernels.attention.inputs import Tree


@dataclass(eq=False)
class TreeMetadata:
    """Stands where the layers of one group of the cache expect their backend's metadata."""

    tree: Tree
    table: Tensor  # int32 [requests, blocks]: the blocks of every request.
    block_size: int
    attend: Attend
    errors: list[Exception]
    num_decode_tokens = 0  # Latent attention reads it on the way to a write that we have voided.

    def fill(self, output: Tensor, work: Callable[[], object]) -> Tensor:
        """Let `work` write the nodes' rows of `output`. An error waits for the end of the pass."""
        rows = self.tree.shape.rows
        try:
            work()
        except Exception as error:  # The pass must go on, or the other ranks would wait for ever.
            self.errors.append(error)
            rows = 0
        if rows < len(output):
            output[rows:] = 0  # The padding of one of vLLM's graphs.
        return output


class StandIn(ABC):
    """Stands in for one method of a layer, and holds the layer's nodes."""

    def __init__(self, layer: Any, dtype: torch.dtype, device: torch.device) -> None:
        self._layer = layer
        self._like: dict[str, Any] = {"dtype": dtype, "device": device}
        self.resize(0)
        self._stock: Callable[..., Any] = getattr(*self._seam())
        setattr(*self._seam(), self)

    def uninstall(self) -> None:
        setattr(*self._seam(), self._stock)

    @abstractmethod
    def _seam(self) -> tuple[Any, str]:
        """The object whose method this stands in for, and the method's name."""

    @property
    @abstractmethod
    def slot_bytes(self) -> int:
        """The memory that one node takes."""

    @abstractmethod
    def resize(self, slots: int) -> None:
        """Hold memory for this many nodes, and forget those that it has."""

    @abstractmethod
    def check_cache(self) -> None:
        """Raise `Unsupported` unless the cache that vLLM has made for it has the known layout."""
