"""Keeps tensor-parallel ranks in step. A rank that skips a collective hangs all the others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import xxhash

from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.vllm.compat import get_tp_group

_DONE = 1 << 62


class OutOfStep(RuntimeError):
    """Raised on every rank together."""


def highest(values: Sequence[int]) -> Sequence[int]:
    """The largest of each value over the ranks. It goes through the host, so no device waits."""
    if (group := get_tp_group()).world_size == 1:
        return values
    tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
    torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX, group.cpu_group)
    return tensor.tolist()


def agree(plan: int) -> None:
    """Call it right before each collective, with a number from 0 up that says what comes next."""
    most, least = highest([plan, -plan])
    if most != -least:
        raise OutOfStep("it failed or went another way on one of the tensor-parallel ranks")


def is_true_on_all(value: bool) -> bool:
    is_false_somewhere, has_failed = highest([not value, 0])  # As `together` reports a failure.
    if has_failed:
        raise OutOfStep("it failed on one of the tensor-parallel ranks")
    return not is_false_somewhere


def agree_on(nodes: NodeBatch) -> None:
    """The same, where running these nodes comes next."""
    if get_tp_group().world_size > 1:
        agree(xxhash.xxh3_64_intdigest(nodes.keys().data) >> 2)


@contextmanager
def together() -> Iterator[None]:
    """If the block fails on one rank, it fails on all: at their next `agree`, or at its end."""
    try:
        yield
    except OutOfStep:
        raise
    except Exception:
        highest([-1, 1])
        raise
    agree(_DONE)
