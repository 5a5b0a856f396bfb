"""A tokenizer's tokens as bytes, and how an item's tokens are written inside a pattern.

Inside a JSON string, a token that holds a quote is written as the tokens that spell its escaped
bytes. That depends only on the tokenizer, so it is worked out once and serves every trie.
"""

import json
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from gen_plugins.errors import InputError
from gen_plugins.patterns.plan import Slot
from gen_plugins.rows.arrays import Array
from gen_plugins.text import Detokenizer
from gen_plugins.text.cache import PerTokenizer
from gen_plugins.text.detokenizer import decoder_of
from gen_plugins.text.window import Window

SILENT, UNWRITABLE = -1, -2
_NEEDS_ESCAPE = re.compile(rb'["\\\x00-\x1f]')
_MOST_KEPT = 24


class Spelling(NamedTuple):
    """How each token of an item is written in one context, such as inside a JSON string."""

    first: Array  # int32 [tokens]: the first token of each one's spelling, SILENT or UNWRITABLE.
    # For the tokens that are not written as themselves. It maps the first token of a spelling to
    # pairs of the token that is meant and the rest of its spelling.
    respelled: dict[int, list[tuple[int, tuple[int, ...]]]]
    silent: list[int]  # The tokens that write nothing, such as a leading space that is dropped.
    is_plain: bytes  # 1 for each token that is written as itself.


class Lexicon:
    """A tokenizer's tokens as bytes: `pieces` in mid-text, and `openers` at the start of a text."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        if isinstance(table := decoder_of(detokenizer), Window):
            raise InputError(
                "a pattern needs the bytes of each token, which this tokenizer does not give: "
                f"{detokenizer.fallback_reason}"
            )
        vocabulary = table.vocabulary()
        self.pieces, self.special = vocabulary.pieces, frozenset(vocabulary.special)
        self.openers = vocabulary.openers or self.pieces
        self.words = -(-len(self.pieces) // 32)  # Of a bitmask.
        # `kept(key, make)` caches what a pattern works out for this tokenizer.
        remembered = cached(LRUCache(_MOST_KEPT), lambda key, _: key, threading.Lock())
        self.kept: Callable[[Hashable, Callable[[], Any]], Any] = remembered(lambda _, make: make())

    @staticmethod
    def of(detokenizer: Detokenizer) -> "Lexicon":
        """The one lexicon of a detokenizer."""
        return _lexicon_of(detokenizer)

    def first_pieces(self, slot: Slot) -> list[bytes]:
        """What each token writes as the first of an item in this slot."""
        if slot.is_spaced:
            return self._unspaced
        return self.openers if slot.opens_text else self.pieces

    @cached_property
    def _unspaced(self) -> list[bytes]:
        return [piece.removeprefix(b" ") for piece in self.pieces]

    def spelling(self, pieces: list[bytes], escaped: bool) -> Spelling:
        """How to write `self.pieces` or `first_pieces`, inside a JSON string or not."""
        return self.kept(("spelling", id(pieces), escaped), lambda: self._spelling(pieces, escaped))

    def _spelling(self, pieces: list[bytes], escaped: bool) -> Spelling:
        first, respelled = np.arange(len(pieces), dtype=np.int32), defaultdict(list)
        is_plain = bytearray()
        for token, (piece, own) in enumerate(zip(pieces, self.pieces, strict=True)):
            wanted = _NEEDS_ESCAPE.sub(_escape, piece) if escaped else piece
            is_plain.append(bool(own) and wanted == own)
            if is_plain[-1]:
                continue
            if not own or (tokens := self.write(wanted)) is None:
                first[token] = UNWRITABLE
            elif not tokens:
                first[token] = SILENT
            else:
                first[token] = tokens[0]
                respelled[tokens[0]].append((token, tuple(tokens[1:])))
        silent = np.flatnonzero(first == SILENT).tolist()
        return Spelling(first, dict(respelled), silent, bytes(is_plain))

    def text(self, tokens: list[int], slot: Slot) -> str:
        """The text of an item, whose first token may lose its leading space."""
        if max(tokens) >= len(self.pieces):
            raise InputError(f"the trie has token id {max(tokens)}, which the tokenizer lacks")
        pieces = [self.first_pieces(slot)[tokens[0]], *(self.pieces[token] for token in tokens[1:])]
        return b"".join(pieces).decode(errors="replace")

    def write(self, text: bytes) -> list[int] | None:
        """Ordinary tokens that spell `text`, the longest first. None if it has a byte they lack."""
        tokens = []
        while text:
            lengths = range(len(text), 0, -1)
            if not (length := next((n for n in lengths if text[:n] in self._ordinary), 0)):
                return None
            tokens.append(self._ordinary[text[:length]])
            text = text[length:]
        return tokens

    @cached_property
    def _ordinary(self) -> dict[bytes, int]:
        """Maps bytes to a token. If two have the same bytes, the lower id is a byte fallback."""
        return {piece: n for n, piece in enumerate(self.pieces) if n not in self.special}


_lexicon_of = PerTokenizer(Lexicon)


def _escape(found: re.Match[bytes]) -> bytes:
    return json.dumps(found[0].decode())[1:-1].encode()


def as_words(flags: Array) -> Array:
    """Packs bool [tokens] into a bitmask, int32 [ceil(tokens / 32)]."""
    return np.packbits(np.pad(flags, (0, -len(flags) % 32)), bitorder="little").view(np.int32)
