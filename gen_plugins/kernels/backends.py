"""Which backend runs, and the check that Triton's must pass before it is trusted."""

import warnings
from functools import cache
from itertools import product
from typing import Protocol, cast

import torch
from torch import Tensor

from gen_plugins.errors import InputError, require
from gen_plugins.kernels import cpu_backend, torch_backend
from gen_plugins.kernels.bits import MINUS_INFINITY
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


def choose(name: str, device: torch.device) -> Backend:
    name = automatic(device) if name == "auto" else name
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


def automatic(device: torch.device) -> str:
    """The name of the backend that "auto" stands for."""
    if device.type == "cuda":
        return "triton" if triton_passes(device) else "torch"
    return "cpu" if device.type == "cpu" else "torch"


@cache
def triton_passes(device: torch.device) -> bool:
    """Run both kernels once on `device`, and compare them with the CPU's."""
    try:
        kernels = choose("triton", device)
        for dtype, by_index in product(MINUS_INFINITY, (False, True)):  # Each compiles anew.
            expected = _sample(cpu_backend, dtype, torch.device("cpu"), by_index)
            if not torch.equal(_sample(kernels, dtype, device, by_index).cpu(), expected):
                raise RuntimeError(f"they gave a wrong result for {dtype}")
    except Exception as error:  # A missing compiler, driver or package can raise anything.
        warnings.warn(
            f"gen-plugins cannot use its Triton kernels on {device}, so it masks with the slower "
            f"torch backend: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def _sample(kernels: Backend, dtype: torch.dtype, device: torch.device, by_index: bool) -> Tensor:
    """A wide root, an end with children, a leaf, a filtered item, and a row with nothing left."""
    sequences = [[token, 9000] for token in range(1, 1500, 2)] + [[3]]
    nodes = contents_of(Trie.from_sequences(sequences).filter(exclude=[2])).nodes
    tokens = torch.tensor([[0, 0], [3, 0], [1499, 9000], [5, 0], [1, 0]], device=device)
    lengths = torch.tensor([0, 1, 2, 1, 1], device=device)
    logits = torch.ones(7, 13_008, dtype=dtype, device=device)
    logits[4, 9000] = -torch.inf
    rows = torch.tensor([1, 0, 3, 2, 4], device=device) if by_index else None
    kernels.mask_rows(logits[:5], nodes, tokens, lengths, (0, 13_007), rows)
    bitmask = torch.arange(-300, 300, dtype=torch.int32, device=device).view(2, 300)
    kernels.apply_bitmask(logits[5:], bitmask, None if rows is None else rows[:1])
    return logits
