"""The fallback for a decoder that no table can express: its own `decode`, on a bounded window."""

import random
from collections.abc import Iterable
from itertools import product

from gen_plugins.errors import InputError
from gen_plugins.text._table import Reader, as_ids
from gen_plugins.text.source import Source, run

SHORT, LONG = 24, 96
"""A window is cut when it passes SHORT ids, if that keeps its text, and in any case past LONG."""
REWRITE_MARGIN = 32  # Characters that are held back from a decoder that can rewrite its text.


class Window:
    """Stands in for a `Table`, and calls the tokenizer's own `decode`."""

    def __init__(self, source: Source) -> None:
        self._decode = source.decode
        self._ids = frozenset(source.ids)
        self.margin = REWRITE_MARGIN if source.rewrites or self._seen_to_rewrite() else 0
        # A token is read after this one, as decoders trim the start of a text.
        words = (i for i in sorted(self._ids) if self._try([i], True).isalpha())
        self._lead = [word] if (word := next(words, None)) is not None else []
        self._lead_text = self._try(self._lead, False)

    def known(self, ids: Iterable[int]) -> list[int]:
        return [token_id for token_id in as_ids(ids) if token_id in self._ids]

    def reader(self, prompt_ids: Iterable[int], skip_special_tokens: bool) -> Reader:
        return WindowReader(self, self.known(prompt_ids), skip_special_tokens)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool) -> str:
        known = self.known(ids)
        return run(self._decode, known, skip_special_tokens) if known else ""

    def token_bytes(self, token_id: int) -> bytes:
        ids = self.known([token_id])
        lead, joined = self._lead_text, self._try(self._lead + ids, False)
        text = joined[len(lead) :] if joined.startswith(lead) else ""
        return (text or self._try(ids, False)).encode(errors="replace")

    def whole_texts(self, ids: Iterable[int]) -> list[str]:
        return [self.token_bytes(token_id).decode() for token_id in ids]

    def _seen_to_rewrite(self) -> bool:
        rng, ids = random.Random(0), sorted(self._ids)
        samples = (rng.choices(ids, k=4) for _ in range(200 if ids else 0))
        texts = ((self._try(sample[:3], False), self._try(sample, False)) for sample in samples)
        whole = ((old, new) for old, new in texts if new and "\ufffd" not in old + new)
        return any(not new.startswith(old) for old, new in whole)

    def _try(self, ids: list[int], skip_special_tokens: bool) -> str:
        try:
            return self.decode(ids, skip_special_tokens)
        except InputError:
            return ""


class WindowReader(Reader):
    """Decodes the last ids again at each step, and gives out the text past `sent`."""

    def __init__(self, window: Window, prompt_ids: list[int], skip_special_tokens: bool) -> None:
        self.window, self.skip = window, skip_special_tokens
        self.waited = 0  # Tokens in a row after which the text ended in U+FFFD.
        self.ids = tail = prompt_ids[-LONG:]
        self.text = window.decode(tail, self.skip)
        self.sent = len(self.text)
        if not _replacements(self.text):
            return
        # The tail may start or end inside a character, so look for the part that is whole.
        starts = range(4 if len(tail) < len(prompt_ids) else 1)
        for start, unfinished in product(starts, range(min(4, len(tail) + 1))):
            whole = window.decode(tail[start : len(tail) - unfinished], self.skip)
            if not _replacements(whole):
                self.ids, self.text = tail[start:], window.decode(tail[start:], self.skip)
                self.sent = max(len(whole), len(self.text) - _replacements(self.text))
                return

    def read(self, token_id: int) -> str:
        if not self.window.known([token_id]):
            return ""
        self.ids.append(token_id)
        self.text = self.window.decode(self.ids, self.skip)
        # U+FFFD at the end may be the start of a character, for three tokens at most.
        doubtful = _replacements(self.text)
        self.waited = self.waited + 1 if doubtful else 0
        held = (doubtful if self.waited <= 3 else min(doubtful, 3)) + self.window.margin
        fresh = self._send(len(self.text) - held)
        settled = not 0 < self.waited <= 3
        if settled and len(self.ids) > (SHORT if fresh and not doubtful else LONG):
            fresh += self._shorten()
        return fresh

    def flush(self) -> str:
        return self._send(len(self.text))

    def piece(self, token_id: int) -> bytes:
        return self.window.token_bytes(token_id)

    def _send(self, end: int) -> str:
        start, self.sent = self.sent, max(self.sent, end)
        return self.text[start : self.sent]

    def _shorten(self) -> str:
        """Drop ids that the text to come does not depend on. Returns text that this forces out."""
        ids, unsent = self.ids, max(len(self.text) - self.sent, 0)
        # A tail serves if it spells the unsent text and some before it, from a whole character.
        for keep in (*range(8, 12), *range(LONG // 2, LONG // 2 + 4)):
            text = self.window.decode(ids[-keep:], self.skip)
            if keep < len(ids) and text.endswith(self.text[-unsent - 1 :]) and len(text) > unsent:
                self.ids, self.text, self.sent = ids[-keep:], text, len(text) - unsent
                return ""
        if len(ids) <= LONG:
            return ""
        # The latest ids give no text. Keep those that came before them, and the last few.
        for self.ids in (ids[: LONG // 2 + 8] + ids[-8:], ids[-8:]):
            if (text := self.window.decode(self.ids, self.skip)) == self.text:
                return ""
        forced = self.flush()
        self.text, self.sent = text, len(text)
        return forced


def _replacements(text: str) -> int:
    return len(text) - len(text.rstrip("\ufffd"))
