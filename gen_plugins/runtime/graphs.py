"""Runs a micro-batch as one CUDA graph, so that its cost in Python does not grow with the layers.

A graph replays the very launches that it captured, with the same addresses and sizes. So each is
captured on a fixed buffer of `Inputs`, for one of a few padded shapes, and a call only refills that
buffer. Attention must be the Triton kernel, which reads every length from the buffer too.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gen_plugins.kernels.attention.inputs import TreeShape
from gen_plugins.kernels.device import send
from gen_plugins.runtime.noise import Noise
from gen_plugins.runtime.tree import Inputs, MicroBatch
from gen_plugins.switches import enabled

MOST_PROMPTS = 32  # In one micro-batch. One with more, or with deeper nodes, runs without a graph.
_DEPTHS, _FEWEST_ROWS = (4, 16, 64), 32

Replay = Callable[[], object]


class NoGraph(Exception):
    """A graph cannot be captured, or gives another result. The message says which."""


def are_wanted(device: torch.device) -> bool:
    return device.type == "cuda" and enabled("graphs")


def record(work: Callable[[], Tensor], device: torch.device, pool: Any) -> tuple[Tensor, Replay]:
    """Capture what `work` launches. Returns its result, and a function that computes it anew.

    Graphs that are given the same `pool` share their scratch space.
    """
    with torch.cuda.device(device), ExitStack() as cleanup:
        # vLLM captures on a stream of its own, on which its collectives expect to run.
        current, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
        stream = _side_stream(device) if current == torch.cuda.default_stream() else current
        cleanup.callback(torch.cuda.set_stream, current)  # A capture that fails leaves it changed.
        if gc.isenabled():  # A finalizer that frees device memory would spoil the capture.
            gc.disable()
            cleanup.callback(gc.enable)
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            result = work()
    return result, graph.replay


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def shapes_up_to(most_rows: int, most_depth: int = _DEPTHS[-1]) -> list[TreeShape]:
    """The padded shapes, smallest first. Their rows are 32, 48, 64, 96 and so on."""
    sizes = {base << shift for shift in range(most_rows.bit_length()) for base in (2, 3)}
    rows = sorted({*(size for size in sizes if _FEWEST_ROWS <= size < most_rows), most_rows})
    depths = _DEPTHS[: bisect_left(_DEPTHS, most_depth) + 1]
    return [TreeShape.padded(size, depth, MOST_PROMPTS, True) for size in rows for depth in depths]


class _Graph(NamedTuple):
    buffer: Tensor  # What it reads.
    hidden: Tensor  # What it writes.
    replay: Replay


class Graphs:
    """A model's graphs, one for each shape that has been captured.

    Args:
        forward: Runs the model on `Inputs`, and returns its last hidden states, [rows, ...]. It
            must read nothing on the host, and take all that varies from the inputs.
        noise: The model's. A padded pass may round otherwise than one without padding.
    """

    def __init__(
        self,
        forward: Callable[[Inputs], Tensor],
        shapes: Sequence[TreeShape],
        device: torch.device,
        noise: Noise,
    ) -> None:
        self.shapes, self._forward, self._device, self._noise = shapes, forward, device, noise
        self._graphs: dict[TreeShape, _Graph] = {}
        self._checked: set[TreeShape] = set()
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def shape_for(self, batch: MicroBatch) -> TreeShape | None:
        needed = batch.shape
        return next((shape for shape in self.shapes if shape.holds(needed)), None)

    def capture(self, shape: TreeShape) -> None:
        """Capture on a buffer that is all padding, so that no node's slot is written."""
        with torch.inference_mode(False):  # It outlives the call, which may be in that mode.
            buffer = torch.zeros(Inputs.size(shape), dtype=torch.int32, device=self._device)
        inputs = Inputs.over(buffer, shape, [])
        try:
            self._forward(inputs)  # Warm up, so that nothing compiles during the capture.
            self._graphs[shape] = _Graph(
                buffer, *record(lambda: self._forward(inputs), self._device, self._pool)
            )
        except Exception as error:  # A model that reads a value on the host can raise anything.
            raise NoGraph(f"its capture failed with {type(error).__name__}: {error}") from error

    def run(self, shape: TreeShape, batch: MicroBatch) -> Tensor:
        """The batch's hidden states, valid until the next call.

        The shape is captured if need be. Its first replay is checked against the same batch
        without a graph. `NoGraph` is raised if either fails.
        """
        if shape not in self._graphs:
            self.capture(shape)
        buffer, hidden, replay = self._graphs[shape]
        buffer.copy_(send(batch.packed(shape), self._device))
        replay()
        hidden = hidden[: batch.nodes.size]
        if shape not in self._checked:
            expected = self._forward(batch.sent(self._device))
            if excess := self._noise.excess(hidden.flatten(1), expected.flatten(1), hidden.dtype):
                raise NoGraph(f"its graph gave other results than the pass without one: {excess}")
            self._checked.add(shape)
        return hidden
