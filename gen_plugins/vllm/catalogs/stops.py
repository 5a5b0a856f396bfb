"""Whether a request's stops can cut an item that it allows."""

import threading
from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import LRUCache

from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array
from gen_plugins.trie.trie import Trie, catalog_tokens
from gen_plugins.trie.walk import ROOT, Walk
from gen_plugins.vllm.catalogs.recipes import Constraint
from gen_plugins.vllm.catalogs.requests import Stops

MAX_STOP_BYTES, MAX_ALL_STOP_BYTES = 256, 1024  # In one stop string, and in all together.
_NODES_AT_ONCE = 4096
# A stop string, with whether special tokens are left out of the text; or the stop tokens.
_Stop = tuple[str, bool] | frozenset[int]


class StopCheck:
    def __init__(self, spell: Callable[[int, bool], bytes]) -> None:
        """`spell(token, hides_special_tokens)` gives the bytes that a token adds to a text."""
        self._spell, self._lock = spell, threading.Lock()
        self._cuts = LRUCache[tuple[str, _Stop], bool](4096)
        self._spellings = WeakKeyDictionary[object, dict[bool, list[bytes]]]()

    def is_known(self, constraint: Constraint, stops: Stops) -> bool:
        """Whether `check` will answer without walking a trie."""
        return all(self._cached(constraint, stop) is not None for stop in _each(stops))

    def check(self, constraint: Constraint, stops: Stops) -> None:
        for stop in _each(stops):
            if not self._can_cut(constraint, stop):
                continue
            if isinstance(stop, frozenset):
                raise InputError("stop_token_ids contradicts the trie: an item holds one of them")
            raise InputError(f"stop contradicts the trie: {stop[0]!r:.60} would cut an item")

    def _cached(self, constraint: Constraint, stop: _Stop) -> bool | None:
        recipe = constraint.recipe
        with self._lock:
            if self._cuts.get((recipe.served().key, stop)) is False:  # Nor is a filter of it cut.
                return False
            return self._cuts.get((recipe.key, stop))

    def _can_cut(self, constraint: Constraint, stop: _Stop) -> bool:
        if (cuts := self._cached(constraint, stop)) is not None:
            return cuts
        tokens, recipe = catalog_tokens(constraint.trie), constraint.recipe
        if isinstance(stop, frozenset):
            table = np.array([[token in stop for token in tokens.tolist()]], np.int16)
        else:
            table = _transitions(stop[0], self._spelled(constraint, hides=stop[1]))
        # The served trie first, since its answer mostly serves all of its filters.
        tries = {recipe.served().key: constraint.snapshot.trie} if constraint.snapshot else {}
        for key, trie in (tries | {recipe.key: constraint.trie}).items():
            with self._lock:
                cuts = self._cuts.get((key, stop))
            cuts = _some_item_matches(trie, tokens, table) if cuts is None else cuts
            with self._lock:
                self._cuts[key, stop] = cuts
            if not cuts:
                return False
        return True

    def _spelled(self, constraint: Constraint, *, hides: bool) -> list[bytes]:
        with self._lock:
            known = self._spellings.setdefault(constraint.snapshot or constraint, {})
        if hides not in known:
            tokens = catalog_tokens(constraint.trie).tolist()
            known[hides] = [self._spell(token, hides) for token in tokens]
        return known[hides]


def _each(stops: Stops) -> list[_Stop]:
    sizes = [len(text.encode(errors="replace")) for text in stops.strings]
    if max(sizes, default=0) > MAX_STOP_BYTES or sum(sizes) > MAX_ALL_STOP_BYTES:
        raise InputError(
            f"beside a trie, a stop string has at most {MAX_STOP_BYTES} bytes, and all together "
            f"{MAX_ALL_STOP_BYTES:,}"
        )
    strings = [(text, stops.hides_special_tokens) for text in stops.strings if text]
    return [*strings, stops.token_ids] if stops.token_ids else [*strings]


def _transitions(stop: str, spellings: list[bytes]) -> Array:
    """[bytes of the stop matched so far, token]: how many after the token. All of them is final.

    It is Knuth, Morris and Pratt's automaton, run over each token's bytes.
    """
    pattern = stop.encode(errors="replace")
    by_byte, fallback = np.zeros((len(pattern) + 1, 256), np.int16), 0
    for state, byte in enumerate(pattern):
        by_byte[state] = by_byte[fallback]
        fallback, by_byte[state, byte] = by_byte[fallback, byte], state + 1
    by_byte[-1] = len(pattern)
    table = np.repeat(np.arange(len(pattern), dtype=np.int16)[:, None], len(spellings), 1)
    lengths = np.fromiter(map(len, spellings), np.int64, len(spellings))
    text, starts = np.frombuffer(b"".join(spellings), np.uint8), lengths.cumsum() - lengths
    for place in range(lengths.max()):
        longer = np.flatnonzero(lengths > place)
        table[:, longer] = by_byte[table[:, longer], text[starts[longer] + place]]
    return table


def _some_item_matches(trie: Trie, tokens: Array, table: Array) -> bool:
    """Runs the automaton down the trie, a few nodes at a time, unless no tokens at all can do."""
    final, reached, fresh = len(table), {0}, {0}
    while fresh and final not in reached:
        fresh = set(np.unique(table[sorted(fresh)]).tolist()) - reached
        reached |= fresh
    if final not in reached:
        return False
    walk, columns = Walk(trie, ()), np.zeros(tokens[-1] + 1, np.int32)
    columns[tokens] = np.arange(len(tokens))
    waiting = [(np.full(1, ROOT), np.zeros(1, np.int16))]
    while waiting:
        nodes, states = waiting.pop()
        moves = walk.moves(nodes, np.full(len(nodes), trie.max_length))
        states = table[np.repeat(states, moves.counts), columns[moves.tokens]]
        if (states == final).any():
            return True
        nodes, states = moves.targets[moves.onward].astype(np.int64), states[moves.onward]
        cuts = range(_NODES_AT_ONCE, len(nodes), _NODES_AT_ONCE)
        if len(nodes):
            waiting += zip(np.split(nodes, cuts), np.split(states, cuts), strict=True)
    return False
