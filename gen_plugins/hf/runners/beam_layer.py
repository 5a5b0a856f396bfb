"""A cache layer that does not copy the prompt at every step of a beam search."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer

SPARE_POSITIONS = 4


class BeamLayer(DynamicLayer):
    """Takes over from a filled `DynamicLayer`.

    The stock layer copies all keys and values twice a step: to reorder them, and to append. But
    beams of one prompt differ only after it. So this one keeps room to append in place, and while
    each prompt keeps its number of rows, it reorders only what was generated.
    """

    keys: Tensor  # [rows, heads, positions, size], as are the values.
    values: Tensor

    def __init__(self, filled: DynamicLayer) -> None:
        self.__dict__.update(filled.__dict__)
        self._prompt_length = self.keys.shape[2]
        self._buffers = [self.keys, self.values]

    def follow(self, parents: Tensor, *, same_widths: bool) -> None:
        """Reorder the rows, and make room for one more position."""
        length, parents = self.keys.shape[2], parents.to(self.keys.device)
        for number, buffer in enumerate(self._buffers):
            if same_widths and length < buffer.shape[2]:
                generated = buffer[:, :, self._prompt_length : length]
                generated.copy_(generated[parents])
                continue
            _, heads, _, size = buffer.shape
            larger = buffer.new_empty(len(parents), heads, length + SPARE_POSITIONS, size)
            old = buffer[:, :, :length]
            larger[:, :, :length] = old if len(old) == 1 else old[parents]
            self._buffers[number] = larger
        self._show(length)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        length = self.keys.shape[2]
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, length : length + 1] = new
        self._show(length + 1)
        return self.keys, self.values

    def _show(self, length: int) -> None:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)


def can_follow(layer: Any) -> bool:
    """Sliding windows, recurrent states and the like keep their own ways."""
    if type(layer) is DynamicLayer:
        return bool(layer.get_seq_length()) and layer.keys.ndim == layer.values.ndim == 4
    return type(layer) is BeamLayer
