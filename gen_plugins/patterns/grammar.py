"""The frame of a grammar. xgrammar keeps the syntax, and sees each item as one placeholder token.

The placeholders follow the tokenizer's own tokens, from the next whole word of a bitmask: one that
ends the answer, one that no grammar names, and one for each slot. Free text allows every token, so
a slot is where its placeholder is allowed and the unnamed one is not.
"""

import importlib.metadata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from gen_plugins.errors import InputError, require
from gen_plugins.patterns._masks import TokenMask
from gen_plugins.patterns.distinct import without_item
from gen_plugins.patterns.lexicon import Lexicon
from gen_plugins.patterns.plan import Plan
from gen_plugins.rows.arrays import Array
from gen_plugins.trie.trie import Trie
from gen_plugins.trie.walk import Walk

_END, _UNNAMED, _FIRST_SLOT, _PLACEHOLDERS = 0, 1, 2, 512
MAX_SLOTS = _PLACEHOLDERS - _FIRST_SLOT
_CACHE_BYTES = 256 << 20
_serials = count(1)


def placeholder(lexicon: Lexicon, slot: int) -> int:
    """The id of the token that stands for a slot's item in the grammar."""
    return 32 * lexicon.words + _FIRST_SLOT + slot


@contextmanager
def xgrammar() -> Iterator[Any]:
    """Gives the xgrammar module, and turns its errors into ours."""
    module = require("xgrammar", "xgrammar")
    try:
        yield module
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).split(": ", 1)[-1]
        raise InputError(f"xgrammar refuses the schema: {reason:.300}") from None


def _compiler(lexicon: Lexicon) -> Any:
    own = 32 * lexicon.words
    unused, placeholders = [b""] * (own - len(lexicon.pieces)), [b"\xff\xff"] * _PLACEHOLDERS
    with xgrammar() as module:  # Those bytes are no UTF-8, so no JSON string takes them.
        tokens = module.TokenizerInfo(
            [*lexicon.pieces, *unused, *placeholders],
            module.VocabType.RAW,
            stop_token_ids=[own + _END],
        )
        # The cache of xgrammar 0.2.8 mistakes one grammar's placeholders for another's.
        is_cached = not importlib.metadata.version("xgrammar").startswith("0.2.8")
        return module.GrammarCompiler(
            tokens, cache_enabled=is_cached, cache_limit_bytes=_CACHE_BYTES
        )


@dataclass(slots=True)
class _Cursor:
    """One of xgrammar's matchers, and how many tokens it has accepted. It only moves forward."""

    matcher: Any
    depth: int
    scratch: "_Scratch"


class _Scratch:
    """The one bitmask in which an answer's masks are made.

    `words` is int32 [own + 16]: `own` words for the tokenizer's tokens, then the placeholders'.
    `point` is the serial number of the point whose mask it now holds.
    """

    def __init__(self, words: Array, own: int) -> None:
        # xgrammar fills a tensor faster than an array, and needs torch anyway.
        self.tensor, self.point = require("torch", "xgrammar").from_numpy(words), 0
        self.own, self.extra = TokenMask(words[:own]), words[own:].data


class _Point:
    """A position in the grammar, reached by some tokens.

    Copying xgrammar's matcher is slow, so a point hands its cursor on to the next. If it is asked
    again, as after a rollback, it copies that cursor and rewinds the copy.
    """

    __slots__ = ("closed", "cursor", "depth", "extra", "may_open", "serial")

    def __init__(self, cursor: _Cursor, may_open: bool) -> None:
        self.cursor, self.depth, self.may_open = cursor, cursor.depth, may_open
        self.serial = next(_serials)
        self.extra = -1  # Once known, the placeholders that may follow, as bits.
        self.closed: dict[int, _Point] = {}  # The point after an item, by its slot.

    def matcher(self) -> Any:
        """xgrammar's matcher, as it was at this point."""
        if ahead := self.cursor.depth - self.depth:
            self.cursor = _Cursor(self.cursor.matcher.fork(), self.depth, self.cursor.scratch)
            self.cursor.matcher.rollback(ahead)
        return self.cursor.matcher

    def mask(self) -> TokenMask:
        """The tokens that may follow. The mask is overwritten when another point is asked."""
        scratch = self.cursor.scratch
        if scratch.point != self.serial:
            self.matcher().fill_next_token_bitmask(scratch.tensor)
            scratch.point, self.extra = self.serial, int.from_bytes(scratch.extra, "little")
        return scratch.own

    def placeholders(self) -> int:
        """The placeholders that may follow, as the bits of an integer."""
        if self.extra < 0:
            self.mask()
        return self.extra

    def then(self, token: int, may_open: bool) -> "_Point | None":
        """The point after a token, or None if it is not allowed. `may_open`: an item may begin."""
        if not self.matcher().accept_token(token):
            return None
        self.cursor.depth += 1
        return _Point(self.cursor, may_open)


class GrammarPlace(NamedTuple):
    point: _Point
    last: tuple[int, Walk, int] | None  # In an array of distinct items: the last slot, walk, node.


class GrammarFrame:
    """Follows a JSON schema or a structural tag. `MarkFrame` says what each method does."""

    def __init__(self, plan: Plan, tries: Sequence[Trie], lexicon: Lexicon) -> None:
        self._slots, self._lexicon = plan.slots, lexicon
        self._tries = [tries[slot.trie] for slot in plan.slots]
        self._walks = [Walk(trie, ()) for trie in self._tries]
        self._always_quoted = all(slot.escaped for slot in plan.slots)
        self._text, self._compiled = plan.grammar, None

    def first(self, opened: int) -> GrammarPlace:
        """The place before any token. The first call compiles the grammar."""
        with xgrammar() as module:
            if self._compiled is None:
                compiler = self._lexicon.kept("compiler", lambda: _compiler(self._lexicon))
                self._compiled = compiler.compile_grammar(self._text)
            words = np.empty(self._lexicon.words + _PLACEHOLDERS // 32, np.int32)
            scratch = _Scratch(words, self._lexicon.words)
            cursor = _Cursor(module.GrammarMatcher(self._compiled), 0, scratch)
        return GrammarPlace(_Point(cursor, True), None)

    def _open_slots(self, point: _Point) -> int:
        """The slots whose item may begin at a point, as the bits of an integer."""
        if not point.may_open or point.placeholders() >> _UNNAMED & 1:
            return 0
        return point.extra >> _FIRST_SLOT

    def openings(self, place: GrammarPlace) -> Iterator[tuple[int, Walk]]:
        slots = self._open_slots(place.point)
        for slot in range(slots.bit_length()):
            if slots >> slot & 1:
                walk: Walk | None = self._walks[slot]
                if (last := place.last) and last[0] == slot:
                    walk = without_item(self._tries[slot], last[1], last[2])
                yield from [(slot, walk)] if walk else ()

    def goes_on(self, place: GrammarPlace) -> bool:
        return not self._open_slots(place.point) or self.may_end(place) or self.mask(place).any()

    def may_end(self, place: GrammarPlace) -> bool:
        return bool(place.point.placeholders() >> _END & 1)

    def step(self, place: GrammarPlace, token: int) -> Iterator[tuple[GrammarPlace, None]]:
        piece = self._lexicon.pieces[token]
        may_open = piece.endswith(b'"') or not self._always_quoted
        if piece and (point := place.point.then(token, may_open)):
            # Only commas and spaces stand between the items of one array, so "]" closes it.
            yield GrammarPlace(point, None if b"]" in piece else place.last), None

    def mask(self, place: GrammarPlace) -> TokenMask:
        return place.point.mask()

    def after(self, place: GrammarPlace, slot: int, walk: Walk, node: int) -> GrammarPlace:
        if slot not in (closed := place.point.closed):
            point = place.point.then(placeholder(self._lexicon, slot), not self._always_quoted)
            assert point is not None
            closed[slot] = point
        last = (slot, walk, node) if self._slots[slot].distinct else None
        return GrammarPlace(closed[slot], last)
