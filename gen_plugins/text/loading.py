"""Loads a tokenizer that can encode, without transformers where `tokenizer.json` is enough."""

import os
from typing import Any

from gen_plugins.errors import FileError, InputError
from gen_plugins.text import files


def load_tokenizer(
    name_or_path: str | os.PathLike[str], revision: str | None = None
) -> tuple[Any, str | None]:
    """The tokenizer, and its EOS token where the tokenizer itself does not know it."""
    try:
        found = files.locate(name_or_path, revision)
        path = files.choose(found)
        with files.blame(path):
            if found.is_dir() and path.name != "tokenizer.json":
                return files.load_with_transformers(found), None
            from tokenizers import Tokenizer

            tokenizer = Tokenizer.from_file(str(path))
        eos = files.read_config(path.with_name(files.CONFIG)).get("eos_token")
    except (FileError, InputError) as error:
        raise InputError(f"cannot load the tokenizer {name_or_path}: {error}") from error
    eos = eos.get("content") if isinstance(eos, dict) else eos
    return tokenizer, eos if isinstance(eos, str) else None
