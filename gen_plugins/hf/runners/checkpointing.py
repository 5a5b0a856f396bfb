"""Gradient checkpointing that keeps the cache.

transformers takes the cache away from a layer that it checkpoints, since the replay in the backward
pass would append to it again. A tree needs the cache. So while one runs, each such layer is
checkpointed here instead, and its replay gets a copy of the cache as the layer first found it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, EncoderDecoderCache
from transformers.modeling_layers import GradientCheckpointingLayer

from gen_plugins.hf.layers.attention import reenter_pass
from gen_plugins.hf.model import temporarily_set, text_config


def why_training_misses_the_tree(model: Any) -> str | None:
    """What rules the tree out in training mode, for a model that otherwise takes it."""
    configs = (model.config, text_config(model)) if model.training else ()
    if any(getattr(own, name, 0) for own in configs for name in ("layerdrop", "decoder_layerdrop")):
        return "it drops layers at random"
    if _checkpointed(model) and not any(_layers(model)):
        return "it checkpoints gradients in a way of its own"
    return None


@contextmanager
def with_cache(model: nn.Module) -> Iterator[None]:
    """Passes over a tree run inside this, so that checkpointed layers keep their cache."""
    with ExitStack() as stack:
        for layer in list(_layers(model)) if torch.is_grad_enabled() else ():
            stack.enter_context(
                temporarily_set([layer], "forward", partial(_run, layer, layer.forward))
            )
        stack.enter_context(_without_stock_checkpoints(model))
        yield


def _checkpointed(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if m.training and vars(m).get("gradient_checkpointing")]


def _without_stock_checkpoints(model: nn.Module) -> Any:
    return temporarily_set(_checkpointed(model), "gradient_checkpointing", False)


def _layers(module: Any) -> Iterator[nn.Module]:
    """The outermost layers that transformers would checkpoint."""
    is_layer = isinstance(module, GradientCheckpointingLayer)
    if is_layer and module.gradient_checkpointing and module.training:
        yield module
    else:
        for child in module.children():
            yield from _layers(child)


def _run(layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    first = [(args, kwargs)]
    before, in_this_pass = _with_copied_caches(args, kwargs), reenter_pass()

    def run() -> Any:
        if first:
            args, kwargs = first.pop()
            return forward(*args, **kwargs)
        args, kwargs = _with_copied_caches(*before)
        with in_this_pass(), _without_stock_checkpoints(layer):
            return forward(*args, **kwargs)

    # From its tensors, `checkpoint` learns whose random state and autocast to restore.
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    return checkpoint(lambda *_: run(), *tensors, use_reentrant=False)


def _with_copied_caches(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return tuple(map(_copied, args)), {name: _copied(value) for name, value in kwargs.items()}


def _copied(value: Any) -> Any:
    """The copy of a cache shares its tensors, which a tree's layers replace and never change."""
    if not isinstance(value, Cache):
        return value
    cache = copy(value)
    if isinstance(cache, EncoderDecoderCache):
        cache.self_attention_cache = _copied(cache.self_attention_cache)
        cache.cross_attention_cache = _copied(cache.cross_attention_cache)
        cache.is_updated = dict(cache.is_updated)
    else:
        cache.layers = list(map(_copied_layer, cache.layers))
    return cache


def _copied_layer(layer: Any) -> Any:
    """A stock layer for convolutions and recurrences fills in tables as it takes the prompt."""
    layer = copy(layer)
    vars(layer).update({k: dict(v) for k, v in vars(layer).items() if type(v) is dict})
    return layer
