"""Loads a tokenizer that can encode, from a name, a folder or any file that `Detokenizer` takes."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from gen_plugins.errors import FileError, InputError
from gen_plugins.text import auto, files
from gen_plugins.text.families import ranks
from gen_plugins.text.file_tokenizers import Ranks, SentencePieces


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
            own = auto.load(name, revision, found, path) if found.is_dir() else None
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
        return auto.is_configured(file.parent)
    is_usual = file.name in ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
    is_usual |= file.suffix == ".spm"
    return is_usual and auto.is_configured(file.parent) and files.is_sentence_piece(file)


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
