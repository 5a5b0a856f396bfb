"""Finds where the prompt ends, for a processor that is shown nothing but the rows so far."""

from collections.abc import Callable

import torch
from torch import Tensor


class PromptTracker:
    """Takes an input for a new prompt unless each row continues some row of the last input.

    The answer stays on the device, so that no step waits for it. Rows are compared by a running
    hash, because beam search reorders them and assisted decoding cuts them back.
    """

    def __init__(self) -> None:
        self._last: tuple[Tensor, Tensor] | None = None  # Hashes [rows, length], and the answer.

    def length(self, input_ids: Tensor, on_trie: Callable[[Tensor], Tensor]) -> Tensor:
        """The prompt's length, as a scalar. `on_trie(length)` says if a row is then on its trie."""
        rows, length = input_ids.shape
        places = torch.arange(length, device=input_ids.device)
        mixed = (input_ids + (places << 32) + 1) * 0x2545F4914F6CDD1D
        hashes = torch.nn.functional.pad(((mixed ^ (mixed >> 29)) * 0x5851F42D4C957F2D), (1, 0))
        hashes = hashes.cumsum(1)  # Column n covers the first n tokens.
        prompt = torch.full((), length, device=input_ids.device)
        if self._last is not None:
            before, known = self._last
            if (
                before.device == hashes.device
                and len(before) == rows
                and 0 < length <= before.shape[1]
            ):
                parents, wanted = before[:, length - 1].sort().values, hashes[:, length - 1].clone()
                found = parents[torch.searchsorted(parents, wanted).clip(max=rows - 1)]
                continues = (found == wanted).all() & (known < length)
                if length < before.shape[1]:  # A step back takes up a token that the trie allowed.
                    continues &= on_trie(known)
                prompt = torch.where(continues, known, prompt)
        self._last = hashes, prompt
        return prompt
