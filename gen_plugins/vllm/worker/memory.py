"""What a worker keeps for tries and searches.

vLLM sizes its cache to fill the device, and leaves free only what it measured at start. So all that
we will need is taken before it measures.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from gen_plugins.serving.recipes import RecipeBook

RECIPES = RecipeBook()  # The logits processor and the searches share it.
_HOST_BYTES = 50 << 30  # Stands for a device's size on a CPU, where unused memory costs nothing.


def share_of_device(device: torch.device, share: float) -> int:
    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else _HOST_BYTES
    return int(share * total)


class Reserve:
    """Memory that is held only to be let go of, just before work that needs as much."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self._device = size, device
        self._held: Tensor | None = torch.empty(size, dtype=torch.uint8, device=device)

    def release(self) -> None:
        self._held = None

    def take_back(self) -> None:
        if self._held is None:
            with suppress(torch.OutOfMemoryError):
                self._held = torch.empty(self.size, dtype=torch.uint8, device=self._device)

    @contextmanager
    def lent(self) -> Iterator[None]:
        self.release()
        try:
            yield
        finally:
            self.take_back()
