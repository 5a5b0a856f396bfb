"""What the processor and the searches both read from their arguments."""

import warnings
from collections.abc import Sequence
from typing import Any

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.patterns.pattern import NOT_FOR_BEAMS, Pattern
from gen_plugins.trie.trie import Trie, as_trie

OVERRULED = (
    "An earlier stage, such as min_new_tokens, bad_words_ids or a forced EOS, banned every token "
    "that the trie allows. The trie wins: those tokens stay allowed."
)


def as_tries(given: Trie | Sequence[Trie]) -> list[Trie]:
    tries = list(given) if isinstance(given, list | tuple) else [given]
    if not tries:
        raise InputError("the list of tries is empty")
    if any(isinstance(each, Pattern) for each in tries):
        raise InputError(NOT_FOR_BEAMS)
    return list(map(as_trie, tries))


def per_prompt(tries: list[Trie], prompts: int) -> list[Trie]:
    if len(tries) not in (1, prompts):
        raise InputError(f"there are {len(tries)} tries for {prompts} prompts")
    return tries * prompts if len(tries) == 1 else tries


def check_generates(model: Any) -> None:
    if not hasattr(model, "generate") or not hasattr(model, "generation_config"):
        raise InputTypeError(
            "model must be a transformers model that generates, as AutoModelForCausalLM and "
            f"AutoModelForSeq2SeqLM give, not {type(model).__name__}"
        )


def forced_bos_of(config: Any) -> int | None:
    """The token that a generation config forces first. transformers also takes a list for it."""
    given = config.forced_bos_token_id
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple):
        return given
    if len(set(given)) != 1:
        raise InputError(
            f"forced_bos_token_id must be one token, for the item to follow, not {given!r:.60}"
        )
    return given[0]


def unwrapped(model: Any) -> Any:
    """The model inside a PEFT model, or else the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def check_room(model: Any, what: str, prompt_tokens: int, new_tokens: int) -> None:
    config = model.config.get_text_config(decoder=True)
    if (getattr(config, "rope_parameters", None) or {}).get("factor", 1) > 1:
        return  # Scaled positions may reach past the stated number.
    names = "max_position_embeddings", "max_target_positions"
    room = next(filter(None, (getattr(config, name, None) for name in names)), None)
    if model.config.is_encoder_decoder:
        needed = max(prompt_tokens, new_tokens + 1)
    else:
        needed = prompt_tokens + new_tokens - 1
    if room and 0 < room < needed:
        raise InputError(
            f"{what} and the longest item need {needed:,} positions, and the model has "
            f"{room:,}. Shorten the prompt or set max_new_tokens"
        )


def why_length_matters(model: Any, positions: int) -> str | None:
    """Some rotary positions change with the longest row of a batch, once it passes a length."""
    config = model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    for own in [part for part in rope.values() if isinstance(part, dict)] or [rope]:
        kind, usual = own.get("rope_type", ""), getattr(config, "max_position_embeddings", 0)
        if kind == "longrope":
            usual = own.get("original_max_position_embeddings", usual)
        if (kind == "longrope" or "dynamic" in kind) and positions > usual:
            return f"its rotary positions depend on the length past {usual:,} tokens"
    return None


class OverruleWarning:
    """Call it whenever the trie wins. It warns the first time."""

    def __init__(self) -> None:
        self._given = False

    def __call__(self) -> None:
        if not self._given:
            self._given = True
            warnings.warn(OVERRULED, UserWarning, stacklevel=3)
