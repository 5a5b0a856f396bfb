"""How a request's bonuses are checked, and how they reach the process that searches."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gen_plugins.beam.per_prompt import each_once, one_for_each
from gen_plugins.errors import InputError
from gen_plugins.rows.ids import as_ids
from gen_plugins.serving import shared_files
from gen_plugins.serving.constraint import Constraint
from gen_plugins.serving.limits import MAX_BOOSTS
from gen_plugins.serving.recipes import MAX_INLINE_BYTES, Recipe, RecipeBook
from gen_plugins.serving.shared_files import SharedFile
from gen_plugins.trie.bonuses import Bonuses, bonuses_of
from gen_plugins.trie.trie import view_of

MOST_SENT_BYTES = 64 << 20
# The fields of `Bonuses`, with the narrow type last, so that all are aligned.
_TYPES = dict.fromkeys(("own", "below", "wide_own", "wide_below"), "<f8") | {"nodes": "<i4"}


class Packed(NamedTuple):
    """Bonuses as they travel with a request."""

    name: str  # Made from their contents. Without `data`, it is that of a shared file.
    lengths: tuple[int, ...]  # Of each array.
    data: bytes | None
    attribute: str  # If given, the other process works the wide arrays out for itself, once.

    def unpacked(self, recipes: RecipeBook, recipe: Recipe, limit: int | None) -> Bonuses:
        data = shared_files.mapped(self.name) if self.data is None else self.data
        arrays, at = {}, 0
        for (field, kind), length in zip(_TYPES.items(), self.lengths, strict=True):
            arrays[field] = np.frombuffer(data, kind, length, at)
            at += arrays[field].nbytes
        if self.attribute and (wide := bonuses_of(recipes.matching(recipe), self.attribute, limit)):
            arrays |= {"wide_own": wide.wide_own, "wide_below": wide.wide_below}
        return Bonuses(**arrays)


class Boosted(NamedTuple):
    """A boost, worked out for one trie."""

    bonuses: Bonuses | None = None
    packed: Packed | None = None  # None too if the bonuses are too large to send.
    file: SharedFile | None = None  # It must be held until the search is done.


class Boost:
    """A request's `boost`. It is worked out and packed once for all prompts that share a trie."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self._made: dict[tuple[Constraint, int], Boosted] = {}

    def on(self, constraint: Constraint, limit: int | None, *, one_machine: bool) -> Boosted:
        """`limit` is the search's, and `one_machine` says whether workers can read our files."""
        longest = constraint.trie.max_length
        if (key := (constraint, min(limit or longest, longest))) not in self._made:
            bonuses = bonuses_of(constraint.trie, self._given, limit)
            self._made[key] = (
                self._packed(bonuses, constraint, one_machine) if bonuses else Boosted()
            )
        return self._made[key]

    def _packed(self, bonuses: Bonuses, constraint: Constraint, one_machine: bool) -> Boosted:
        is_shared = isinstance(self._given, str) and view_of(constraint.trie).wide is view_of(
            constraint.matching or constraint.trie
        )
        sent = Bonuses(*bonuses[:3]) if is_shared else bonuses
        if sum(array.nbytes for array in sent) > MOST_SENT_BYTES:
            return Boosted(bonuses)
        arrays = [
            np.ascontiguousarray(getattr(sent, field), kind) for field, kind in _TYPES.items()
        ]
        data, file = b"".join(array.data for array in arrays), None
        name = f"{hashlib.sha256(data).hexdigest()[:32]}.bonuses"
        if one_machine and len(data) > MAX_INLINE_BYTES:
            with suppress(OSError):  # With no room for a file, each request carries them.
                file = SharedFile.keep(name, lambda draft: draft.write_bytes(data))
        lengths, attribute = tuple(map(len, arrays)), self._given if is_shared else ""
        return Boosted(bonuses, Packed(name, lengths, None if file else data, attribute), file)


def checked_boosts(boost: Any, constraints: Sequence[Constraint], *, strict: bool) -> list[Boost]:
    """One for each prompt's constraint. With `strict`, their ids must be in the served trie."""
    each = one_for_each("boosts", boost, len(constraints))

    def checked(name: str, own: Any) -> Boost:
        if isinstance(own, Mapping):
            if len(own) > MAX_BOOSTS:
                raise InputError(f"{name} has {len(own):,} ids, and the limit is {MAX_BOOSTS:,}")
            if strict and (snapshot := constraints[0].snapshot) is not None:
                view_of(snapshot.trie).check_known(as_ids(list(own), name), name)
        return Boost(own)

    return each_once(checked, [("boost", own) for own in each])
