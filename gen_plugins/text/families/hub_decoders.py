"""Works out a table from the `decoder` of a `tokenizers` tokenizer."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from gen_plugins.errors import InputError
from gen_plugins.text.limits import MAX_TOKEN_BYTES
from gen_plugins.text.vocabulary import Vocabulary

Step = dict[str, Any]

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 and onwards.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = dict.fromkeys(_UNPRINTABLE, 65535) | {
    256 + place: byte for place, byte in enumerate(_UNPRINTABLE)
}
_LETTER_OF = {byte: 256 + place for place, byte in enumerate(_UNPRINTABLE)}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CLEAN_UP = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"]

_SPACES = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
_FALLBACK: list[Step] = [_SPACES, {"type": "ByteFallback"}, {"type": "Fuse"}]
USUAL_DECODERS: list[list[Step]] = [
    [{"type": "ByteLevel"}],
    [*_FALLBACK, {"type": "Strip", "content": " ", "start": 1, "stop": 0}],
    _FALLBACK,
    [{"type": "Metaspace", "replacement": "▁"}],
    [{"type": "WordPiece", "prefix": "##", "cleanup": True}],
]


def flatten(decoder: Step | None) -> list[Step]:
    """A decoder's steps, in order."""
    if decoder is None:
        return [{"type": "Spaces"}]
    if decoder["type"] == "Sequence":
        return [step for part in decoder["decoders"] for step in flatten(part)]
    return [decoder]


def rewrites(steps: list[Step]) -> bool:
    """Whether a replacement sees the joined text, and so can span tokens."""
    kinds = [step["type"] for step in steps]
    joins = [i for i, kind in enumerate(kinds) if kind in ("Fuse", "ByteLevel", "ByteFallback")]
    return bool(joins) and bool({"Replace", "WordPiece", "CTC"}.intersection(kinds[joins[0] :]))


def guess(
    steps: list[Step], tokens: list[str], special: Collection[int], literal: Collection[int]
) -> Iterator[Vocabulary]:
    """The vocabulary of a decoder that acts on each token alone, and nothing for any other.

    Such a decoder edits tokens, makes bytes of them, joins them, and may drop a first character.
    `literal` tokens are not in the byte-level alphabet.
    """
    steps, first = list(steps), tokens
    while steps and (edited := _edit(steps[0], tokens, first)):
        tokens, first = edited
        del steps[0]

    kind = steps.pop(0)["type"] if steps and steps[0]["type"].startswith("Byte") else ""
    pieces = _to_bytes(kind, tokens, literal)
    openers = None if first is tokens else _to_bytes(kind, first, literal)

    joined = kind == "ByteLevel" or (steps[:1] and steps[0]["type"] == "Fuse")
    match [step for step in steps if step["type"] != "Fuse"]:
        case [] | [{"type": "Strip", "start": 0, "stop": 0}]:
            yield Vocabulary(pieces, special, openers)
        case [{"type": "Strip", "start": 1, "stop": 0, "content": str(mark)}] if (
            joined and mark.isascii() and openers is None
        ):
            prefix = mark.encode()
            yield Vocabulary(pieces, special, [piece.removeprefix(prefix) for piece in pieces])


def _edit(step: Step, tokens: list[str], first: list[str]) -> tuple[list[str], list[str]] | None:
    """Apply a step to each token, both inside a text and as its first. None if it cannot be."""
    match step:
        case {"type": "Replace", "pattern": {"String": str(old)}, "content": str(new)} if old:
            if len(new) * max(token.count(old) for token in tokens) > MAX_TOKEN_BYTES:
                raise InputError(f"its decoder makes a token of over {MAX_TOKEN_BYTES:,} bytes")
            edited = [token.replace(old, new) for token in tokens]
            return edited, edited if first is tokens else [t.replace(old, new) for t in first]
        case {"type": "Metaspace", "replacement": str(mark)}:
            edited = [token.replace(mark, " ") for token in tokens]
            if step.get("prepend_scheme") == "never" and first is tokens:
                return edited, edited
            return edited, [token.replace(mark, "") for token in first]
        case {"type": "WordPiece", "prefix": str(prefix), "cleanup": cleanup}:
            edited = [t[len(prefix) :] if t.startswith(prefix) else t and " " + t for t in tokens]
            if cleanup:
                return list(map(_clean_up, edited)), list(map(_clean_up, first))
            return edited, first
        case {"type": "Spaces"}:
            return [token and " " + token for token in tokens], first
    return None


def _clean_up(token: str) -> str:
    for spaced in _CLEAN_UP:
        if spaced in token:
            token = token.replace(spaced, spaced.strip())
    return token


def _to_bytes(kind: str, tokens: list[str], literal: Collection[int]) -> list[bytes]:
    if kind == "ByteLevel":
        return [t.encode() if i in literal else from_alphabet(t) for i, t in enumerate(tokens)]
    if kind == "ByteFallback":
        return [bytes.fromhex(t[3:5]) if _BYTE_TOKEN.fullmatch(t) else t.encode() for t in tokens]
    return [token.encode() for token in tokens]


def to_alphabet(piece: bytes) -> str:
    return piece.decode("latin-1").translate(_LETTER_OF)


def from_alphabet(token: str) -> bytes:
    try:
        return token.translate(_BYTE_OF).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode()
