"""Loads a tokenizer that can encode, from a name, a folder or any file that `Detokenizer` takes."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from gen_plugins.errors import FileError, InputError, require
from gen_plugins.text import files
from gen_plugins.text.families import ranks, sentence_piece, splits
from gen_plugins.text.families.hub_decoders import to_alphabet
from gen_plugins.text.vocabulary import Vocabulary


class Loaded(NamedTuple):
    tokenizer: Any
    eos_token: str | None = None  # From the configuration, for a tokenizer that does not know it.
    is_file: bool = False  # No class of transformers has adjusted it.


def load_tokenizer(name_or_path: str | os.PathLike[str], revision: str | None = None) -> Loaded:
    try:
        found, name = files.locate(name_or_path, revision), os.path.expanduser(name_or_path)
        if not found.is_dir() and _stands_for_its_folder(found):
            found, name = found.parent, str(found.parent)
        path = files.choose(found)
        with files.blame(path):
            own = files.auto_tokenizer(name, revision, found, path) if found.is_dir() else None
            if own is not None:
                return Loaded(own)
            config = files.read_config(path.with_name(files.CONFIG))
            eos = config.get("eos_token")
            eos = eos.get("content") if isinstance(eos, dict) else eos
            eos = eos if isinstance(eos, str) else None
            return Loaded(_from_file(path, config, eos), eos, is_file=True)
    except (FileError, InputError) as error:
        raise InputError(f"cannot load the tokenizer {name_or_path}: {error}") from error


def _stands_for_its_folder(file: Path) -> bool:
    """The configuration beside a model's own file can change how it splits and numbers."""
    if file.name == files.JSON:
        return files.is_configured(file.parent)
    is_usual = file.name in ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
    is_usual |= file.suffix == ".spm"
    return is_usual and files.is_configured(file.parent) and files.is_sentence_piece(file)


def _from_file(path: Path, config: dict[str, Any], eos: str | None) -> Any:
    match files.read(path):
        case bytes(data):
            return SentencePieces(data)
        case str(text):
            listed = ranks.listed(text)
            return Ranks(ranks.from_rank_file(listed, config), list(listed), eos)
        case {"model": _}:
            from tokenizers import Tokenizer

            return Tokenizer.from_str(files.read_text(path))
        case document:
            vocabulary = ranks.from_tekken_json(document)
            merged = range(len(vocabulary.special), len(vocabulary.pieces))
            return Ranks(vocabulary, merged, "</s>", document["config"]["pattern"])


class SentencePieces:
    """A SentencePiece model, with the few methods of transformers that a trie needs."""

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
    """The same for a rank file. Tokens are spelled as in the tokenizer.json of the same model.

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
