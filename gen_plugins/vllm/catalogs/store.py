"""The tries that a server offers by name, each kept current with its file."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gen_plugins import registry
from gen_plugins.errors import GenPluginsError, InputError
from gen_plugins.trie.facts import schema_of
from gen_plugins.trie.installed import named_trie
from gen_plugins.trie.trie import Trie
from gen_plugins.vllm.catalogs.recipes import Recipe
from gen_plugins.vllm.catalogs.snapshots import Snapshot
from gen_plugins.vllm.settings import DEFAULT, NAME, NONE

LONGEST_RETRY_SECONDS = 60

_stores: weakref.WeakSet["TrieStore"] = weakref.WeakSet()


class Observer:
    """A server overrides these to log and count in its own way."""

    logger = logging.getLogger("gen_plugins.vllm.catalogs")

    def reloaded(self, name: str, result: str) -> None:
        """`result` is "ok" or "failed"."""

    def pending(self, name: str, seconds: float) -> None:
        """How long the file has differed from what is served, or 0."""


@dataclass
class _Watched:
    path: Path
    served: object  # The state of the file when the served version was read,
    tried: object  # when it was last read,
    seen: object = None  # and when it was last looked at.
    differs_since: float | None = None
    retry_at: float | None = None
    retry_after: float = 0


class TrieStore:
    def __init__(self, paths: Mapping[str, str], observer: Observer | None = None) -> None:
        """Loads the files, and the tries that installed packages supply."""
        self.current: dict[str, Snapshot] = {}
        self._watched: dict[str, _Watched] = {}
        self._broken: dict[str, str] = {}
        self._check: Callable[[Trie], None] = lambda _: None
        self._observer = observer or Observer()
        for name, path in paths.items():
            self._add(name, Path(path))
        for name in registry.entries(registry.TRIES).keys() - paths.keys():
            try:
                if name == NONE or not NAME.fullmatch(name):
                    raise InputError(f"the {registry.TRIES} entry {name!r} has a reserved name")
                self._add(name, named_trie(name))
            except GenPluginsError as error:
                self._skip(name, error)
        self._required = {DEFAULT, *paths}
        _stores.add(self)

    def start(self, check: Callable[[Trie], None], reload_interval: float) -> None:
        """Hold every trie, now and later, to `check`, and begin to watch the files."""
        self._check = check
        for name, snapshot in list(self.current.items()):
            try:
                check(snapshot.trie)
            except GenPluginsError as error:
                cause = InputError(f"{self._path_of(name) or name}: {error}")
                if name in self._required:
                    raise cause from None
                self._skip(name, cause)
            else:
                self._announce(name)
        if self._watched and reload_interval:
            arguments = weakref.ref(self), reload_interval
            threading.Thread(target=_watch, args=arguments, name="trie-reload", daemon=True).start()

    def get(self, name: str) -> Snapshot:
        if name in self._broken:
            raise InputError(f"the trie {name!r} is not served: {self._broken[name]}")
        if name not in self.current:
            is_name = NAME.fullmatch(name) and "." not in name
            hint = "" if is_name else " (give a name, never a path)"
            known = ", ".join(sorted(self.current)) or "there are none"
            raise InputError(f"unknown trie {name!r:.80}{hint}. Known tries: {known}")
        return self.current[name]

    def recipe(self, name: str, snapshot: Snapshot | None = None) -> Recipe:
        """The recipe of the trie as it is served now, or of a snapshot that `get` has given."""
        snapshot = snapshot or self.current[name]
        return Recipe(name, snapshot.version, self._path_of(name), snapshot.opened_at)

    def _path_of(self, name: str) -> str:
        return str(self._watched[name].path) if name in self._watched else ""

    def poll(self, now: float) -> None:
        """Reload each file that has changed, once it has stood still since the last call."""
        for name, file in self._watched.items():
            if self.current[name].file.is_lost:
                with suppress(OSError):
                    self.current[name].file.restore()
            state, before = _state(file.path), file.seen
            file.seen = state
            if state != file.served and file.differs_since is None:
                file.differs_since = now
            is_due = file.retry_at is not None and now >= file.retry_at
            if state == before and (state != file.tried or is_due):
                self._reload(name, file, now)
            since = file.differs_since
            self._observer.pending(name, 0 if since is None else now - since)

    def _reload(self, name: str, file: _Watched, now: float) -> None:
        file.retry_after *= file.seen == file.tried
        file.tried, file.retry_at = file.seen, None
        try:
            snapshot = Snapshot.take(file.path)
            self._check(snapshot.trie)
        except Exception as error:  # Whatever went wrong, the old trie goes on serving.
            if isinstance(error, OSError | MemoryError):  # Unlike a damaged file, these may pass.
                file.retry_after = min(max(2 * file.retry_after, 1), LONGEST_RETRY_SECONDS)
                file.retry_at = now + file.retry_after
            self._observer.logger.error(
                "The trie %r keeps its old version, as the new one fails: %s", name, error
            )
            self._observer.reloaded(name, "failed")
        else:
            self._warn_of_changes(name, snapshot.trie)
            self.current[name], file.served, file.differs_since = snapshot, file.seen, None
            self._announce(name)
            self._observer.reloaded(name, "ok")

    def _warn_of_changes(self, name: str, new: Trie) -> None:
        """Warn of changes that break a client: of the ids' type, or of an attribute."""
        before, after = schema_of(self.current[name].trie), schema_of(new)
        warn = self._observer.logger.warning
        if (was := before["id_type"]) != (now := after["id_type"]):
            advice = "Build it with --id-type to hold them"
            warn("The ids of the trie %r change from %s to %s. %s", name, was, now, advice)
        for key, was in before["attributes"].items():
            if (now := after["attributes"].get(key, "nothing")) != was:
                warn("The attribute %r of the trie %r changes from %s to %s", key, name, was, now)

    def _add(self, name: str, source: Trie | Path) -> None:
        if isinstance(source, Path):
            self._watched[name] = _Watched(source.absolute(), state := _state(source), state)
        self.current[name] = Snapshot.take(source)

    def _skip(self, name: str, error: GenPluginsError) -> None:
        if name == DEFAULT:  # Requests would go unconstrained.
            raise error
        self._observer.logger.warning("The trie %r is skipped: %s", name, error)
        self._broken[name] = str(error)
        self.current.pop(name, None)
        self._watched.pop(name, None)

    def _announce(self, name: str) -> None:
        served = self.current[name]
        self._observer.logger.info("Serving %r, version %s: %r", name, served.version, served.trie)


def _state(path: Path) -> object:
    try:
        found = path.stat()
    except OSError:
        return "missing"
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _watch(reference: weakref.ref[TrieStore], interval: float) -> None:
    while (store := reference()) is not None:
        store.poll(time.monotonic())
        del store
        time.sleep(interval)


def _forget_in_child() -> None:
    """A forked engine would otherwise hold the first version for as long as it runs."""
    for store in _stores:
        vars(store).pop("current", None)  # Not emptied: any use must fail, not go unconstrained.


os.register_at_fork(after_in_child=_forget_in_child)
