"""The one interface that an engine implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.beam.passes import LookAhead
from gen_plugins.kernels.device import UploadCache, send
from gen_plugins.rows.arrays import Array
from gen_plugins.runtime import budget
from gen_plugins.runtime.columns import Columns

Head = Any  # Whatever a runner's `output_layer` returns. Only that runner looks inside.


class Runner(ABC):
    """Runs a model for a batch of prompts, which are numbered from 0.

    The two `run_` methods yield logits as [rows, tokens], in as many parts as suits the memory.
    Together the parts have a row for each node, in order. The tokens are those of `head`.
    """

    device: torch.device
    dtype: torch.dtype  # What the model computes in.
    vocab_size: int | None  # How many logits the whole output layer gives. None if not yet known.
    can_narrow = False  # Whether `output_layer` takes columns.
    # With None, each prompt's nodes in a batch must be of one depth.
    look_ahead: LookAhead | None = None
    uploads: UploadCache | None = None  # To bound what filters leave on the device.

    @abstractmethod
    def output_layer(self, columns: Columns | None) -> Head:
        """The model's output layer, for these tokens alone or for all. It may copy their rows."""

    @abstractmethod
    def run_prompts(self, roots: NodeBatch, head: Head) -> Iterator[Tensor]:
        """The logits that follow the prompts of these roots."""

    @abstractmethod
    def run_nodes(self, nodes: NodeBatch, head: Head) -> Iterator[Tensor]:
        """The logits that follow each node, whose parent is in this batch or in the one before."""

    def run(self, nodes: NodeBatch, head: Head) -> Iterator[Tensor]:
        return self.run_nodes(nodes, head) if nodes.depths.any() else self.run_prompts(nodes, head)

    def schedule(self, depths: Array, *, is_first: bool) -> Iterator[Array]:
        """Cut a tree that is known beforehand into batches, each given as a mask of its nodes.

        A large tree comes in several parts, each with its roots. `is_first` is true of the first.
        """
        return (depths == depth for depth in range(depths.max() + 1))

    def waiting(self) -> AbstractContextManager[Any]:
        """The runtime waits for the device only inside this, and only once in each pass."""
        return nullcontext()

    def on_every_rank(self, is_so: bool) -> bool:
        """Whether something holds in each of the processes that run the model in step."""
        return is_so

    @property
    def working_bytes(self) -> int:
        """The memory that one part of the logits may take, and that ranking may take beside it."""
        return budget.working_bytes(self.device)


def micro_batches(count: int, most: int) -> Iterator[slice]:
    """Cut `count` rows into the fewest runs of at most `most`, all of about the same size."""
    size = -(-count // -(-count // most))
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def with_rows(parts: Iterator[Tensor]) -> Iterator[tuple[slice, Tensor]]:
    """Each part of a batch's logits, with its rows of the batch."""
    first = 0
    for logits in parts:
        yield slice(first, first := first + len(logits)), logits
        del logits  # So that two parts are never held at once.


def in_order(parts: list[Tensor], rows: list[Array]) -> Tensor:
    """Join logits that were computed out of order. `rows` says where each of theirs belongs."""
    table = torch.cat(parts)
    return table[send(np.argsort(np.concatenate(rows)), table.device)]
