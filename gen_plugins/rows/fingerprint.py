"""Identifies the tokenizer that a trie was built with."""

import json
from collections.abc import Callable
from typing import NamedTuple

import xxhash

from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array, distinct

# Spelled for every trie, so that two with no token in common can still be compared.
_SAMPLE = range(0, 32_000, 499)
_DIFFERENT = "the two tries were built for different tokenizers"


class Fingerprint(NamedTuple):
    digest: str  # Of how it spells `tokens`.
    tokens: Array
    # As JSON, the spelling of `tokens` and of a sample, by id. Files of release 0.1 lack it.
    spellings: bytes = b""

    @staticmethod
    def of(tokens: Array, spell: Callable[[int], str | None]) -> "Fingerprint":
        spelled = [spell(token) for token in tokens.tolist()]
        digest = xxhash.xxh3_128_hexdigest(json.dumps(spelled).encode())
        table = {token: spell(token) for token in _SAMPLE} | dict(
            zip(tokens.tolist(), spelled, strict=True)
        )
        return Fingerprint(digest, tokens, json.dumps(table, separators=(",", ":")).encode())

    def table(self) -> dict[int, str]:
        try:
            listed = json.loads(self.spellings or b"{}").items()
            return {int(token): text for token, text in listed if isinstance(text, str)}
        except (AttributeError, RecursionError, ValueError):
            raise InputError("the trie's record of its tokenizer is damaged") from None


def merged(
    *fingerprints: Fingerprint | None, spell: Callable[[int], str | None] | None = None
) -> Fingerprint | None:
    """One that stands for both. `spell` is the tokenizer itself, if it is at hand."""
    if not (known := [each for each in fingerprints if each is not None]):
        return None
    if spell is None:
        tables = [each.table() for each in known]
        if any(tables[0].get(token, text) != text for token, text in tables[-1].items()):
            raise InputError(_DIFFERENT)
        spell = (tables[0] | tables[-1]).get
        if not all(None not in map(spell, each.tokens.tolist()) for each in known):
            if len({(each.digest, each.tokens.tobytes()) for each in known}) == 1:
                return known[0]
            raise InputError(
                "a trie from release 0.1 does not say enough of its tokenizer to be compared with "
                "another. Give merge the tokenizer"
            )
    if any(Fingerprint.of(each.tokens, spell).digest != each.digest for each in known):
        raise InputError(_DIFFERENT)
    return Fingerprint.of(distinct(*(each.tokens for each in known)), spell)
