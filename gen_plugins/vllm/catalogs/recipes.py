"""The trie that one request is held to: the model it must fit, and how it reaches the workers."""

import hashlib
import threading
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cachetools import TTLCache

from gen_plugins.errors import InputError, MissingFileError
from gen_plugins.patterns.matcher import Matcher
from gen_plugins.text import Detokenizer
from gen_plugins.trie.fit import check_model, check_tokenizer
from gen_plugins.trie.outline import from_outline
from gen_plugins.trie.trie import Trie
from gen_plugins.trie.where import from_json
from gen_plugins.vllm.catalogs.shared_files import Blob, SharedFile
from gen_plugins.vllm.catalogs.snapshots import Snapshot, version_of

_IDLE_SECONDS = 5


class Model(NamedTuple):
    """What a trie must fit."""

    tokenizer: Any
    backend: Any  # Its `tokenizers.Tokenizer`, if it has one.
    detokenizer: Detokenizer | None
    eos_token_ids: tuple[int, ...]
    vocab_size: int

    def check(self, trie: Trie) -> None:
        check_tokenizer(trie, self.tokenizer)
        check_model(trie, self.eos_token_ids, self.vocab_size)

    def spell(self, token: int, hides_special_tokens: bool) -> bytes:
        if self.detokenizer is None:
            return self.tokenizer.decode([token], skip_special_tokens=hides_special_tokens).encode()
        decode = partial(self.detokenizer.decode, [token])
        if hides_special_tokens and decode() and not decode(skip_special_tokens=True):
            return b""
        return self.detokenizer.token_bytes(token)


@dataclass(frozen=True)
class Recipe:
    """Travels with each request, so no process depends on what another has seen before."""

    # The served trie. A choice has none.
    name: str = ""
    version: str = ""
    path: str = ""
    served_since: int = 0  # In nanoseconds. Versions are checksums, so only this orders them.
    where: str = ""  # As JSON. Each process works it out for itself, once.
    outline: Blob = field(default_factory=Blob)  # The arrays that lists of ids or a choice made.

    def served(self) -> "Recipe":
        """The recipe of the served trie alone, without the request's filter."""
        is_filtered = self.outline.digest or self.where
        return replace(self, where="", outline=Blob()) if is_filtered else self

    def matching(self, served: Trie) -> Trie:
        """The items that its `where` keeps."""
        return served.filter(where=from_json(self.where)) if self.where else served

    @property
    def key(self) -> str:
        """The same for recipes that make the same trie."""
        where = self.where and hashlib.sha256(self.where.encode()).hexdigest()
        return f"{self.version} {where} {self.outline.digest}"


CHOICE = "(choice)"  # The name of a trie that was made from a request's own strings.


@dataclass(frozen=True, eq=False)
class Constraint:
    """Holding it lets a request finish on the version that it began on."""

    trie: Trie
    recipe: Recipe
    snapshot: Snapshot | None = None  # The served trie, if it is no choice.
    outline: SharedFile | None = None
    matching: Trie | None = None  # What the `where` of a filter keeps, before its lists.
    # A pattern has a constraint for each of its tries. The fields above are those of one of them.
    matcher: Matcher | None = None
    parts: tuple["Constraint", ...] = ()

    def __deepcopy__(self, _: Any) -> "Constraint":
        return self

    def __repr__(self) -> str:
        return f"<trie {self.name}>"

    @property
    def name(self) -> str:
        return self.recipe.name or CHOICE

    @property
    def lost_files(self) -> list[SharedFile]:
        files = self.outline, self.snapshot.file if self.snapshot else None
        return [file for file in files if file is not None and file.is_lost]


class RecipeBook:
    """Makes the trie of a recipe, and keeps it while it is in use."""

    def __init__(self) -> None:
        self._made = TTLCache[str, Trie](8192, _IDLE_SECONDS)
        self._versions = TTLCache[str, Snapshot](64, _IDLE_SECONDS)
        # The newest version of each name, with its `served_since`. It is kept while no request uses
        # it, so that the next request need not upload it to the device again.
        self._latest: dict[str, tuple[Snapshot, int]] = {}
        self._lock = threading.Lock()

    def is_quick(self, recipe: Recipe) -> bool:
        """False if `get` has a served trie to find first, and perhaps to copy or to filter."""
        if recipe.where:
            with self._lock:
                return recipe.key in self._made
        return not recipe.version or self._known(recipe) is not None

    def get(self, recipe: Recipe) -> Trie:
        with self._lock:
            trie = self._made.get(recipe.key)
        if trie is None:
            matching = self.matching(recipe) if recipe.version else None
            trie = from_outline(recipe.outline.read(), matching)
        with self._lock:
            self._made[recipe.key] = trie
        return trie

    def _known(self, recipe: Recipe) -> Snapshot | None:
        with self._lock:
            latest = self._latest.get(recipe.name, (None,))[0]
            snapshot = self._versions.get(recipe.version) or latest
        return snapshot if snapshot and snapshot.version == recipe.version else None

    def matching(self, recipe: Recipe) -> Trie:
        """The served trie after the recipe's `where`, with its items and their attributes."""
        snapshot = self._known(recipe) or _find(recipe)
        with self._lock:
            self._versions[recipe.version] = snapshot
            if recipe.served_since >= self._latest.get(recipe.name, (None, 0))[1]:
                self._latest[recipe.name] = snapshot, recipe.served_since
        return recipe.matching(snapshot.trie)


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
