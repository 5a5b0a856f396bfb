"""`Detokenizer`, the public way from token ids to text."""

import operator
import os
import sys
from collections.abc import Iterable
from typing import Any, Self

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.text import files, live
from gen_plugins.text._stream import Stream
from gen_plugins.text._table import Table, as_ids
from gen_plugins.text.limits import MAX_STOP_CHARACTERS, MAX_STOPS
from gen_plugins.text.source import Source, find_table
from gen_plugins.text.vocabulary import Vocabulary
from gen_plugins.text.window import Window

SPELLING = "bytes:\\x"  # How the text of a token that is not valid UTF-8 begins.


class Detokenizer:
    """Turns token ids into text. Make one with `from_tokenizer` or `from_pretrained`.

    It never changes, so threads may share it, and it can be pickled for worker processes.

    Examples:
        >>> detok = Detokenizer.from_pretrained("openai-community/gpt2")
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
        """Make a detokenizer from a live tokenizer. Tokens added later need a new one.

        Args:
            tokenizer: From transformers, tokenizers, tiktoken, sentencepiece or mistral-common.

        Returns:
            A detokenizer that gives the text of the tokenizer's own `decode`.

        Raises:
            TypeError: It is not such a tokenizer.

        Examples:
            >>> from tokenizers import Tokenizer
            >>> gpt2 = Tokenizer.from_pretrained("openai-community/gpt2")
            >>> detok = Detokenizer.from_tokenizer(gpt2)
        """
        return cls(live.describe(tokenizer))

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | os.PathLike[str], *, revision: str | None = None
    ) -> Self:
        """Load a detokenizer. Remote code is never run.

        Args:
            name_or_path: A Hub name, a folder, a tokenizer.json, rank file, .model or tekken.json.
            revision: The branch, tag or commit of a name on the Hub.

        Returns:
            A detokenizer for that tokenizer.

        Raises:
            OSError, ValueError, ImportError: The file is missing, is broken, or needs an extra.

        Examples:
            >>> detok = Detokenizer.from_pretrained("openai-community/gpt2")
        """
        path = files.choose(found := files.locate(name_or_path, revision))
        with files.blame(path):
            # Rank files and Tekken list each token's bytes, so they need no AutoTokenizer.
            may_have_a_class = path == found or path.name == files.JSON
            if found.is_dir() and (may_have_a_class or files.is_sentence_piece(path)):
                own = files.auto_tokenizer(os.path.expanduser(name_or_path), revision, found, path)
                if own is not None:
                    return cls.from_tokenizer(own)
            return cls(files.describe(path))

    @property
    def fallback_reason(self) -> str | None:
        """Why the tokenizer's own, slower `decode` does the work, or None if a table does."""
        return self._fallback_reason

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """Decode a whole sequence.

        Args:
            ids: A list, array or tensor of token ids, [tokens].
            skip_special_tokens: Hide special tokens, such as EOS.

        Returns:
            The text. Invalid bytes become U+FFFD, and an unknown id is empty.

        Raises:
            TypeError: An id is not an integer.

        Examples:
            >>> Detokenizer.from_pretrained("openai-community/gpt2").decode([15496, 995])
            'Hello world'
        """
        return self._decoder.decode(ids, skip_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """Look up the bytes of one token.

        Args:
            token_id: The token's id. One outside the vocabulary is empty.

        Returns:
            The bytes that the token adds in the middle of a text.

        Raises:
            TypeError: The id is not an integer.

        Examples:
            >>> Detokenizer.from_pretrained("openai-community/gpt2").token_bytes(995)
            b' world'
        """
        return self._decoder.token_bytes(token_id)

    def token_text(self, token_id: int) -> str:
        r"""Show one token as text, as logprob candidates need.

        Args:
            token_id: The token's id. One outside the vocabulary is empty.

        Returns:
            The token's bytes as text, or spelled out if they are not valid UTF-8.

        Raises:
            TypeError: The id is not an integer.

        Examples:
            >>> print(Detokenizer.from_pretrained("openai-community/gpt2").token_text(47249))
            bytes:\xf0\x9f\x98
        """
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
        """Start to decode one sequence, a token at a time.

        Args:
            prompt_ids: The ids that the text follows. They give no text themselves, but the text
                keeps its leading space, and a character that they began comes out whole.
            skip_special_tokens: Hide special tokens, such as EOS.
            stop: One or more strings that end the stream. The first to complete wins, and of those
                that end together, the first listed.
            stop_token_ids: One or more ids that end the stream.
            include_stop: Show the stop string or stop token, unless it is a skipped special token.
            min_tokens: Stops do not count in this many tokens at the start.

        Returns:
            A new `Stream`, for one thread at a time.

        Raises:
            TypeError, ValueError: A wrong type, an empty stop string, or stops over the limits.

        Examples:
            >>> stream = Detokenizer.from_pretrained("openai-community/gpt2").stream(stop="!")
            >>> [stream.step(token) for token in (15496, 0)], stream.stop_reason
            (['Hello', ''], '!')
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
    """The table or the fallback inside, for the engine adapters."""
    return detokenizer._decoder


def _checked_stops(stop: Any) -> list[str]:
    is_one = isinstance(stop, str) or not isinstance(stop, Iterable)
    stops = [stop] if is_one else [*stop]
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
