"""Emulates, on any device, a model whose layers quantize their inputs."""

from contextlib import ExitStack, contextmanager

import torch


def as_fp8(values):
    """Rounded to float8_e4m3fn, with a scale for each token."""
    scales = values.float().abs().amax(-1, keepdim=True).clip(min=1e-12) / 448
    rounded = (values / scales).clip(-448, 448).to(torch.float8_e4m3fn)
    return (rounded.float() * scales).to(values.dtype)


@contextmanager
def fp8_inputs(model):
    """Inside, each projection of a model of transformers or vLLM rounds its input to FP8."""
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if name.endswith("_proj"):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, x: as_fp8(*x)))
        yield model
