"""The tries that a server offers by name, each kept current with its file."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from gen_plugins import registry
from gen_plugins.errors import GenPluginsError, InputError
from gen_plugins.serving.snapshots import Snapshot
from gen_plugins.trie.installed import named_trie
from gen_plugins.trie.trie import Trie
from gen_plugins.vllm.frontend import metrics
from gen_plugins.vllm.settings import DEFAULT, NAME, NONE, Settings

logger = logging.getLogger("vllm.gen_plugins")

_catalogs: weakref.WeakSet["Catalog"] = weakref.WeakSet()


class Catalog:
    def __init__(self, settings: Settings) -> None:
        self.current: dict[str, Snapshot] = {}
        self.paths: dict[str, Path] = {}
        self._broken: dict[str, str] = {}
        self._read: dict[str, object] = {}  # The state of each file when it was last read,
        self._seen: dict[str, object] = {}  # and when it was last looked at.
        self._check: Callable[[Trie], None] = lambda _: None
        self._interval = settings.reload_interval
        for name, path in settings.tries.items():
            self._add(name, Path(path))
        for name in registry.entries(registry.TRIES).keys() - settings.tries.keys():
            try:
                if name == NONE or not NAME.fullmatch(name):
                    raise InputError(f"the {registry.TRIES} entry {name!r} has a reserved name")
                self._add(name, named_trie(name))
            except GenPluginsError as error:
                self._skip(name, error)
        self._required = {DEFAULT, *settings.tries}
        _catalogs.add(self)

    def start(self, check: Callable[[Trie], None]) -> None:
        """Hold every trie, now and later, to `check`, and begin to watch the files."""
        self._check = check
        for name, snapshot in list(self.current.items()):
            try:
                check(snapshot.trie)
            except GenPluginsError as error:
                cause = InputError(f"{self.paths.get(name, name)}: {error}")
                if name in self._required:
                    raise cause from None
                self._skip(name, cause)
            else:
                self._announce(name)
        if self.paths and self._interval:
            arguments = weakref.ref(self), self._interval
            threading.Thread(target=_watch, args=arguments, name="trie-reload", daemon=True).start()

    def get(self, name: str) -> Snapshot:
        if name in self._broken:
            raise InputError(f"the trie {name!r} is not served: {self._broken[name]}")
        if name not in self.current:
            hint = (
                "" if NAME.fullmatch(name) and "." not in name else " (give a name, never a path)"
            )
            known = ", ".join(sorted(self.current)) or "there are none"
            raise InputError(f"unknown trie {name!r:.80}{hint}. Known tries: {known}")
        return self.current[name]

    def poll(self) -> None:
        """Reload each file that has changed, once it has stood still since the last call."""
        for name, path in self.paths.items():
            state, before = _state(path), self._seen.get(name)
            self._seen[name] = state
            if state == before and state != self._read[name]:
                self._read[name] = state
                self._reload(name, path)

    def _reload(self, name: str, path: Path) -> None:
        try:
            snapshot = Snapshot.take(path)
            self._check(snapshot.trie)
        except Exception as error:  # Whatever went wrong, the old trie goes on serving.
            logger.error("The trie %r keeps its old version, as the new one fails: %s", name, error)
            metrics.RELOADS.labels(name, "failed").inc()
        else:
            self.current[name] = snapshot
            self._announce(name)
            metrics.RELOADS.labels(name, "ok").inc()

    def _add(self, name: str, source: Trie | Path) -> None:
        if isinstance(source, Path):
            self.paths[name], self._read[name] = source.absolute(), _state(source)
        self.current[name] = Snapshot.take(source)

    def _skip(self, name: str, error: GenPluginsError) -> None:
        if name == DEFAULT:  # Requests would go unconstrained.
            raise error
        logger.warning("The trie %r is skipped: %s", name, error)
        self._broken[name] = str(error)
        self.current.pop(name, None)
        self.paths.pop(name, None)

    def _announce(self, name: str) -> None:
        snapshot = self.current[name]
        logger.info("Serving %r, version %s: %r", name, snapshot.version, snapshot.trie)


def _state(path: Path) -> object:
    try:
        found = path.stat()
    except OSError:
        return "missing"
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _watch(reference: weakref.ref[Catalog], interval: float) -> None:
    while (catalog := reference()) is not None:
        catalog.poll()
        del catalog
        time.sleep(interval)


def _forget_in_child() -> None:
    """A forked engine would otherwise hold the first version for as long as it runs."""
    for catalog in _catalogs:
        vars(catalog).pop("current", None)  # Not emptied: any use must fail, not go unconstrained.


os.register_at_fork(after_in_child=_forget_in_child)
