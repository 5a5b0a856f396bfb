"""Loads a tokenizer by name or path, without transformers where `tokenizer.json` is enough."""

import json
from pathlib import Path
from typing import Any

from gen_plugins.errors import GenPluginsError, InputError, require


def load_tokenizer(source: str) -> tuple[Any, str | None]:
    """The tokenizer, and its EOS token where the tokenizer itself does not know it."""
    from tokenizers import Tokenizer

    try:
        file = Path(source) if Path(source).is_file() else _find(source, "tokenizer.json")
        if file is None:
            transformers = require("transformers", "transformers")
            return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False), None
        tokenizer = Tokenizer.from_file(str(file))
        settings = _find(source, "tokenizer_config.json")
        eos = json.loads(settings.read_bytes()).get("eos_token") if settings else None
        eos = eos.get("content") if isinstance(eos, dict) else eos
        return tokenizer, eos if isinstance(eos, str) else None
    except GenPluginsError:
        raise
    except Exception as error:  # `tokenizers` raises the base class.
        raise InputError(f"cannot load the tokenizer {source}: {error}") from error


def _find(source: str, name: str) -> Path | None:
    path = Path(source)
    if path.exists():
        file = (path if path.is_dir() else path.parent) / name
        return file if file.is_file() else None
    if path.is_absolute() or source.startswith(".") or path.suffix == ".json":
        raise FileNotFoundError("there is no such file or folder")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(source, name))
    except EntryNotFoundError:
        return None
