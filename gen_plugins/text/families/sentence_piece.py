"""SentencePiece processors and their .model files."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from gen_plugins.errors import require
from gen_plugins.text.source import Source
from gen_plugins.text.vocabulary import Vocabulary


def processor_of(data: bytes) -> Any:
    """`data` is a .model file."""
    return require("sentencepiece", "sentencepiece").SentencePieceProcessor(model_proto=data)


def describe(processor: Any) -> Source:
    ids = range(processor.get_piece_size())
    return Source(partial(_decode, processor), ids, _guesses(processor, ids), hides_special=True)


def _guesses(processor: Any, ids: range) -> Iterator[Vocabulary]:
    """A processor does not say how it trims the start of a text, so offer each of the ways."""
    special = {token_id for token_id in ids if processor.is_control(token_id)}
    pieces, openers = [], []
    for token_id, token in enumerate(processor.id_to_piece(list(ids))):
        if token_id in special:
            piece = opener = token.encode()
        elif processor.is_byte(token_id):
            piece = opener = bytes.fromhex(token[3:5])
        elif processor.is_unknown(token_id):
            piece = opener = processor.decode([token_id]).encode()
        else:
            piece = token.replace("▁", " ").encode()
            opener = piece[1:] if token.startswith("▁") else piece
        pieces.append(piece)
        openers.append(opener)
    yield Vocabulary(pieces, special, openers)
    yield Vocabulary(pieces, special, openers, opens_until_text=True)
    yield Vocabulary(pieces, special)


def _decode(processor: Any, ids: list[int], skip_special_tokens: bool) -> str:
    return processor.decode(ids)
