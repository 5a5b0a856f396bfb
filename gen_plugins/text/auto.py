"""A name or a folder stands for what transformers' AutoTokenizer makes of it."""

import warnings
from functools import cache
from pathlib import Path
from typing import Any

from gen_plugins.errors import require
from gen_plugins.text import files


def is_configured(folder: Path) -> bool:
    return (folder / files.CONFIG).exists() or (folder / files.MODEL_CONFIG).exists()


def load(name_or_folder: str, revision: str | None, folder: Path, file: Path) -> Any:
    """AutoTokenizer's tokenizer, or None if the folder's `file` is to be read as it is."""
    if not file.is_dir() and not is_configured(folder):
        return None
    try:
        auto = require("transformers", "transformers").AutoTokenizer
        return auto.from_pretrained(name_or_folder, revision=revision, trust_remote_code=False)
    except Exception as error:  # It passes on whatever its parsers raise.
        if file.is_dir() or files.is_sentence_piece(file):  # A class may renumber the pieces.
            raise
        if file.name == files.JSON:
            _warn_once(
                f"{name_or_folder} is read from its tokenizer.json, and the model's class may "
                f"split text differently. AutoTokenizer could not be used: {error!s:.300}"
            )
        return None


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
