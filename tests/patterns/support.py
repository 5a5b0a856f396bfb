"""A model that knows nothing: it draws among whatever a mask allows."""

import random

import numpy as np

from gen_plugins import Detokenizer, Trie
from gen_plugins.patterns.pattern import matcher_of

NAMES = ['3/4" nut', "C:\\bin", "Paris", "Paris, Texas", "Texas", "a]b [c", "a", "é😀 漢", '"']
CONTROLS = ["tab\there\nand\x01"]


class Case:
    def __init__(self, name, tokenizer):
        self.tokenizer, self.detok = tokenizer, Detokenizer.from_tokenizer(tokenizer)
        self.eos = (getattr(tokenizer, "eos_token_id", 50256),)
        self.names = NAMES + CONTROLS * (name != "unigram")  # Its normalizer drops them.
        self._pieces = {self.detok.token_bytes(n): n for n in range(50_000)}
        self.trie = Trie.from_strings(self.names, tokenizer)

    def encode(self, text):
        """As in the middle of a text."""
        return [self._pieces[piece.encode()] for piece in text]

    def allowed(self, matcher, state):
        bitmask = np.full((2, matcher.lexicon.words + 3), -1, np.int32)
        matcher.fill_bitmask(state, bitmask, 1, self.eos)
        return np.flatnonzero(
            np.unpackbits(bitmask[1].view(np.uint8), bitorder="little").view(bool)
        )

    def all_answers(self, pattern):
        """The text of every answer that the masks allow."""
        matcher = matcher_of(pattern)
        pending = [(matcher.start(), b"")]
        while pending:
            state, text = pending.pop()
            allowed = self.allowed(matcher, state).tolist()
            assert allowed, "a dead end"
            for token in allowed:
                if token in self.eos:
                    yield text.decode()
                else:
                    pending.append(
                        (
                            matcher.accept(state, token, self.eos),
                            text + self.detok.token_bytes(token),
                        )
                    )

    def answers(self, pattern, count, liked=()):
        """Each answer's text and its items. In free text, `liked` tokens and EOS are likelier."""
        matcher, rng = matcher_of(pattern), random.Random(0)
        for _ in range(count):
            state, tokens = matcher.start(), []
            while state:
                allowed = self.allowed(matcher, state)
                assert len(allowed) and len(tokens) < 2000
                stray = rng.randrange(len(matcher.lexicon.pieces))
                assert (matcher.accept(state, stray, self.eos) is not None) == (stray in allowed)
                likely = [
                    token
                    for token in (*liked, *self.eos)
                    if len(allowed) > 999 and token in allowed
                ]
                tokens.append(int(rng.choice(likely if likely and rng.random() < 0.7 else allowed)))
                state = matcher.accept(state, tokens[-1], self.eos)
                assert state is not None
            text = b"".join(map(self.detok.token_bytes, tokens[:-1])).decode(errors="replace")
            yield text, [ids[0] for ids in pattern.items(tokens)]

    def takes(self, pattern, pieces, prompt=()):
        """Whether the masks allow this whole answer."""
        matcher = matcher_of(pattern).after(prompt)
        state = matcher.start()
        for token in [*self.encode(pieces), *self.eos]:
            if token not in self.allowed(matcher, state):
                return False
            state = matcher.accept(state, token, self.eos)
        return True
