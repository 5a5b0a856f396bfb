"""Times what a GPU would do in each step of a vLLM worker: the model, softmaxes and kernels.

Start the server with `--worker-extension-cls benchmarks.device_clock.Extension`, and with
DEVICE_CLOCK naming a file. Each step adds two float64 to it: when the step ended, and the CPU time
of that work. So a wait for the GIL is not counted as the model's.
"""

import os
import struct
import time
from functools import cache

from triton.runtime.interpreter import GridExecutor
from vllm.v1.worker.gpu_worker import Worker

from gen_plugins.runtime import output_layer
from gen_plugins.vllm.worker.head import WholeHead


class Extension:
    """Naming it makes the worker import this module."""


def timed(function):
    def call(*args, **kwargs):
        if running:  # The outer call counts it.
            return function(*args, **kwargs)
        running.append(time.thread_time())
        try:
            return function(*args, **kwargs)
        finally:
            spent.append(time.thread_time() - running.pop())

    return call


@cache
def start_timing(model):
    on_device = [(model, "forward"), (model, "compute_logits"), (WholeHead, "__call__")]
    for owner, name in *on_device, (GridExecutor, "__call__"), (output_layer, "log_totals"):
        setattr(owner, name, timed(getattr(owner, name)))


def end_step(worker, *args, original=Worker.sample_tokens):
    start_timing(worker.model_runner.model)
    output = original(worker, *args)
    with open(os.environ["DEVICE_CLOCK"], "ab") as log:
        log.write(struct.pack("dd", time.monotonic(), sum(spent)))
    spent.clear()
    return output


running, spent, Worker.sample_tokens = [], [], end_step
