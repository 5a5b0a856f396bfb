"""Finds a tokenizer's file, tells its format by its contents, and reads it."""

import codecs
import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from gen_plugins.errors import (
    FileError,
    InputError,
    InputTypeError,
    MissingExtraError,
    MissingFileError,
    file_errors,
    require,
)
from gen_plugins.text.families import hub, ranks, sentence_piece
from gen_plugins.text.limits import MAX_FILE_BYTES
from gen_plugins.text.source import Source, is_failure
from gen_plugins.text.vocabulary import Vocabulary

JSON, CONFIG, MODEL_CONFIG = "tokenizer.json", "tokenizer_config.json", "config.json"
# In a folder, the first of these that exists is the tokenizer.
PREFERRED = [JSON, "tekken.json", "*.tiktoken", "tiktoken.model", "*.model", "tokenizer.model.v*"]
_FOR_TRANSFORMERS = [MODEL_CONFIG, "vocab.*", "merges.txt", "*_tokens*.json", "*.spm"]


def locate(name_or_path: str | os.PathLike[str], revision: str | None) -> Path:
    """A file or folder on this machine, downloaded first if it is a name on the Hub."""
    if not isinstance(name_or_path, str | os.PathLike):
        raise InputTypeError(f"expected a name or a path, not {type(name_or_path).__name__}")
    name = os.fspath(name_or_path)
    if revision is not None and not isinstance(revision, str):
        raise InputTypeError(f"revision must be a string, not {revision!r:.60}")
    if os.path.exists(path := os.path.expanduser(name)):
        return Path(path)
    is_name = isinstance(name_or_path, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)
    if not is_name or name.endswith((".json", ".model", ".tiktoken")):
        raise MissingFileError(f"cannot read {name}: no such file or folder")

    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        patterns = [CONFIG, *PREFERRED, *_FOR_TRANSFORMERS]
        return Path(str(snapshot_download(name, revision=revision, allow_patterns=patterns)))
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        with suppress(Exception):  # Offline, a cache that lacks some of the files is refused whole.
            cached = try_to_load_from_cache(name, JSON, revision=revision)
            if isinstance(cached, str):
                return Path(cached).parent
        raise MissingFileError(
            f"{name} is not a file or folder, and the Hub did not give it: {error}"
        ) from error


def choose(path: Path) -> Path:
    """The file to read. A folder stays a folder if only transformers can make sense of it."""
    if not path.is_dir():
        return path
    with file_errors("read", path):
        file = next((file for name in PREFERRED for file in sorted(path.glob(name))), None)
    if file is None and not (path / CONFIG).exists() and not any(path.glob("vocab.*")):
        raise MissingFileError(f"{path} has no tokenizer: looked for {', '.join(PREFERRED)}")
    return file or path


@contextmanager
def blame(path: Path) -> Iterator[None]:
    """Whatever a parser or a library makes of a broken file becomes an error that names it."""
    try:
        yield
    except (FileError, MissingExtraError, MemoryError):
        raise
    except BaseException as error:
        if not is_failure(error):
            raise
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else str(error)
        if isinstance(error, TypeError | AttributeError):
            cause = f"a field has the wrong type ({error})"
        raise InputError(f"{path} is not a usable tokenizer: {cause}") from error


def read(path: Path) -> bytes | str | dict[str, Any]:
    """A SentencePiece model, the text of a rank file, or a tokenizer.json or tekken.json."""
    if _is_protobuf(data := _read(path)):
        return data
    text = _as_text(data)
    if text.startswith("version https://git-lfs"):
        raise InputError("it is a Git LFS pointer. Run `git lfs pull` to get the file")
    if path.suffix != ".json" and not text.lstrip().startswith(("{", "[")):
        return text
    if {"model", "config"} & (document := _parse(text)).keys():
        return document
    raise InputError("it is JSON, but neither a tokenizer.json nor a tekken.json. Try its folder")


def read_text(path: Path) -> str:
    return _as_text(_read(path))


def describe(path: Path) -> Source | Vocabulary:
    match read(path):
        case bytes(data):
            return sentence_piece.describe(sentence_piece.processor_of(data))
        case str(text):
            return ranks.from_rank_file(ranks.listed(text), read_config(path.with_name(CONFIG)))
        case document:
            parse = hub.from_json if "model" in document else ranks.from_tekken_json
            return parse(document)


def is_sentence_piece(path: Path) -> bool:
    with file_errors("read", path), path.open("rb") as file:
        return _is_protobuf(file.read(256))


def _read(path: Path) -> bytes:
    with file_errors("read", path), path.open("rb") as file:
        if os.fstat(file.fileno()).st_size <= MAX_FILE_BYTES:
            data = bytearray()  # A pipe or a device has no size, so count as it comes.
            while len(data) <= MAX_FILE_BYTES and (block := file.read(1 << 20)):
                data += block
            if len(data) <= MAX_FILE_BYTES:
                return bytes(data)
    raise FileError(f"cannot read {path}: a tokenizer file is at most {MAX_FILE_BYTES:,} bytes")


def _is_protobuf(data: bytes) -> bool:
    """A SentencePiece model opens with its first piece, whose score has the tag 0x15."""
    return data.startswith(b"\n") and b"\x15" in data[:256]


def _as_text(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"it is neither a SentencePiece model nor UTF-8 text (see byte {error.start})"
        ) from None


def _parse(text: str) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"it is not valid JSON ({error})") from None
    if not isinstance(document, dict):
        raise InputError("it is not a JSON object")
    return document


def read_config(path: Path) -> dict[str, Any]:
    with blame(path):
        return _parse(read_text(path)) if path.exists() else {}


def is_configured(folder: Path) -> bool:
    return (folder / CONFIG).exists() or (folder / MODEL_CONFIG).exists()


def auto_tokenizer(name_or_folder: str, revision: str | None, folder: Path, file: Path) -> Any:
    """AutoTokenizer's tokenizer, or None if the folder's `file` is to be read as it is."""
    if not file.is_dir() and not is_configured(folder):
        return None
    try:
        auto = require("transformers", "transformers").AutoTokenizer
        return auto.from_pretrained(name_or_folder, revision=revision, trust_remote_code=False)
    except Exception as error:  # It passes on whatever its parsers raise.
        if file.is_dir() or is_sentence_piece(file):  # A class may renumber the pieces.
            raise
        if file.name == JSON:
            _warn_once(
                f"{name_or_folder} is read from its tokenizer.json, and the model's class may "
                f"split text differently. AutoTokenizer could not be used: {error!s:.300}"
            )
        return None


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
