"""From what a request asks to the constraint that it gets."""

import asyncio
import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache, cached

from gen_plugins.errors import InputError
from gen_plugins.patterns.schema.document import MAX_REWRITE_SECONDS, OutOfTime
from gen_plugins.rows.ids import Ids, as_ids
from gen_plugins.trie.outline import outline_of
from gen_plugins.trie.trie import view_of
from gen_plugins.vllm.catalogs import choices
from gen_plugins.vllm.catalogs.patterns import Grammars, Patterns
from gen_plugins.vllm.catalogs.recipes import Constraint, Model, Recipe
from gen_plugins.vllm.catalogs.requests import TrieRequest, checked_name
from gen_plugins.vllm.catalogs.shared_files import Blob
from gen_plugins.vllm.catalogs.snapshots import Snapshot
from gen_plugins.vllm.catalogs.stops import StopCheck
from gen_plugins.vllm.catalogs.store import TrieStore
from gen_plugins.vllm.settings import DEFAULT, NONE

CHOICE_CACHE_BYTES = 256 << 20
# Up to here, work takes about a millisecond, and is done on the event loop.
FEW_IDS, _FEW_CHARACTERS = 1000, 2000

_BRIEF_SECONDS = 0.05  # Of CPU time, for the first try at a schema.

_PLAIN = Grammars({}, lambda _: False, takes_enums=True)

Result = TypeVar("Result")


class Resolver:
    """`one_machine` says that the engines can read this process's temporary files."""

    def __init__(
        self, store: TrieStore, model: Model, *, one_machine: bool, grammars: Grammars = _PLAIN
    ) -> None:
        self._store, self._one_machine = store, one_machine
        self._stops = StopCheck(model.spell)
        self._built = LRUCache[bytes, Constraint | None](CHOICE_CACHE_BYTES, _size)
        # Of the threads that ask for one list at the same time, one builds it and the rest wait.
        once = cached(self._built, key=lambda key, _: key, condition=threading.Condition())
        self._choice = once(partial(_choice, choices.ChoiceBuilder(model), one_machine))
        self._filtered = WeakValueDictionary[tuple[str, str, str, bytes], Constraint]()
        # Long work has threads of its own, so that nothing short ever waits for a thread.
        self._slow = ThreadPoolExecutor(2, "trie-build")
        self._detokenizer, self._grammars = model.detokenizer, grammars
        self._pattern_threads = ThreadPoolExecutor(4, "trie-pattern")
        # Rewriting a schema holds the GIL, so each such thread slows the event loop down. Schemas
        # that take long get one between them, and compiles, which release the GIL, have their own.
        self._compiles = ThreadPoolExecutor(4, "trie-compile")
        self._intricate = ThreadPoolExecutor(1, "trie-schema")

    def resolve(
        self, request: TrieRequest, seconds: float = MAX_REWRITE_SECONDS
    ) -> Constraint | None:
        """The request's constraint, or None if it has none of ours. A schema may take `seconds`."""
        constraint = None
        patterns = Patterns(self._detokenizer, self._grammars, self._served, self._listed)
        if request.schema is not None and request.marks is None:
            constraint = patterns.of_schema(request.schema, request, seconds)
        if constraint is None and (name := self._name(request)) is not None:
            constraint = self._served(name, request)
        elif request.choice is not None:
            constraint = self._listed(request.choice)
        if request.marks is not None:
            constraint = patterns.of_marks(request.marks, constraint)
        for part in () if constraint is None else constraint.parts or (constraint,):
            self._ready(part, request)
        return constraint

    def named(self, name: Any) -> Constraint:
        """A served trie, whole, in its current version."""
        if checked_name(name) is None:
            raise InputError("trie must be the name of a trie, not None")
        return self._served(name, TrieRequest())

    def filtered(self, served: Constraint, request: TrieRequest) -> Constraint:
        """A served trie under a request's filter, on the version that `served` holds."""
        constraint = self._served(served.name, request, served.snapshot)
        self._ready(constraint, request)
        return constraint

    def _listed(self, strings: list[str]) -> Constraint | None:
        return self._choice(choices.digest(strings), strings)

    async def resolve_async(self, request: TrieRequest) -> Constraint | None:
        """`resolve`, with any long work in a thread, so that other requests go on."""
        if request.schema is not None or request.marks is not None:
            try:
                made = await run_aside(
                    self.resolve, request, _BRIEF_SECONDS, threads=self._pattern_threads
                )
            except OutOfTime:
                made = await run_aside(self.resolve, request, threads=self._intricate)
            if made is not None and made.matcher is not None:
                # The answer will be checked here. Its grammar is compiled while the engine works.
                self._compiles.submit(made.matcher.start)
            return made
        constraint: Constraint | None = None
        if (name := self._name(request)) is not None:
            is_quick = request.listed_ids <= FEW_IDS and not request.where
            constraint = await run_aside(self._served, name, request, inline=is_quick)
        elif request.choice is not None:
            is_small = choices.has_at_most(request.choice, _FEW_CHARACTERS)
            key = await run_aside(choices.digest, request.choice, inline=is_small)
            threads = None if is_small or key in self._built else self._slow
            constraint = await run_aside(
                self._choice, key, request.choice, inline=is_small, threads=threads
            )
        if constraint is None:
            return None
        if constraint.lost_files or not self._stops.is_known(constraint, request.stops):
            is_quick = not constraint.lost_files and len(constraint.trie) <= 100 * FEW_IDS
            threads = None if is_quick else self._slow
            await run_aside(self._ready, constraint, request, threads=threads)
        self._stops.check(constraint, request.stops)
        return constraint

    def _ready(self, constraint: Constraint, request: TrieRequest) -> None:
        for file in constraint.lost_files:
            with suppress(OSError):  # An engine that has it mapped does not need the file.
                file.restore()
        self._stops.check(constraint, request.stops)

    def _name(self, request: TrieRequest) -> str | None:
        """The name of the served trie that the request gets."""
        name = request.name
        if request.choice is not None or request.has_other_constraint:
            has_marks = request.marks is not None and request.has_other_constraint
            if name not in (None, NONE) or request.is_filtered or has_marks:
                raise InputError(
                    "a trie cannot be combined with another structured output. In a JSON schema, "
                    "name it with x-trie"
                )
            return None
        wants_one = request.is_filtered or request.takes_default or request.marks is not None
        if name is None and wants_one and DEFAULT in self._store.current:
            return DEFAULT
        if name in (None, NONE) and request.is_filtered:
            raise InputError("trie_include, trie_exclude and trie_where need a trie to filter")
        return None if name == NONE else name

    def _served(
        self, name: str, request: TrieRequest, snapshot: Snapshot | None = None
    ) -> Constraint:
        snapshot = snapshot or self._store.get(name)
        recipe = self._store.recipe(name, snapshot)
        if not request.is_filtered:
            return Constraint(snapshot.trie, recipe, snapshot)
        include = None if request.include is None else as_ids(request.include, "include")
        exclude = None if request.exclude is None else as_ids(request.exclude, "exclude")
        for listed, ids in (("include", include), ("exclude", exclude)):
            if request.strict and ids is not None:
                view_of(snapshot.trie).check_known(ids, listed)
        key = name, snapshot.version, request.where, _digest(include, exclude)
        if (constraint := self._filtered.get(key)) is None:
            recipe = replace(recipe, where=request.where)
            matching = recipe.matching(snapshot.trie)
            trie = matching.filter(include=include, exclude=exclude)  # type: ignore[arg-type]
            made = Constraint(trie, recipe, snapshot, matching=matching)
            constraint = self._filtered[key] = _with_outline(made, self._one_machine)
        return constraint


def _with_outline(made: Constraint, one_machine: bool) -> Constraint:
    outline, file = Blob.of(outline_of(made.trie, made.matching), one_machine=one_machine)
    return replace(made, recipe=replace(made.recipe, outline=outline), outline=file)


def _choice(
    builder: choices.ChoiceBuilder, one_machine: bool, _key: bytes, strings: list[str]
) -> Constraint | None:
    trie = builder.build(strings)
    return None if trie is None else _with_outline(Constraint(trie, Recipe()), one_machine)


async def run_aside(
    function: Callable[..., Result],
    *args: Any,
    inline: bool = False,
    threads: Executor | None = None,
) -> Result:
    """Call it in a thread, unless it is so quick that it may run `inline`, on the event loop."""
    if inline:
        return function(*args)
    return await asyncio.get_running_loop().run_in_executor(threads, function, *args)


def _size(constraint: Constraint | None) -> int:
    """The trie is as large as its outline. A file counts for more, as it takes a descriptor."""
    if constraint is None or constraint.outline is None:
        return 8192 + (0 if constraint is None else 3 * len(constraint.recipe.outline.data))
    return (1 << 20) + 2 * constraint.outline.size


def _digest(*lists: Ids | None) -> bytes:
    digest = hashlib.sha256()
    for ids in lists:
        arrays = () if ids is None else (ids.keys,) if ids.text is None else vars(ids.text).values()
        digest.update(repr((ids is not None and ids.unsigned, list(map(len, arrays)))).encode())
        for array in arrays:
            digest.update(array.data)
    return digest.digest()
