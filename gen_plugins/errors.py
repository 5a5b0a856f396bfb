"""Errors that bad input causes. Each is also the built-in type that a caller would expect."""

import importlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


class GenPluginsError(Exception):
    """The base of every error that bad input causes.

    Each such error is also the built-in type that a caller would expect, such as `ValueError`.

    Examples:
        >>> from gen_plugins import Trie
        >>> try:
        ...     Trie.from_sequences([[-1]])
        ... except GenPluginsError as error:
        ...     isinstance(error, ValueError)
        True
    """


class InputError(GenPluginsError, ValueError):
    """A wrong value, or a file with wrong contents."""


class InputTypeError(GenPluginsError, TypeError):
    """A value of the wrong type."""


class FileError(GenPluginsError, OSError):
    """A file that cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or folder that does not exist."""


class MissingExtraError(GenPluginsError, ImportError):
    """An optional dependency that is not installed."""


@contextmanager
def file_errors(action: str, path: object) -> Iterator[None]:
    """Turn an OSError into ours, as in "cannot read a.trie: Permission denied"."""
    try:
        yield
    except GenPluginsError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"cannot {action} {path}: {error.strerror or error}") from error


def parse_json(text: str | bytes, name: str) -> Any:
    """Parse a user's JSON. `name` is what the error calls it."""
    try:
        return json.loads(text)
    except (RecursionError, ValueError) as error:
        raise InputError(f"{name} is not valid JSON: {error!s:.200}") from None


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise MissingExtraError(
            f"{error.name} is not installed. Install gen-plugins with its '{extra}' extra: "
            f"pip install '.[{extra}]' in its source folder"
        ) from error
