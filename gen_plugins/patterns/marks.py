"""The frame of a list, or of spans in free text.

The text between two items, the *gap*, is read byte by byte. So a mark counts however it is
tokenized: inside a longer token, or spread over several.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gen_plugins.errors import InputError
from gen_plugins.patterns._masks import TokenMask
from gen_plugins.patterns.distinct import distinct_count, without_item
from gen_plugins.patterns.lexicon import Lexicon, as_words
from gen_plugins.patterns.plan import MAX_LIST_ITEMS, Plan
from gen_plugins.rows.arrays import Array, Ragged
from gen_plugins.rows.attributes import Words
from gen_plugins.trie.trie import Trie
from gen_plugins.trie.walk import ROOT, Walk

AT_ITEM, BANNED = -1, -2


class GapStep(NamedTuple):
    """What each token does from one state of the gap."""

    following: Array  # int16 [tokens]: a state, AT_ITEM or BANNED.
    words: Array  # int32 [words]: the tokens that are not banned, as a bitmask.
    # A token may finish the mark and run on into an item: " Paris" may follow "Answer:", where the
    # mark is "Answer: ".
    straddling: Array  # int32 [pairs]: such tokens, sorted.
    firsts: Array  # int32 [pairs]: for each, an item's first token that spells the rest of it.


class Gap:
    """The automaton that reads the text between items, with a `GapStep` for each state.

    A state counts the bytes seen of the start mark, and past those, of the end mark.
    """

    def __init__(self, plan: Plan, lexicon: Lexicon) -> None:
        start, end = plan.start.encode(), (plan.end or "").encode()
        for mark in (plan.start, plan.end or ""):
            if lexicon.write(mark.encode()) is None and mark.encode() not in lexicon.pieces:
                raise InputError(f"the tokenizer cannot write {mark!r}")
        self.free_states = len(start) if plan.kind == "spans" else 0  # These take any byte.
        self.after_item = len(start) if end else 0 if start else AT_ITEM
        table = np.full((len(start) + len(end), 256), BANNED, np.int16)
        for state in range(self.free_states):
            table[state] = [overlap(start[:state] + bytes([byte]), start) for byte in range(256)]
        for state, byte in enumerate(start + end):
            table[state, byte] = AT_ITEM if state + 1 == len(start) else (state + 1) % len(table)
        self._by_bytes = defaultdict(list)  # Finds an item's first token by its bytes.
        for token, piece in enumerate(lexicon.first_pieces(plan.slots[0])):
            self._by_bytes[piece].append(token)
        flat = Words.of(lexicon.pieces).text
        self.steps = [self._step(table, state, lexicon, flat) for state in range(len(table))]
        del self._by_bytes  # It is large, and gaps are cached.

    def _step(self, table: Array, state: int, lexicon: Lexicon, flat: Ragged) -> GapStep:
        """Runs each token's bytes, in `flat`, through `table` (int16 [states, 256])."""
        pieces, text, starts, lengths = lexicon.pieces, flat.values, flat.starts, flat.lengths
        following = np.where(lengths > 0, state, BANNED).astype(np.int16)
        tokens, read, pairs = np.flatnonzero(lengths), 0, list[tuple[int, int]]()
        while len(tokens):
            following[tokens] = table[following[tokens], text[starts[tokens] + read]]
            read += 1
            tokens = tokens[lengths[tokens] > read]
            for token in tokens[following[tokens] == AT_ITEM].tolist():
                pairs += [(token, first) for first in self._by_bytes[pieces[token][read:]]]
                following[token] = BANNED
            tokens = tokens[following[tokens] >= 0]
        # Special tokens are left out of the text, so one inside a mark would not break it up.
        if 0 < state < self.free_states:
            hidden = np.fromiter(lexicon.special, np.int64)
            following[hidden[(following[hidden] >= 0) & (following[hidden] <= state)]] = BANNED
        straddling, firsts = np.array(sorted(pairs), np.int32).reshape(-1, 2).T
        return GapStep(following, as_words(following != BANNED), straddling.copy(), firsts.copy())


def overlap(text: bytes, mark: bytes) -> int:
    """The length of the longest beginning of `mark` with which `text` ends."""
    return next(n for n in range(len(mark), -1, -1) if text.endswith(mark[:n]))


class GapPlace(NamedTuple):
    """A position between items."""

    state: int  # The state of the `Gap`, or AT_ITEM.
    items: int  # The items so far. With no maximum, it stops counting at the minimum.
    walk: Walk | None  # What the next item may be. None if there can be no more.
    is_whole: bool = False  # Nothing has been written since the last item.


class MarkFrame:
    """Follows what stands between the items of a list or of spans."""

    def __init__(self, plan: Plan, tries: Sequence[Trie], lexicon: Lexicon) -> None:
        (trie,) = tries
        if plan.slots[0].distinct and (least := plan.min_items) > (size := distinct_count(trie)):
            raise InputError(f"a list of {least:,} distinct items cannot be made of {size:,}")
        self._plan, self._trie, self._walk = plan, trie, Walk(trie, ())
        key = plan.kind, plan.start, plan.end, id(lexicon.first_pieces(plan.slots[0]))
        self._gap = lexicon.kept(key, lambda: Gap(plan, lexicon))
        self._nothing = TokenMask(np.zeros(1, np.int32))
        self._masks: dict[int, TokenMask] = {}  # By state, while no item has been used up.

    def first(self, opened: int) -> GapPlace:
        """The place before the answer, if the prompt ends with `opened` bytes of the mark."""
        state = opened if opened < self._gap.free_states else AT_ITEM
        return GapPlace(state, 0, self._walk, self._plan.kind == "list")

    def openings(self, place: GapPlace) -> list[tuple[int, Walk]]:
        """The slots that begin here, each with the items that it may hold."""
        return [(0, place.walk)] if place.state == AT_ITEM and place.walk else []

    def goes_on(self, place: GapPlace) -> bool:
        """Whether anything but an item may follow, EOS included."""
        return place.state != AT_ITEM or self.may_end(place)

    def may_end(self, place: GapPlace) -> bool:
        if self._plan.end is not None:
            return 0 <= place.state < self._gap.free_states
        return place.is_whole and place.items >= self._plan.min_items

    def step(self, place: GapPlace, token: int) -> Iterator[tuple[GapPlace, int | None]]:
        """The next place, and the first token of an item if `token` runs on into one."""
        if place.state == AT_ITEM or place.walk is None:
            return
        step = self._gap.steps[place.state]
        if (state := int(step.following[token])) != BANNED:
            yield GapPlace(state, place.items, place.walk), None
            return
        low, high = step.straddling.searchsorted(np.array([token, token + 1], np.int32))
        for first in step.firsts[low:high].tolist():
            yield GapPlace(AT_ITEM, place.items, place.walk), first

    def mask(self, place: GapPlace) -> TokenMask:
        """The tokens that `step` takes."""
        if place.state == AT_ITEM or place.walk is None:
            return self._nothing
        if place.walk is not self._walk:
            return self._mask(place.state, place.walk)
        if place.state not in self._masks:
            self._masks[place.state] = self._mask(place.state, place.walk)
        return self._masks[place.state]

    def _mask(self, state: int, walk: Walk) -> TokenMask:
        """The tokens that may follow in a state of the gap, if the next item comes from `walk`."""
        step = self._gap.steps[state]
        if not len(step.straddling):
            return TokenMask(step.words)
        begins_item, allowed = np.zeros((2, len(step.following)), bool)
        begins_item[walk.next_tokens(ROOT)] = True
        allowed[step.straddling[begins_item[step.firsts]]] = True
        return TokenMask(step.words | as_words(allowed))

    def after(self, place: GapPlace, slot: int, walk: Walk, node: int) -> GapPlace:
        """The place after the item that began at `place` and ended at `node`."""
        plan, items = self._plan, place.items + 1
        left = walk if items < plan.max_items else None
        if left and plan.slots[slot].distinct:
            left = without_item(self._trie, walk, node)
        if plan.max_items == MAX_LIST_ITEMS:
            items = min(items, plan.min_items)
        return GapPlace(self._gap.after_item, items, left, True)
