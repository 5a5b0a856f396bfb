"""Readers that space and hide added tokens as vLLM does, which depends on the tokenizer's kind."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from gen_plugins.text._table import Reader, Table
from gen_plugins.text.cache import PerTokenizer
from gen_plugins.text.detokenizer import decoder_of
from gen_plugins.vllm.log import logger
from gen_plugins.vllm.text.detokenizers import backend_of, detokenizer_for

PROMPT_REACH = 7
"""How far back vLLM looks for the prompt's last visible token."""


class RustReaders:
    """Streams a tokenizer that vLLM would stream through `tokenizers`."""

    def __init__(self, table: Table, backend: Any) -> None:
        self.table = table
        self.added = {i: token.content for i, token in backend.get_added_tokens_decoder().items()}
        self.spaced = any(table.token_bytes(i) != text.encode() for i, text in self.added.items())

    def reader(self, prompt_ids: Sequence[int], skip: bool, spaces: bool) -> Reader:
        reader = self.table.reader(prompt_ids, skip)
        return Unspaced(reader, self.added) if self.spaced and not (skip or spaces) else reader


class PythonReaders:
    """Streams Mistral's and Kimi's, which vLLM would give to `convert_tokens_to_string`."""

    def __init__(self, table: Table, tokenizer: Any) -> None:
        def shown(token_id: int, skip: bool) -> bool:
            tokens = tokenizer.convert_ids_to_tokens([token_id], skip_special_tokens=skip)
            return bool(tokenizer.convert_tokens_to_string(tokens))

        # Mistral's always shows the tokens that parsers need, and never the other special ones.
        vocabulary = table.vocabulary()
        special = {*vocabulary.special, *tokenizer.all_special_ids}
        never = {token_id for token_id in special if not shown(token_id, False)}
        self.skipped = {token_id for token_id in special if not shown(token_id, True)}
        self.table = Table(replace(vocabulary.without(never), special=self.skipped))
        self.restarts = special - never if vocabulary.openers else set()
        self.added = set() if tokenizer.is_fast else set(tokenizer.get_added_vocab().values())

    def reader(self, prompt_ids: Sequence[int], skip: bool, spaces: bool) -> Reader:
        reader = self.table.reader(prompt_ids, skip)
        hidden = self.skipped if skip else ()
        if self.restarts:
            return Restarting(reader, self.table, skip, self.restarts, prompt_ids)
        if self.added and spaces:
            return Spaced(reader, self.added, hidden, prompt_ids)
        return reader


@PerTokenizer
def readers_for(tokenizer: Any) -> RustReaders | PythonReaders | None:
    """The reader for a tokenizer, or None if vLLM's own detokenizer has to do the work."""
    detokenizer = detokenizer_for(tokenizer)
    if detokenizer is None or not isinstance(table := decoder_of(detokenizer), Table):
        return None
    backend = backend_of(tokenizer)
    try:
        return PythonReaders(table, tokenizer) if backend is None else RustReaders(table, backend)
    except Exception as error:
        logger.warning(
            "gen-plugins cannot match vLLM on this tokenizer, so vLLM streams: %r", error
        )
        return None


class Wrapped(Reader):
    inner: Reader

    def mid_character(self) -> bool:
        return self.inner.mid_character()


class Unspaced(Wrapped):
    """An added token straight after another reads as it was written, without a space."""

    def __init__(self, inner: Reader, added: dict[int, str]) -> None:
        self.inner, self.added, self.after_added = inner, added, False

    def read(self, token_id: int) -> str:
        text = self.inner.read(token_id)
        follows, self.after_added = self.after_added, token_id in self.added
        return self.added[token_id] if follows and self.after_added else text


class Spaced(Wrapped):
    """A space goes between an added token and each visible neighbour."""

    def __init__(
        self, inner: Reader, added: set[int], hidden: Collection[int], prompt_ids: Sequence[int]
    ) -> None:
        self.inner, self.added, self.hidden = inner, added, hidden
        self.last = next((i for i in reversed(prompt_ids[-PROMPT_REACH:]) if i not in hidden), None)

    def read(self, token_id: int) -> str:
        if token_id in self.hidden:
            return ""
        last, self.last = self.last, token_id
        spaced = last is not None and (last in self.added or token_id in self.added)
        return " " * spaced + self.inner.read(token_id)


class Restarting(Wrapped):
    """The text after a control token of SentencePiece starts afresh, without its first space."""

    def __init__(
        self, inner: Reader, table: Table, skip: bool, restarts: set[int], prompt_ids: Sequence[int]
    ) -> None:
        self.inner, self.table, self.skip, self.restarts = inner, table, skip, restarts
        tail = prompt_ids[-PROMPT_REACH:]
        if places := [place for place, token_id in enumerate(tail) if token_id in restarts]:
            self.inner = table.reader(tail[places[-1] + 1 :], skip)

    def read(self, token_id: int) -> str:
        text = self.inner.read(token_id)
        if token_id in self.restarts:
            self.inner = self.table.reader((), self.skip)
        return text
