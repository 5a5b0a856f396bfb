"""What the checks of `make test-gpu` share. They are plain unittest, which every machine has."""

import os
import unittest
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import torch

from benchmarks.device import DEVICE, ON_GPU


class Check(unittest.TestCase):
    def setUp(self):
        """A fast path that steps aside fails the check."""
        self.enterContext(warnings.catch_warnings())
        warnings.filterwarnings("error", "gen-plugins cannot use")

    def skip_on_a_cpu(self, lacking):
        """Ends a check whose code a CPU can rehearse, but whose point it cannot show."""
        if not ON_GPU:
            self.skipTest(f"a CPU has no {lacking}")


@contextmanager
def waits(mode):
    """Inside, a wait for the GPU is an "error", or gives a "warn"ing."""
    set_mode = torch.cuda.set_sync_debug_mode if ON_GPU else lambda _: None
    set_mode(mode)
    try:
        yield
    finally:
        set_mode("default")


def cpu_path():
    """A context in which tensors on the CPU get no Triton kernel, even in a rehearsal."""
    return patch.dict(os.environ, GEN_PLUGINS_ENABLE="")


def on_device(tensors):
    return [tensor.to(DEVICE, copy=True) for tensor in tensors]
