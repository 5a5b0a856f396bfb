"""Borrows `generate`, which knows how each model and adapter wants its inputs prepared."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import GenerationMixin

from gen_plugins.hf.inputs.prompts import PromptBatch
from gen_plugins.hf.model import unwrapped

Result = TypeVar("Result")

# `generate` only prepares the encoder, the positions and the cache here. These settings keep a
# model's own defaults from changing that, or from drawing warnings about options that go unused.
_PLAIN = {
    "max_new_tokens": 2,
    "min_length": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "use_cache": True,
    "cache_implementation": "dynamic",
    **dict.fromkeys(["max_length", "min_new_tokens", "stop_strings"]),
    **dict.fromkeys(["early_stopping", "length_penalty", "token_healing"]),
}


class _Finished(Exception):
    """Carries a result out of a model's own `generate`, which would read it as tokens."""


def in_generate(
    model: Any,
    inputs: dict[str, Any],
    work: Callable[..., Result],
    *args: Any,
    gradients: bool = False,
) -> Result:
    """Call `work(model, prompts, *args)`, once `generate` has prepared the model and its inputs."""
    inner, hooks = unwrapped(model), ExitStack()
    is_stock = getattr(type(inner), "generate", None) is GenerationMixin.generate

    def method(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Result:
        hooks.close()
        with torch.set_grad_enabled(gradients):
            prompts = PromptBatch.of(model, input_ids, 1, generation_config, model_kwargs)
            result = work(model, prompts, *args)
        if is_stock:
            return result
        raise _Finished(result)

    settings = _PLAIN | (
        {"pad_token_id": 0} if model.generation_config.pad_token_id is None else {}
    )
    with hooks:
        if gradients:
            _give_encoders_gradients(inner, hooks)
        try:
            return model.generate(**inputs, custom_generate=method, **settings)
        except _Finished as finished:
            return finished.args[0]


def _give_encoders_gradients(model: Any, hooks: ExitStack) -> None:
    """`generate` turns gradients off, and then runs the encoders of text, images and audio."""
    thread = threading.get_ident()

    def turn_on(*_: Any) -> None:
        if threading.get_ident() == thread:
            torch.set_grad_enabled(True)

    encoders = [model.get_encoder()] if model.config.is_encoder_decoder else []
    for part in (*encoders, *model.base_model.children()):
        hooks.enter_context(part.register_forward_pre_hook(turn_on))
