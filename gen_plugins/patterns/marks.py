"""The frame of a list, or of spans in free text."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gen_plugins.errors import InputError
from gen_plugins.patterns._masks import Words
from gen_plugins.patterns.gaps import AT_ITEM, BANNED, Gap
from gen_plugins.patterns.lexicon import Lexicon, as_words
from gen_plugins.patterns.plan import MAX_LIST_ITEMS, Plan
from gen_plugins.trie.trie import Trie
from gen_plugins.trie.walk import ROOT, Walk


class Place(NamedTuple):
    """A position between items."""

    state: int  # The state of the `Gap`, or AT_ITEM.
    items: int  # The items so far. With no maximum, it stops counting at the minimum.
    walk: Walk | None  # What the next item may be. None if there can be no more.
    is_whole: bool = False  # Nothing has been written since the last item.


class Marks:
    """The `Frame` of a list or of spans."""

    def __init__(self, plan: Plan, trie: Trie, lexicon: Lexicon) -> None:
        if plan.slots[0].distinct and plan.min_items > len(trie):
            raise InputError(
                f"a list of {plan.min_items:,} distinct items cannot be made of {len(trie):,}"
            )
        self._plan, self._walk = plan, Walk(trie, ())
        key = plan.kind, plan.start, plan.end, plan.slots[0].opens_text
        self._gap = lexicon.kept(key, lambda: Gap(plan, lexicon))
        self._nothing = Words(np.zeros(1, np.int32))
        self._masks: dict[int, Words] = {}  # By state, while no item has been used up.

    def first(self) -> Place:
        is_list = self._plan.kind == "list"
        return Place(AT_ITEM if is_list else 0, 0, self._walk, is_list)

    def openings(self, place: Place) -> list[tuple[int, Walk]]:
        return [(0, place.walk)] if place.state == AT_ITEM and place.walk else []

    def goes_on(self, place: Place) -> bool:
        return place.state != AT_ITEM or self.may_end(place)

    def may_end(self, place: Place) -> bool:
        if self._plan.end is not None:
            return 0 <= place.state < self._gap.free_states
        return place.is_whole and place.items >= self._plan.min_items

    def step(self, place: Place, token: int) -> Iterator[tuple[Place, int | None]]:
        if place.state == AT_ITEM or place.walk is None:
            return
        step = self._gap.steps[place.state]
        if (state := int(step.following[token])) != BANNED:
            yield Place(state, place.items, place.walk), None
            return
        low, high = step.straddling.searchsorted(np.array([token, token + 1], np.int32))
        for first in step.firsts[low:high].tolist():
            yield Place(AT_ITEM, place.items, place.walk), first

    def mask(self, place: Place) -> Words:
        if place.state == AT_ITEM or place.walk is None:
            return self._nothing
        if place.walk is not self._walk:
            return self._mask(place.state, place.walk)
        if place.state not in self._masks:
            self._masks[place.state] = self._mask(place.state, place.walk)
        return self._masks[place.state]

    def _mask(self, state: int, walk: Walk) -> Words:
        """The tokens that may follow in a state of the gap, if the next item comes from `walk`."""
        step = self._gap.steps[state]
        if not len(step.straddling):
            return Words(step.words)
        begins_item, allowed = np.zeros((2, len(step.following)), bool)
        begins_item[walk.next_tokens(ROOT)] = True
        allowed[step.straddling[begins_item[step.firsts]]] = True
        return Words(step.words | as_words(allowed))

    def after(self, place: Place, slot: int, walk: Walk, node: int) -> Place:
        plan, items = self._plan, place.items + 1
        left = (
            None
            if items == plan.max_items
            else walk.without(node)
            if plan.slots[slot].distinct
            else walk
        )
        if plan.max_items == MAX_LIST_ITEMS:
            items = min(items, plan.min_items)
        return Place(self._gap.after_item, items, left, True)
