"""Loads a tokenizer that can encode, from a name, a folder or any file that `Detokenizer` takes."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from gen_plugins.errors import FileError, InputError
from gen_plugins.text import auto, files
from gen_plugins.text.families import ranks
from gen_plugins.text.file_tokenizers import Ranks, SentencePieces


class Loaded(NamedTuple):
    tokenizer: Any
    eos_token: str | None = None  # Where the tokenizer itself does not know it.
    cannot_encode: Exception | None = None
    twin: Any = None  # With it, `cannot_encode` holds only where the two encode differently.
    is_bare_file: bool = False  # No configuration says how it is meant to be used.


def load_tokenizer(name_or_path: str | os.PathLike[str], revision: str | None = None) -> Loaded:
    try:
        found, name = files.locate(name_or_path, revision), os.path.expanduser(name_or_path)
        if not found.is_dir() and _stands_for_its_folder(found):
            found, name = found.parent, str(found.parent)
        path = files.choose(found)
        with files.blame(path):
            own = auto.load(name, revision, found, path) if found.is_dir() else auto.Found(None)
            if own.tokenizer is not None:
                return Loaded(own.tokenizer)
            config = files.read_config(path.with_name(files.CONFIG))
            eos = config.get("eos_token")
            eos = eos.get("content") if isinstance(eos, dict) else eos
            eos = eos if isinstance(eos, str) else None
            is_bare = not (found.is_dir() and auto.is_configured(found))
            twin = own.twin and _from_json(json.dumps(own.twin))
            return Loaded(_from_file(path, config, eos), eos, own.cannot_encode, twin, is_bare)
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
            return _from_json(files.read_text(path))
        case document:
            vocabulary = ranks.from_tekken_json(document)
            merged = range(len(vocabulary.special), len(vocabulary.pieces))
            return Ranks(vocabulary, merged, "</s>", document["config"]["pattern"])


def _from_json(text: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_str(text)
