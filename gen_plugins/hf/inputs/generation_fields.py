"""What `TrieBeamSearch` does with each field of a generation config."""

from typing import Any

import transformers

from gen_plugins.errors import InputError

# By the search itself, by `generate` before it starts, or by a logits processor.
HONOURED = frozenset(
    """
    bad_words_ids begin_suppress_tokens bos_token_id decoder_start_token_id do_sample
    encoder_no_repeat_ngram_size encoder_repetition_penalty eos_token_id
    exponential_decay_length_penalty forced_bos_token_id length_penalty max_length
    max_new_tokens min_length min_new_tokens no_repeat_ngram_size num_beams num_return_sequences
    output_logits output_scores pad_token_id prefill_chunk_size remove_invalid_values
    renormalize_logits repetition_penalty return_dict_in_generate sequence_bias suppress_tokens
    temperature use_cache
    """.split()
)

# These would lose or cut items, or only tune a way of decoding that gives the same result.
SET_ASIDE = frozenset(
    """
    early_stopping forced_eos_token_id top_k top_p assistant_confidence_threshold
    assistant_early_exit assistant_ensemble_weight assistant_lookbehind is_assistant
    max_matching_ngram_size num_assistant_tokens num_assistant_tokens_schedule
    prompt_lookup_num_tokens speculation_type target_lookbehind use_mtp cache_config
    compile_config continuous_batching_config disable_compile max_cache_len
    """.split()
)

# Each with the values that leave it off.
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
