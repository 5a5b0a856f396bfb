"""The text between the items of a list or of spans, read byte by byte.

So a mark counts however it is tokenized: inside a longer token, or spread over several.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from gen_plugins.errors import InputError
from gen_plugins.patterns.lexicon import Lexicon, as_words
from gen_plugins.patterns.plan import Plan
from gen_plugins.rows.arrays import Array, Ragged
from gen_plugins.rows.attributes import Words

AT_ITEM, BANNED = -1, -2


class Step(NamedTuple):
    """What each token does from one state of the gap."""

    following: Array  # int16 [tokens]: a state, AT_ITEM or BANNED.
    words: Array  # int32 [words]: the tokens that are not banned, as a bitmask.
    # A token may finish the mark and run on into an item: " Paris" may follow "Answer:", where the
    # mark is "Answer: ".
    straddling: Array  # int32 [pairs]: such tokens, sorted.
    firsts: Array  # int32 [pairs]: for each, an item's first token that spells the rest of it.


class Gap:
    """The automaton that reads the text between items, with a `Step` for each state.

    A state counts the bytes seen of the start mark, and past those, of the end mark.
    """

    def __init__(self, plan: Plan, lexicon: Lexicon) -> None:
        start, end = plan.start.encode(), (plan.end or "").encode()
        for mark in (plan.start, plan.end or ""):
            if lexicon.write(mark.encode()) is None and mark.encode() not in lexicon.pieces:
                raise InputError(f"the tokenizer cannot write {mark!r}")
        self.free_states = len(start) if plan.kind == "spans" else 0
        self.after_item = len(start) if end else 0 if start else AT_ITEM
        table = np.full((len(start) + len(end), 256), BANNED, np.int16)
        for state in range(self.free_states):
            table[state] = [_overlap(start[:state] + bytes([byte]), start) for byte in range(256)]
        for state, byte in enumerate(start + end):
            table[state, byte] = AT_ITEM if state + 1 == len(start) else (state + 1) % len(table)
        firsts = defaultdict(list)
        for token, piece in enumerate(
            lexicon.openers if plan.slots[0].opens_text else lexicon.pieces
        ):
            firsts[piece].append(token)
        flat = Words.of(lexicon.pieces).text
        self.steps = [
            self._step(table, state, lexicon, flat, firsts) for state in range(len(table))
        ]

    def _step(
        self,
        table: Array,
        state: int,
        lexicon: Lexicon,
        flat: Ragged,
        by_bytes: dict[bytes, list[int]],
    ) -> Step:
        """Runs every token's bytes through `table` (int16 [states, 256]) from one state.

        `flat` holds each token's bytes, and `by_bytes` finds an item's first token by its bytes.
        """
        pieces, text, starts, lengths = lexicon.pieces, flat.values, flat.starts, flat.lengths
        following = np.where(lengths > 0, state, BANNED).astype(np.int16)
        tokens, read, pairs = np.flatnonzero(lengths), 0, list[tuple[int, int]]()
        while len(tokens):
            following[tokens] = table[following[tokens], text[starts[tokens] + read]]
            read += 1
            tokens = tokens[lengths[tokens] > read]
            for token in tokens[following[tokens] == AT_ITEM].tolist():
                pairs += [(token, first) for first in by_bytes.get(pieces[token][read:], ())]
                following[token] = BANNED
            tokens = tokens[following[tokens] >= 0]
        if 0 < state < self.free_states:  # A hidden token would join the halves of a mark.
            hidden = np.fromiter(lexicon.special, np.int64)
            following[hidden[(following[hidden] >= 0) & (following[hidden] <= state)]] = BANNED
        straddling, firsts = np.array(sorted(pairs), np.int32).reshape(-1, 2).T
        return Step(following, as_words(following != BANNED), straddling.copy(), firsts.copy())


def _overlap(text: bytes, mark: bytes) -> int:
    """The length of the longest beginning of `mark` with which `text` ends."""
    return next(n for n in range(len(text), -1, -1) if text.endswith(mark[:n]))
