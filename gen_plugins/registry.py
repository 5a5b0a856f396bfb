"""Our two entry-point groups. An entry is imported only when it is asked for by name."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from typing import Any

from gen_plugins.errors import InputError, InputTypeError

TRIES = "gen_plugins.tries"
FORMATS = "gen_plugins.catalog_formats"


def entries(group: str) -> dict[str, EntryPoint]:
    """The installed entries by name. Of two with one name, a built-in wins, and then the first."""
    found: dict[str, EntryPoint] = {}
    folders = tuple((path, os.stat(path).st_mtime_ns) for path in sys.path if os.path.exists(path))
    for entry in _scan(group, folders):
        if entry.name not in found or is_built_in(entry):
            found[entry.name] = entry
    return dict(sorted(found.items()))


@lru_cache(maxsize=2)
def _scan(group: str, folders: object) -> EntryPoints:
    """A scan opens every installed package, so it is kept until an install changes `folders`."""
    return entry_points(group=group)


def is_built_in(entry: EntryPoint) -> bool:
    return entry.value.startswith("gen_plugins.")


def load(group: str, name: str) -> Any:
    """The function that an entry names."""
    found = entries(group)
    if name not in found:
        known = ", ".join(found) or "none"
        raise InputError(f"{group} has no entry {name!r:.60}. Installed: {known}")
    with blaming(group, name):
        function = found[name].load()
    if not callable(function):
        raise InputTypeError(f"the {group} entry {name!r} is {function!r:.60}, not a function")
    return function


@contextmanager
def blaming(group: str, name: str) -> Iterator[None]:
    """Name the entry in whatever its code raises."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(
            f"the {group} entry {name!r} failed: {type(error).__name__}: {error}"
        ) from error
