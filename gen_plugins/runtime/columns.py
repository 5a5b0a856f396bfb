"""A set of tokens, as the columns of a table of logits."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gen_plugins.kernels.device import kept_with, send
from gen_plugins.rows.arrays import Array, distinct


class Columns:
    """Sorted tokens. Logits that are narrowed to them have a column for each, in this order."""

    def __init__(self, *tokens: Array) -> None:
        self.tokens = distinct(*tokens).astype(np.int64)
        self._sent: dict[torch.device, Tensor] = {}

    @staticmethod
    def of(tokens: Array, eos_token_ids: tuple[int, ...], vocab_size: int) -> "Columns":
        """The columns of EOS and of `tokens`, one of a trie's arrays. They are made only once."""

        def make() -> Columns:
            return Columns(
                *(own[own < vocab_size] for own in (tokens, np.array(eos_token_ids, int)))
            )

        return kept_with(tokens, (eos_token_ids, vocab_size), make)

    def __len__(self) -> int:
        return len(self.tokens)

    def on(self, device: torch.device) -> Tensor:
        """int64 [columns]: the tokens."""
        if device not in self._sent:
            with torch.inference_mode(False):  # A later call may need gradients.
                self._sent[device] = send(self.tokens, device)
        return self._sent[device]

    def places(self, vocab_size: int) -> Array:
        """int32 [at least vocab_size]: the column of each token, or 0 for one that has none."""
        if len(self._places) < vocab_size:
            self._places = np.pad(self._places, (0, vocab_size - len(self._places)))
        return self._places

    @cached_property
    def _places(self) -> Array:
        places = np.zeros(self.tokens[-1] + 1, np.int32)
        places[self.tokens] = np.arange(len(self))
        return places
