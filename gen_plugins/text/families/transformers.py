"""Tokenizers of transformers: a class of its own around one of the other libraries, or none."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from gen_plugins.text.families import hub, ranks
from gen_plugins.text.source import Source
from gen_plugins.text.vocabulary import Vocabulary


def describe(tokenizer: Any) -> Source:
    """A class may override any part of decoding, so the check runs against its `decode`."""
    decode = partial(_decode, tokenizer)
    if hasattr(backend := getattr(tokenizer, "backend_tokenizer", None), "id_to_token"):
        source = hub.describe(backend)
        return replace(source, decode=decode, guesses=_without_filtered(tokenizer, source))

    for value in vars(tokenizer).values():
        if hasattr(value, "decode_single_token_bytes"):  # A tiktoken Encoding, as Kimi's holds.
            vocabulary = ranks.from_encoding(value)
            ids = {token_id for token_id, piece in enumerate(vocabulary.pieces) if piece}
            named = replace(vocabulary, special=set(tokenizer.all_special_ids))
            return Source(decode, ids, [named, vocabulary, replace(vocabulary, special=())])

    reason = f"{tokenizer.__class__.__name__} decodes in Python"
    return Source(decode, set(tokenizer.get_vocab().values()), why_no_guess=reason)


def _without_filtered(tokenizer: Any, source: Source) -> Iterator[Vocabulary]:
    """Leave out added tokens that the class always drops, such as Whisper's timestamps."""
    dropped = {i for i in tokenizer.added_tokens_decoder if not _decode(tokenizer, [i, i], False)}
    yield from (vocabulary.without(dropped) for vocabulary in source.guesses)


def _decode(tokenizer: Any, ids: list[int], skip_special_tokens: bool) -> str:
    options = {"skip_special_tokens": skip_special_tokens}
    if getattr(tokenizer, "clean_up_tokenization_spaces", False):
        options["clean_up_tokenization_spaces"] = False
    return tokenizer.decode(ids, **options)
