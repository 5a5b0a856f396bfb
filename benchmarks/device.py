"""The device of `make test-gpu` and `make bench-gpu`: a GPU, or in a rehearsal the CPU."""

import os
import sys
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
import triton

from gen_plugins.kernels import triton_backend
from gen_plugins.runtime.graphs import Graphs
from tests.rig.site import tape

ON_GPU = bool(os.environ.get("GEN_PLUGINS_TEST_GPU"))
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
HALF = torch.bfloat16 if ON_GPU else torch.float16  # Triton's interpreter has no bfloat16.

if ON_GPU and not torch.cuda.is_available():
    sys.exit("torch finds no CUDA GPU. To rehearse without one, add DEVICE=cpu.")


def _mend_the_interpreter():
    """Triton 3.6's calls `int` on a loop's bound, an array of one number. NumPy 2.5 refuses."""
    from triton.runtime import interpreter

    stock = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        stock(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


if not ON_GPU and triton.__version__.startswith("3.6."):
    _mend_the_interpreter()


@contextmanager
def launches_made():
    """Gives a list, which gathers the Triton launches that run inside the block."""
    made, run = [], triton_backend.run_launches

    def watched(device, launches):
        made.extend(launches := list(launches))
        run(device, launches)

    with patch.object(triton_backend, "run_launches", watched):
        yield made


def kernel_names(launches):
    return {launch.kernel.__name__ for launch in launches}


def replayed(function):
    """The replay of a CUDA graph of `function`. A CPU has no graphs, and gets the function."""
    function()
    if not ON_GPU:
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def without(fast_path):
    """A context, or a decorator, in which GEN_PLUGINS_DISABLE names `fast_path`."""
    return patch.dict(os.environ, GEN_PLUGINS_DISABLE=fast_path)


@contextmanager
def with_graphs():
    """A context, or a decorator, in which a pass is one graph. A CPU records it on a tape instead.

    It gives a list, which gets the shape of each graph that is replayed.
    """
    replays, run = [], Graphs.run

    def counted(graphs, shape, batch):
        hidden = run(graphs, shape, batch)
        replays.append(shape)
        return hidden

    with (
        patch.dict(os.environ, GEN_PLUGINS_ENABLE="graphs,triton"),
        patch.object(Graphs, "run", counted),
        nullcontext() if ON_GPU else tape.in_place_of_cuda_graphs(),
        nullcontext() if ON_GPU else patch("gen_plugins.runtime.graphs.MOST_PROMPTS", 2),
    ):
        yield replays
