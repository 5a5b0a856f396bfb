"""The front door: `Detokenizer`."""

import operator
import os
import sys
from collections.abc import Iterable
from typing import Any, Self

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.text import auto, files, live
from gen_plugins.text._stream import Stream
from gen_plugins.text._table import Table, as_ids
from gen_plugins.text.limits import MAX_STOP_CHARACTERS, MAX_STOPS
from gen_plugins.text.source import Source, find_table
from gen_plugins.text.vocabulary import Vocabulary
from gen_plugins.text.window import Window

SPELLING = "bytes:\\x"
"""How the text of a token that is not valid UTF-8 begins."""


class Detokenizer:
    """Turns token ids into text. Make one with `from_tokenizer` or `from_pretrained`.

    It never changes, so threads may share it, and it can be pickled for worker processes.
    """

    def __init__(self, source: Source | Vocabulary) -> None:
        self._decoder: Table | Window
        self._fallback_reason = None
        if isinstance(source, Vocabulary):
            self._decoder = Table(source)
        elif not isinstance(source, Source):
            raise InputTypeError("use Detokenizer.from_tokenizer or Detokenizer.from_pretrained")
        elif isinstance(found := find_table(source), Table):
            self._decoder = found
        else:
            self._decoder, self._fallback_reason = Window(source), found

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> Self:
        """From a tokenizer of transformers, tokenizers, tiktoken, sentencepiece or mistral-common.

        Tokens that are added to it afterwards need a new detokenizer.
        """
        return cls(live.describe(tokenizer))

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | os.PathLike[str], *, revision: str | None = None
    ) -> Self:
        """From a Hub name, a folder, or a tokenizer.json, rank file, .model or tekken.json."""
        path = files.choose(found := files.locate(name_or_path, revision))
        with files.blame(path):
            # Rank files and Tekken list each token's bytes, which no class changes.
            if found.is_dir() and (
                path == found or path.name == files.JSON or files.is_sentence_piece(path)
            ):
                own = auto.load(os.path.expanduser(name_or_path), revision, found, path)
                if own is not None:
                    return cls.from_tokenizer(own)
            return cls(files.describe(path))

    @property
    def fallback_reason(self) -> str | None:
        """None on the fast path. Otherwise, why the tokenizer's own `decode` does the work."""
        return self._fallback_reason

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The text of the ids. Invalid bytes become U+FFFD, and an unknown id is empty."""
        return self._decoder.decode(ids, skip_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that the token adds in the middle of a text."""
        return self._decoder.token_bytes(token_id)

    def token_text(self, token_id: int) -> str:
        r"""The token as text, or spelled like `bytes:\xf0\x9f` if it is not valid UTF-8."""
        piece = self._decoder.token_bytes(token_id)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return spell(piece)

    def stream(
        self,
        *,
        prompt_ids: Iterable[int] = (),
        skip_special_tokens: bool = False,
        stop: str | Iterable[str] = (),
        stop_token_ids: int | Iterable[int] = (),
        include_stop: bool = False,
        min_tokens: int = 0,
    ) -> Stream:
        """Start the text that follows `prompt_ids`.

        The stream ends at the first stop string or stop token after `min_tokens` tokens, and
        shows it only with `include_stop`.
        """
        stop_ids = [stop_token_ids] if isinstance(stop_token_ids, int) else stop_token_ids
        return Stream(
            self._decoder.reader(prompt_ids, skip_special_tokens),
            _checked_stops(stop),
            [token_id for token_id in as_ids(stop_ids) if token_id >= 0],
            include_stop,
            _checked_minimum(min_tokens),
        )


def spell(piece: bytes) -> str:
    return SPELLING + piece.hex(" ").replace(" ", "\\x")


def decoder_of(detokenizer: Detokenizer) -> Table | Window:
    """For the engine adapters, which work below the public API."""
    return detokenizer._decoder


def _checked_stops(stop: object) -> list[str]:
    stops: list[Any] = (
        [stop] if isinstance(stop, str) or not isinstance(stop, Iterable) else [*stop]
    )
    if len(stops) > MAX_STOPS:
        raise InputError(f"got {len(stops):,} stop strings; the limit is {MAX_STOPS:,}")
    for string in stops:
        if not isinstance(string, str):
            raise InputTypeError(f"a stop string must be a str, not {type(string).__name__}")
        if not string:
            raise InputError("a stop string must not be empty")
    if (total := sum(map(len, stops))) > MAX_STOP_CHARACTERS:
        raise InputError(
            f"the stop strings have {total:,} characters; the limit is {MAX_STOP_CHARACTERS:,}"
        )
    return stops


def _checked_minimum(min_tokens: int) -> int:
    if not hasattr(min_tokens, "__index__"):
        raise InputTypeError(f"min_tokens must be an integer, not {type(min_tokens).__name__}")
    if min_tokens < 0:
        raise InputError(f"min_tokens must not be negative, but is {min_tokens}")
    return min(operator.index(min_tokens), sys.maxsize)
