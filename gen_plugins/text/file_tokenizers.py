"""SentencePiece models and rank files, with the few methods of transformers that a trie needs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from gen_plugins.errors import InputError, require
from gen_plugins.text.families import sentence_piece, splits
from gen_plugins.text.families.hub_decoders import to_alphabet
from gen_plugins.text.vocabulary import Vocabulary


class SentencePieces:
    def __init__(self, data: bytes) -> None:
        self._model = sentence_piece.processor_of(data)
        self.unk_token_id = self._model.unk_id()
        self.eos_token_id = self._model.eos_id() if self._model.eos_id() >= 0 else None

    def __len__(self) -> int:
        return self._model.get_piece_size()

    def convert_ids_to_tokens(self, ids: list[int]) -> list[str]:
        return self._model.id_to_piece(ids)

    def convert_tokens_to_ids(self, tokens: list[str]) -> list[int]:
        return self._model.piece_to_id(tokens)

    def encode(self, text: str, **_: Any) -> list[int]:
        return self._model.encode(text)


class Ranks:
    """Tokens are spelled as in the tokenizer.json of the same model.

    `merged` are the ids that merges make. All others are added tokens.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        merged: Sequence[int],
        eos: str | None,
        split: str | None = None,
    ) -> None:
        self._ranks = {vocabulary.pieces[token]: token for token in merged}
        others = sorted(set(range(len(vocabulary.pieces))).difference(merged))
        self._added = {vocabulary.pieces[t].decode(): t for t in others if vocabulary.pieces[t]}
        self._names = {token: to_alphabet(piece) for piece, token in self._ranks.items()}
        self._names |= {token: name for name, token in self._added.items()}
        self._ids = {name: token for token, name in self._names.items()}
        self._split = split or splits.BY_SIZE.get(len(merged))
        self._as_text = split is not None  # Tekken never reads a special token in a text.
        self.eos_token_id = self._added.get(eos or "")

    def __len__(self) -> int:
        return max(self._names) + 1

    def convert_ids_to_tokens(self, ids: list[int]) -> list[str | None]:
        return list(map(self._names.get, ids))

    def convert_tokens_to_ids(self, tokens: list[str]) -> list[int | None]:
        return list(map(self._ids.get, tokens))

    def encode(self, text: str, **_: Any) -> list[int]:
        """A file that is not known is tried with each known way to cut words."""
        if lacking := set(text.encode()) & self._lacking:
            raise InputError(f"it has no token for byte {min(lacking)} of {text!r:.80}")
        first, *others = (way.encode(text, allowed_special="all") for way in self._encodings)
        if any(ids != first for ids in others):
            raise InputError(
                f"a rank file does not say how to cut words, and for {text!r:.80} that matters. "
                "Give the model's folder, or in Python its tokenizer"
            )
        return first

    @cached_property
    def _lacking(self) -> set[int]:
        return {byte for byte in range(256) if bytes([byte]) not in self._ranks}

    @cached_property
    def _encodings(self) -> list[Any]:
        make, added = require("tiktoken", "tiktoken").Encoding, {} if self._as_text else self._added
        return [
            make("", pat_str=split, mergeable_ranks=self._ranks, special_tokens=added)
            for split in ([self._split] if self._split else dict.fromkeys(splits.BY_SIZE.values()))
        ]
