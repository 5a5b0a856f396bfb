"""How much memory the runtime may use, and how work is cut to fit it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

# For the logits of one micro-batch.
WORKING_BYTES_ON_CPU, WORKING_BYTES_ON_DEVICE = 1 << 27, 1 << 30
WAVE_BYTES_ON_CPU = 1 << 30  # On CUDA, a wave may take half of what is free.
_KEPT_BY_MALLOC = 24 << 20  # glibc reuses freed blocks of under 32 MiB.
_HOST_BYTES = 50 << 30  # Stands for a device's size on a CPU, where unused memory costs nothing.


def working_bytes(device: torch.device) -> int:
    return WORKING_BYTES_ON_CPU if device.type == "cpu" else WORKING_BYTES_ON_DEVICE


def wave_bytes(device: torch.device) -> int:
    """The memory for the prompts that run at once, where the engine has set none aside."""
    if device.type != "cuda":
        return WAVE_BYTES_ON_CPU
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // 2


def share_of_device(device: torch.device, share: float) -> int:
    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else _HOST_BYTES
    return int(share * total)


def rows_of_logits(room: int, tokens: int, itemsize: int = 4) -> int:
    """How many rows of logits over so many tokens fit in `room` bytes. At least one."""
    return max(room // (itemsize * tokens), 1)


def room_for_logits_on_cpu(room: int, weights: int) -> int:
    """How much of `room` one call of a model with so many bytes of weights should fill.

    A larger block than malloc keeps is mapped afresh in each call, and its page faults cost more
    than reading a small model's weights a few more times.
    """
    return min(room, _KEPT_BY_MALLOC) if weights < room else room


def waves(sizes: Sequence[int], room: int) -> Iterator[range]:
    """Cut jobs of these sizes into runs that fit `room` together. A larger job runs alone."""
    first = used = 0
    for number, size in enumerate(sizes):
        if number > first and used + size > room:
            yield range(first, number)
            first, used = number, 0
        used += size
    if sizes:
        yield range(first, len(sizes))


class Reserve:
    """Memory that is held so that an engine cannot take it, and let go just before it is needed."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self._device = size, device
        self._held: Tensor | None = torch.empty(size, dtype=torch.uint8, device=device)

    def release(self) -> None:
        self._held = None

    def take_back(self, spent: int = 0) -> None:
        """Hold it again, less the bytes that its user has `spent` and is keeping."""
        if self._held is None:
            with suppress(torch.OutOfMemoryError):
                self._held = torch.empty(self.size - spent, dtype=torch.uint8, device=self._device)
