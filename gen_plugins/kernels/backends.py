"""Which backend runs, and the check that Triton's must pass before it is trusted."""

from functools import cache
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from gen_plugins.errors import InputError, require
from gen_plugins.kernels import cpu_backend, torch_backend
from gen_plugins.kernels.fallback import warn_on_failure
from gen_plugins.switches import enabled
from gen_plugins.trie.nodes import Nodes
from gen_plugins.trie.trie import Trie, contents_of


class Backend(Protocol):
    """What each `*_backend` module offers. Logits have adjacent columns and at least one row."""

    def apply_bitmask(self, logits: Tensor, bitmask: Tensor, rows: Tensor | None) -> None: ...

    def mask_rows(
        self,
        logits: Tensor,
        nodes: Nodes,
        tokens: Tensor,
        lengths: Tensor,
        eos_token_ids: tuple[int, ...],
        rows: Tensor | None,
    ) -> int: ...


class MaskShape(NamedTuple):
    """What makes Triton compile the kernels of a call anew."""

    operation: str = "trie"  # Or "bitmask".
    dtype: torch.dtype = torch.float32
    columns: int = 0  # 0 if 16 divides the count, and otherwise 1. The stride is kept likewise.
    stride: int = 0
    by_index: bool = False

    @staticmethod
    def of(
        operation: str, dtype: torch.dtype, columns: int, stride: int, *, by_index: bool
    ) -> "MaskShape":
        return MaskShape(operation, dtype, min(columns % 16, 1), min(stride % 16, 1), by_index)


def choose(name: str, device: torch.device, shape: MaskShape | None = None) -> Backend:
    name = automatic(device, shape) if name == "auto" else name
    if name == "torch":
        return torch_backend
    if name == "cpu":
        if device.type != "cpu":
            raise InputError(f"the cpu backend cannot mask a tensor on {device}")
        return cpu_backend
    if name == "triton":
        require("triton", "triton")
        from gen_plugins.kernels import triton_backend

        if device.type != "cuda" and not (device.type == "cpu" and triton_backend.INTERPRETED):
            raise InputError(f"the triton backend needs a CUDA tensor, not one on {device}")
        return cast(Backend, triton_backend)
    raise InputError(f"backend must be 'auto', 'cpu', 'triton' or 'torch', not {name!r}")


def automatic(device: torch.device, shape: MaskShape | None = None) -> str:
    """The name of the backend that "auto" stands for."""
    if device.type == "cuda" or enabled("triton"):
        return "triton" if triton_passes(device, shape or MaskShape()) else "torch"
    return "cpu" if device.type == "cpu" else "torch"


@cache
def triton_passes(device: torch.device, shape: MaskShape) -> bool:
    """Run the kernels of one shape on `device`, and compare them with the CPU's."""
    with warn_on_failure("kernels", device, "masks with the slower torch backend"):
        found = _sample(choose("triton", device), device, shape).cpu()
        if not torch.equal(found, _sample(cpu_backend, torch.device("cpu"), shape)):
            raise RuntimeError(f"they gave a wrong result for {shape.dtype}")
        return True
    return False


def _sample(kernels: Backend, device: torch.device, shape: MaskShape) -> Tensor:
    """Mask five rows: at a wide root, an end with children, a leaf, a filtered item and -inf."""
    sequences = [[token, 9000] for token in range(1, 1500, 2)] + [[3]]
    nodes = contents_of(Trie.from_sequences(sequences).filter(exclude=[2])).nodes
    tokens = torch.tensor([[0, 0], [3, 0], [1499, 9000], [5, 0], [1, 0]], device=device)
    lengths = torch.tensor([0, 1, 2, 1, 1], device=device)
    logits = torch.ones(5, 13_024 + shape.stride, dtype=shape.dtype, device=device)
    logits[4, 9000] = -torch.inf
    shown = logits[:, : 13_008 + shape.columns]
    rows = torch.tensor([1, 0, 3, 2, 4], device=device) if shape.by_index else None
    if shape.operation == "trie":
        kernels.mask_rows(shown, nodes, tokens, lengths, (0, 13_007), rows)
    else:
        bitmask = torch.arange(-750, 750, dtype=torch.int32, device=device).view(5, 300)
        kernels.apply_bitmask(shown, bitmask, None if rows is None else rows[:2])
    return logits
