"""What constrains one request, and how the engine's processes find the same trie."""

import hashlib
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from cachetools import TTLCache

from gen_plugins.errors import InputError, MissingFileError
from gen_plugins.rows.arrays import Ragged, starts_of
from gen_plugins.rows.ids import ItemId
from gen_plugins.serving.snapshots import Snapshot, version_of
from gen_plugins.trie.trie import Trie, assemble

# The first bytes of a recipe are its digest, so that a process that has it need not read on.
_DIGEST_BYTES = 16
_IDLE_SECONDS = 5


class Recipe(msgspec.Struct, omit_defaults=True):
    """Travels with each request, so no process depends on what another has seen before."""

    name: str = ""
    version: str = ""
    path: str = ""
    include: list[ItemId] | None = None
    exclude: list[ItemId] | None = None
    choice_tokens: bytes = b""
    choice_lengths: bytes = b""

    def pack(self) -> bytes:
        body = msgspec.msgpack.encode(self)
        return hashlib.sha256(body).digest()[:_DIGEST_BYTES] + body


@dataclass(frozen=True, eq=False)
class Constraint:
    """Goes in `extra_args` as far as the input processor. No client can send such an object."""

    name: str
    trie: Trie
    recipe: bytes
    snapshot: Snapshot | None = None  # Holding it lets a request finish on the version it began on.
    chat_template_kwargs: dict[str, Any] | None = None  # None unless the prompt is a chat.
    max_tokens: int | None = None  # What a limit that was left unset is raised to.

    def __deepcopy__(self, _: Any) -> "Constraint":
        return self

    def __repr__(self) -> str:
        return f"<trie {self.name}>"

    def limit(self, max_tokens: int | None) -> int | None:
        return max_tokens and max(max_tokens, self.max_tokens or 0)


class Tries:
    """Cooks recipes, in an engine or a worker, and keeps each result while it is in use."""

    def __init__(self) -> None:
        self._cooked = TTLCache[bytes, Trie](8192, _IDLE_SECONDS)
        self._versions = TTLCache[str, Snapshot](64, _IDLE_SECONDS)
        self._latest: dict[str, Snapshot] = {}  # So that a lull costs no new upload.
        self._lock = threading.Lock()

    def ready(self, recipe: bytes) -> Trie | None:
        with self._lock:
            trie = self._cooked.get(key := recipe[:_DIGEST_BYTES])
            if trie is not None:
                self._cooked[key] = trie
            return trie

    def get(self, recipe: bytes) -> Trie:
        if (trie := self.ready(recipe)) is None:
            trie = self._cook(msgspec.msgpack.decode(recipe[_DIGEST_BYTES:], type=Recipe))
            with self._lock:
                self._cooked[recipe[:_DIGEST_BYTES]] = trie
        return trie

    def _cook(self, recipe: Recipe) -> Trie:
        if not recipe.version:
            starts = starts_of(np.frombuffer(recipe.choice_lengths, np.int32))
            return assemble(
                Ragged(np.frombuffer(recipe.choice_tokens, np.int32), starts), None, None
            )
        with self._lock:
            snapshot = self._versions.get(recipe.version) or self._latest.get(recipe.name)
        if snapshot is None or snapshot.version != recipe.version:
            snapshot = _find(recipe)
        with self._lock:
            self._versions[recipe.version] = self._latest[recipe.name] = snapshot
        return snapshot.trie.filter(include=recipe.include, exclude=recipe.exclude)


def _find(recipe: Recipe) -> Snapshot:
    try:
        return Snapshot(recipe.version)
    except MissingFileError:  # The front end is on another machine.
        # A look at the header first, so that the wrong version is not copied for each request.
        if recipe.path and version_of(path := Path(recipe.path)) == recipe.version:
            snapshot = Snapshot.take(path)
            if snapshot.version == recipe.version:
                return snapshot
    raise InputError(f"this machine does not have version {recipe.version} of {recipe.name!r}")
