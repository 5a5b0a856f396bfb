"""Follows an answer through a pattern, a token at a time. It knows no engine.

A *frame* follows what stands around the items: `MarkFrame`, or `GrammarFrame` with the same
methods. A *place* is a position in the frame, and can be hashed.

Tokens can have several readings: a comma may end an item, or be part of a longer one. So a state is
all the readings so far. States are immutable, so to roll back, use an earlier one.
"""

import copy
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gen_plugins.errors import InputError
from gen_plugins.patterns._masks import fill_tokens
from gen_plugins.patterns.grammar import GrammarFrame
from gen_plugins.patterns.lexicon import UNWRITABLE, Lexicon, Spelling
from gen_plugins.patterns.marks import MarkFrame, overlap
from gen_plugins.patterns.plan import Plan, Slot
from gen_plugins.rows.arrays import Array
from gen_plugins.rows.ids import ItemId
from gen_plugins.trie.facts import is_spaced
from gen_plugins.trie.trie import Trie, catalog_tokens
from gen_plugins.trie.walk import ROOT, Walk

# Any one reading leads to a valid answer, so dropping the rest never makes an answer wrong.
MOST_READINGS = 64


class ItemChain(NamedTuple):
    """The items so far, as a linked list that starts with the last."""

    earlier: "ItemChain | None"
    slot: int
    node: int


class Reading(NamedTuple):
    """One way to read the tokens so far: a place in the frame, or a node inside an item."""

    found: ItemChain | None
    place: Hashable
    # Inside an item:
    walk: Walk | None = None
    slot: int = 0
    node: int = ROOT
    pending: tuple[int, ...] = ()  # The rest of the spelling of the token that led to the node.


State = tuple[Reading, ...]
ENDED: State = ()


class Matcher:
    """Says which tokens may follow a state of a pattern, and what state each leads to."""

    def __init__(self, plan: Plan, tries: Sequence[Trie], lexicon: Lexicon) -> None:
        # The plan notes this for other processes, whose copy of a trie may lack its record.
        slots = (replace(s, is_spaced=True) if is_spaced(tries[s.trie]) else s for s in plan.slots)
        plan = replace(plan, slots=tuple(slots))
        self.plan, self.tries, self.lexicon = plan, tries, lexicon
        frame = GrammarFrame if plan.kind == "grammar" else MarkFrame
        self._frame: Any = frame(plan, tries, lexicon)
        # For each slot, two spellings: one for an item's later tokens, and one for its first.
        self._spellings: list[tuple[Spelling, Spelling]] = []
        for slot in plan.slots:
            later = lexicon.spelling(lexicon.pieces, slot.escaped)
            opening = lexicon.spelling(lexicon.first_pieces(slot), slot.escaped)
            self._check_writable(slot, later, opening)
            self._spellings.append((later, opening))

    def _check_writable(self, slot: Slot, later: Spelling, opening: Spelling) -> None:
        trie = self.tries[slot.trie]
        if (highest := catalog_tokens(trie)[-1]) >= len(later.first):
            raise InputError(f"the trie has token id {highest}, which the tokenizer lacks")
        firsts = Walk(trie, ()).next_tokens(ROOT)
        for spelling, tokens in (later, catalog_tokens(trie)), (opening, firsts):
            if len(lost := tokens[spelling.first[tokens] == UNWRITABLE]):
                raise InputError(
                    f"the trie has token id {lost[0]}, {self.lexicon.pieces[lost[0]]!r:.60}, which "
                    f"the tokenizer cannot write{' inside a JSON string' * slot.escaped}"
                )

    def after(self, prompt: Iterable[int]) -> "Matcher":
        """The matcher for an answer to this prompt, which may end in the start mark of a span."""
        if self.plan.kind != "spans":
            return self
        pieces, start, end = self.lexicon.pieces, self.plan.start.encode(), self.plan.end
        text = b"".join(pieces[token] for token in prompt if 0 <= token < len(pieces))
        if end and text.endswith(end.encode()):  # As with quotes, the mark may close a span.
            span = re.escape(start) + b".*?" + re.escape(end.encode())
            text = re.split(span, text, flags=re.DOTALL)[-1]
        return self.opened(overlap(text, start))

    def opened(self, count: int) -> "Matcher":
        """The matcher for an answer whose prompt ends with `count` bytes of the start mark."""
        matcher = copy.copy(self)
        matcher.plan = replace(self.plan, opened=count)
        return matcher

    def start(self) -> State:
        """The state before any token. It and the states after it are for one thread at a time."""
        return _distinct(self._outside(None, self._frame.first(self.plan.opened)))

    def accept(self, state: State, token: int, eos_token_ids: tuple[int, ...]) -> State | None:
        """The state after a token, or None if the token is not allowed."""
        if token in eos_token_ids:
            return ENDED if not state or any(map(self._may_end, state)) else None
        if not 0 <= token < len(self.lexicon.pieces):
            return None
        return _distinct(after for each in state for after in self._stepped(each, token)) or None

    def follow(
        self, state: State, tokens: Iterable[int], eos_token_ids: tuple[int, ...]
    ) -> Iterator[State]:
        """The state after each token, until one is not allowed or EOS has come."""
        for token in tokens:
            if not state or (following := self.accept(state, token, eos_token_ids)) is None:
                return
            yield (state := following)

    def read(
        self, tokens: Iterable[int], eos_token_ids: tuple[int, ...]
    ) -> tuple[int, list[list[ItemId]]]:
        """How many of an answer's tokens are allowed, and the ids of each whole item in those.

        Of several readings, the one with the longest items wins. An enum's strings are no items.
        """
        count, last = 0, self.start()
        for state in self.follow(last, tokens, eos_token_ids):
            count, last = count + 1, state or last
        found, items = max(last, key=self._may_end).found, []
        while found is not None:
            slot = self.plan.slots[found.slot]
            if slot.opens_text or self.plan.kind != "grammar":
                items += Walk(self.tries[slot.trie], ()).items([found.node])
            found = found.earlier
        return count, items[::-1]

    def fill_bitmask(
        self, state: State, bitmask: Array, row: int, eos_token_ids: tuple[int, ...]
    ) -> None:
        """Overwrites a row of an xgrammar bitmask (int32 [rows, words]) with what may follow."""
        is_blank, ends = True, not state
        for _, place, walk, slot, node, pending in state:
            if walk is not None and not pending:
                spelling = self._spellings[slot][node == ROOT]
                walk.fill_spelled(bitmask, row, node, spelling.first, is_blank)
            elif pending:
                fill_tokens(bitmask, row, pending[:1], is_blank)
            else:
                self._frame.mask(place).fill(bitmask, row, eos_token_ids, is_blank)
                ends = ends or self._frame.may_end(place)
            is_blank = False
        if ends:
            fill_tokens(bitmask, row, eos_token_ids, is_blank)

    def _may_end(self, reading: Reading) -> bool:
        return reading.walk is None and self._frame.may_end(reading.place)

    def _stepped(self, reading: Reading, token: int) -> Iterator[Reading]:
        """The readings that one more token leads to."""
        found, place, walk, slot, node, pending = reading
        if walk is None:
            for following, first in self._frame.step(place, token):
                if first is None:
                    yield from self._outside(found, following)
                    continue
                for slot, walk in self._frame.openings(following):
                    node = walk.step(ROOT, first)
                    yield from self._inside(Reading(found, following, walk, slot, node))
        elif pending:
            if token == pending[0]:
                yield from self._inside(reading._replace(pending=pending[1:]))
        else:
            spelling = self._spellings[slot][node == ROOT]
            plain = [(token, ())] if spelling.is_plain[token] else []
            for meant, rest in (*plain, *spelling.respelled.get(token, ())):
                child = walk.step(node, meant)
                yield from self._inside(Reading(found, place, walk, slot, child, rest))

    def _inside(self, reading: Reading) -> Iterator[Reading]:
        """The readings at a node of an item: it may go on, or end here, or both."""
        found, place, walk, slot, node, pending = reading
        if node < 0 or walk is None:
            return
        if pending or walk.goes_on(node):
            yield reading
        if not pending and walk.is_end(node):
            following = self._frame.after(place, slot, walk, node)
            yield from self._outside(ItemChain(found, slot, node), following)

    def _outside(self, found: ItemChain | None, place: Any) -> Iterator[Reading]:
        """The readings at a place in the frame: an item may begin, or the frame go on, or both."""
        for slot, walk in self._frame.openings(place):
            silent = self._spellings[slot][1].silent  # First tokens that write nothing.
            for node in (ROOT, *(walk.step(ROOT, token) for token in silent)):
                if node >= 0 and walk.goes_on(node):
                    yield Reading(found, place, walk, slot, node)
        if self._frame.goes_on(place):
            yield Reading(found, place)


def _distinct(readings: Iterable[Reading]) -> State:
    """Drops each reading that has the same future as an earlier one."""
    kept: dict[Hashable, Reading] = {}
    for reading in readings:
        kept.setdefault(reading[1:], reading)
        if len(kept) == MOST_READINGS:
            break
    return tuple(kept.values())
