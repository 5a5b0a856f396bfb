"""Has `generate` prepare a model's inputs, and reads the call of `generate` that is running."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from transformers import GenerationMixin

from gen_plugins.errors import InputError
from gen_plugins.hf.inputs.adapters import adapters_taken_over
from gen_plugins.hf.inputs.prompts import PromptBatch
from gen_plugins.hf.ledger import GENERATE
from gen_plugins.hf.model import uncompiled, unwrapped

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


class GenerateCall(NamedTuple):
    """What `generate` knows of a call, and passes to no processor and to no decoding method."""

    prompt_length: int  # With an encoder, that of the decoder's tokens.
    config: Any  # The generation config, with every default filled in.
    processors: list[Any]
    keywords: dict[str, Any]  # The options and model inputs that the caller gave by name.
    given_configs: tuple[Any, Any]  # The caller's generation config, if any, and the model's.
    is_stock: bool  # Whether the decoding method is one of transformers' own.
    has_default_length: bool

    @staticmethod
    def running() -> "GenerateCall | None":
        """Read the innermost call in this thread from its frame, passing over an assistant's."""
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            module = frame.f_globals.get("__name__")
            if frame.f_code.co_name != "generate" or module != GENERATE.module:
                continue
            if missing := set(GENERATE.names.split()) - (own := frame.f_locals).keys():
                raise InputError(
                    f"generate has no {missing.pop()} in this transformers. Upgrade gen-plugins"
                )
            if not (config := own["generation_config"]).is_assistant:
                # `generate` has replaced the caller's config, which its decorator still holds.
                passed = frame.f_back.f_locals.get("kwargs", {}).get("generation_config")
                return GenerateCall(
                    own["input_ids"].shape[1],
                    config,
                    own["prepared_logits_processor"],
                    own["kwargs"],
                    (passed, own["self"].generation_config),
                    not callable(own["custom_generate"]),
                    own["has_default_max_length"] and config.max_new_tokens is None,
                )
        return None

    def length_penalty(self) -> float | None:
        """The length penalty that was set, or None if it is only transformers' default of 1."""
        # A pipeline fills all the defaults into its config, even those that nobody sets.
        own = [each for each in self.given_configs if each and each.target_lookbehind is None]
        is_set = "length_penalty" in self.keywords or any(e.length_penalty is not None for e in own)
        return self.config.length_penalty if is_set or self.config.length_penalty != 1 else None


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
        with torch.set_grad_enabled(gradients), adapters_taken_over(model) as adapters:
            if "adapter_names" in inputs and not adapters:
                raise InputError("adapter_names needs a model with LoRA adapters that are enabled")
            prompts = PromptBatch.of(model, input_ids, generation_config, model_kwargs, adapters)
            result = work(model, prompts, *args)
        if is_stock:
            return result
        raise _Finished(result)

    padding = {"pad_token_id": 0} if model.generation_config.pad_token_id is None else {}
    with hooks, uncompiled(inner):
        if gradients:
            _give_encoders_gradients(inner, hooks)
        try:
            return model.generate(**inputs, custom_generate=method, **_PLAIN, **padding)
        except _Finished as finished:
            return finished.args[0]
        except BaseException:
            with adapters_taken_over(inner):  # In case `generate` failed before it called us.
                raise


def _give_encoders_gradients(model: Any, hooks: ExitStack) -> None:
    """`generate` turns gradients off, and then runs the encoders of text, images and audio."""
    thread = threading.get_ident()

    def turn_on(*_: Any) -> None:
        if threading.get_ident() == thread:
            torch.set_grad_enabled(True)

    encoders = [model.get_encoder()] if model.config.is_encoder_decoder else []
    for part in (*encoders, *model.base_model.children()):
        hooks.enter_context(part.register_forward_pre_hook(turn_on))
