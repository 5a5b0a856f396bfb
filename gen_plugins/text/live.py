"""Tells live tokenizers apart by their methods, so that no library is imported to ask."""

from typing import Any

from gen_plugins.errors import InputTypeError
from gen_plugins.text.families import hub, ranks, sentence_piece, transformers
from gen_plugins.text.source import Source
from gen_plugins.text.vocabulary import Vocabulary


def describe(tokenizer: Any) -> Source | Vocabulary:
    """A `Vocabulary` where the tokenizer lists its bytes, and otherwise a `Source` to check."""
    if hasattr(tokenizer, "decode_single_token_bytes"):
        return ranks.from_encoding(tokenizer)
    if hasattr(tokenizer, "id_to_byte_piece"):
        return ranks.from_tekkenizer(tokenizer)
    if hasattr(tokenizer, "is_control") and hasattr(tokenizer, "get_piece_size"):
        return sentence_piece.describe(tokenizer)
    if hasattr(tokenizer, "id_to_token") or hasattr(tokenizer, "pre_tokenizer"):
        return hub.describe(tokenizer)

    inner = getattr(tokenizer, "tokenizer", None)
    is_transformers = hasattr(tokenizer, "get_vocab") and hasattr(tokenizer, "decode")
    if hasattr(tokenizer, "instruct_tokenizer"):  # mistral-common nests three deep.
        return describe(tokenizer.instruct_tokenizer.tokenizer)
    if hasattr(tokenizer, "id_to_piece") and hasattr(tokenizer, "_model"):
        return describe(tokenizer._model)
    if is_transformers and not _is_mistral(inner):
        return transformers.describe(tokenizer)
    if inner is not None and inner is not tokenizer:  # A wrapper, or a multimodal processor.
        return describe(inner)
    raise InputTypeError(
        "expected a tokenizer from transformers, tokenizers, tiktoken, sentencepiece or "
        f"mistral-common, not {type(tokenizer).__name__}. For a name or a path, use from_pretrained"
    )


def _is_mistral(tokenizer: Any) -> bool:
    return type(tokenizer).__module__.startswith("mistral_common.")


def tekkenizer_in(tokenizer: Any) -> Any:
    """The Tekken tokenizer inside one of vLLM's or transformers' wrappers, or None."""
    inner: Any = getattr(tokenizer, "tokenizer", None)
    inner = inner.instruct_tokenizer.tokenizer if hasattr(inner, "instruct_tokenizer") else inner
    return inner if hasattr(inner, "id_to_byte_piece") else None
