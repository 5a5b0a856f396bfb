"""The fields of a generation config that `TrieBeamSearch` refuses, and the processors it skips."""

from typing import Any

import transformers

from gen_plugins.errors import InputError

# Each with the values that leave it off. A test holds every other field to be honoured or harmless.
REFUSED: dict[str, tuple[Any, ...]] = {
    "cache_implementation": (None, "dynamic"),
    "constraints": (None,),
    "diversity_penalty": (None, 0),
    "dola_layers": (None,),
    "force_words_ids": (None,),
    "guidance_scale": (None, 1),
    "low_memory": (None, False),
    "max_time": (None,),
    "num_beam_groups": (None, 1),
    "output_attentions": (None, False),
    "output_hidden_states": (None, False),
    "penalty_alpha": (None, 0),
    "stop_strings": (None,),
    "token_healing": (None, False),
    "watermarking_config": (None,),
}
REFUSED_WHEN_SAMPLING: dict[str, tuple[Any, ...]] = {
    "epsilon_cutoff": (None, 0),
    "eta_cutoff": (None, 0),
    "min_p": (None, 0),
    "top_h": (None,),
    "typical_p": (None, 1),
}

# The search has these built in, or sets them aside.
_NOT_CALLED = (
    transformers.ForcedBOSTokenLogitsProcessor,
    transformers.ForcedEOSTokenLogitsProcessor,
    transformers.LogitNormalization,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
)
_KNOWN_CRITERIA = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)


def refuse_unsupported(config: Any, stopping_criteria: Any) -> None:
    options = REFUSED | (REFUSED_WHEN_SAMPLING if config.do_sample else {})
    names = [name for name, off in options.items() if getattr(config, name, None) not in off]
    names = names or [type(c).__name__ for c in stopping_criteria if type(c) not in _KNOWN_CRITERIA]
    if names:
        raise InputError(
            f"TrieBeamSearch cannot honour {', '.join(names)}. Leave it out or set it to None, "
            "or use TrieLogitsProcessor"
        )


def processors_to_call(config: Any, processors: Any) -> list[Any]:
    skipped = _NOT_CALLED + (transformers.TemperatureLogitsWarper,) * bool(config.do_sample)
    return [each for each in processors if not isinstance(each, skipped)]
