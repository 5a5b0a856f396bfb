"""Identifies the tokenizer that a trie was built with."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import xxhash

from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array, distinct
from gen_plugins.text.families.hub_decoders import from_alphabet

# Spelled for every trie, so that two with no token in common can still be compared.
_SAMPLE = range(0, 32_000, 499)
_DIFFERENT = "the two tries were built for different tokenizers"


class Fingerprint(NamedTuple):
    digest: str  # A hash of how the tokenizer spells `tokens`.
    tokens: Array  # [distinct tokens of the catalog], sorted
    # JSON with the spelling of `tokens` and of a sample, by id. Files of release 0.1 lack it.
    spellings: bytes = b""
    special: tuple[int, ...] = ()  # The ids of its special and added tokens. Empty if not known.

    @staticmethod
    def of(
        tokens: Array, spell: Callable[[int], str | None], special: Iterable[int] = ()
    ) -> "Fingerprint":
        digest = _digest(spelled := [spell(token) for token in tokens.tolist()])
        table = {token: spell(token) for token in _SAMPLE}
        table.update(zip(tokens.tolist(), spelled, strict=True))
        spellings = json.dumps(table, separators=(",", ":")).encode()
        return Fingerprint(digest, tokens, spellings, tuple(sorted(set(special))))

    def fits(self, spell: Callable[[int], str | None]) -> bool:
        forms = map(_forms, map(spell, self.tokens.tolist()))
        return any(_digest(spelled) == self.digest for spelled in zip(*forms, strict=True))

    def table(self) -> dict[int, str]:
        try:
            listed = json.loads(self.spellings or b"{}").items()
            return {int(token): text for token, text in listed if isinstance(text, str)}
        except (AttributeError, RecursionError, ValueError):
            raise InputError("the trie's record of its tokenizer is damaged") from None


def _digest(spelled: Sequence[str | None]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(spelled).encode())


def _forms(name: str | None) -> tuple[str | None, ...]:
    """The spellings of a token that a trie file may hold.

    Besides its name, an older file may have its text, if Mistral's own tokenizer built it. There,
    part of a character is U+FFFD under transformers, and the printed bytes under vLLM.
    """
    if name is None:
        return None, None, None
    text = (piece := from_alphabet(name)).decode(errors="replace")
    return name, text, str(piece) if "\ufffd" in text else text


def merged(
    *fingerprints: Fingerprint | None, spell: Callable[[int], str | None] | None = None
) -> Fingerprint | None:
    """The fingerprint of two merged tries. `spell` is their tokenizer's, if it is at hand."""
    if not (known := [each for each in fingerprints if each is not None]):
        return None
    if spell is None:
        tables = [each.table() for each in known]
        pairs = [(tables[0].get(token, text), text) for token, text in tables[-1].items()]
        if any(one not in _forms(other) and other not in _forms(one) for one, other in pairs):
            raise InputError(_DIFFERENT)
        spell = (tables[0] | tables[-1]).get
        is_alike = all(one == other for one, other in pairs)
        if not is_alike or any(None in map(spell, each.tokens.tolist()) for each in known):
            if len({(each.digest, each.tokens.tobytes()) for each in known}) == 1:
                return known[0]
            raise InputError(
                "a trie from an earlier release does not say enough of its tokenizer to be "
                "compared with another. Give merge the tokenizer"
            )
    if not all(each.fits(spell) for each in known):
        raise InputError(_DIFFERENT)
    special = (token for each in known for token in each.special)
    return Fingerprint.of(distinct(*(each.tokens for each in known)), spell, special)
