"""A Triton kernel that fails its first check gives way to a slower path, with a warning."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def warn_on_failure(kernel: str, device: torch.device, instead: str) -> Iterator[None]:
    """If the check inside raises, warn, and go on after the block."""
    try:
        yield
    except Exception as error:  # A missing compiler, driver or package can raise anything.
        message = f"gen-plugins cannot use its Triton {kernel} on {device}, so it {instead}"
        warnings.warn(f"{message}: {error}", RuntimeWarning, stacklevel=4)
