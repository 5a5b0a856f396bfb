"""The members of transformers that the adapter relies on, and that it does not promise."""

import inspect
from functools import cache
from typing import Any

from gen_plugins import internals
from gen_plugins.internals import Calls, Entry, Reads

_GENERATION = "transformers.generation.utils"


class _Locals(Entry):
    """A function. `names` are the local variables that we read from its frame."""

    def _compare(self, found: Any) -> str | None:
        code = inspect.unwrap(found).__code__
        missing = set(self.names.split()) - {*code.co_varnames, *code.co_cellvars}
        return f"{self} has no {', '.join(sorted(missing))}" if missing else None


GENERATE = _Locals(
    _GENERATION,
    "GenerationMixin.generate",
    "self input_ids generation_config custom_generate kwargs has_default_max_length "
    "prepared_logits_processor",
)
LEDGER = (
    GENERATE,
    Calls(_GENERATION, "GenerationMixin._prefill", "input_ids generation_config model_kwargs"),
    Calls(
        _GENERATION,
        "GenerationMixin._update_model_kwargs_for_generation",
        "outputs model_kwargs is_encoder_decoder",
    ),
    Calls(_GENERATION, "GenerationMixin._supports_default_dynamic_cache"),
    Calls(
        _GENERATION,
        "GenerationMixin.prepare_inputs_for_generation",
        "input_ids next_sequence_length",
    ),
    Calls(
        "transformers.modeling_utils",
        "AttentionInterface.get_interface",
        "attn_implementation default",
    ),
    # `generate` sets these on its config and on a caller's cache.
    Reads(_GENERATION, "GenerationMixin", "_pad_token_tensor _is_user_defined"),
    Reads("transformers.configuration_utils", "PreTrainedConfig", "_attn_implementation"),
    Reads("transformers.cache_utils", "DynamicLayer", "keys values is_sliding get_mask_sizes"),
    Reads("transformers.cache_utils", "EncoderDecoderCache", "is_updated"),
    Reads("transformers.modeling_layers", "GradientCheckpointingLayer", "gradient_checkpointing"),
    Reads("transformers.cache_utils", "DynamicSlidingWindowLayer", "sliding_window"),
    # Hybrid and latent models have further seams in their own modules. Without one, a model takes
    # the plain path, so they are not listed here.
    Reads("transformers.cache_utils", "LinearAttentionLayer", "conv_states recurrent_states"),
    Reads("transformers.cache_utils", "LinearAttentionAndFullAttentionLayer", "keys conv_states"),
)


@cache
def misfit(*, deep: bool = False) -> str | None:
    return internals.misfit(LEDGER, deep=deep)
