"""How a request's bonuses are checked, and how they reach the process that searches."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from gen_plugins.beam.per_prompt import each_once, one_for_each
from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array
from gen_plugins.trie.bonuses import Bonuses, Booster, Layer
from gen_plugins.trie.trie import view_of
from gen_plugins.vllm.catalogs import shared_files
from gen_plugins.vllm.catalogs.recipes import MAX_INLINE_BYTES, Constraint, Recipe, RecipeBook
from gen_plugins.vllm.catalogs.shared_files import SharedFile

MAX_BOOSTS = 100_000  # Ids, for one prompt.
MOST_SENT_BYTES = 64 << 20
# The fields of a `Layer`, with the narrow type last, so that all are aligned.
_TYPES = {"own": "<f8", "below": "<f8", "nodes": "<i4"}
# The arrays that searches are using. Prompts that get the same ones share them on a device too.
_in_use = WeakValueDictionary[tuple[str, str], Array]()


class PackedLayer(NamedTuple):
    """A layer of bonuses, as it travels with a request."""

    name: str  # Made from its contents. Without `data`, it is that of a shared file.
    lengths: tuple[int, ...]  # Of each array.
    data: bytes | None

    def unpacked(self) -> Layer:
        data = shared_files.mapped(self.name) if self.data is None else self.data
        arrays, at = {}, 0
        for (field, kind), length in zip(_TYPES.items(), self.lengths, strict=True):
            array = np.frombuffer(data, kind, length, at)
            arrays[field], at = _in_use.setdefault((self.name, field), array), at + array.nbytes
        return Layer(**arrays)


class Packed(NamedTuple):
    """`Bonuses`, as they travel."""

    top: PackedLayer
    shared: PackedLayer
    attribute: str  # If given, the other process works the shared layer out for itself, once.

    def unpacked(self, recipes: RecipeBook, recipe: Recipe, limit: int | None) -> Bonuses:
        own = (
            Booster(self.attribute).on(recipes.matching(recipe), limit) if self.attribute else None
        )
        return Bonuses(self.top.unpacked(), own.shared if own else self.shared.unpacked())


class Boost(Booster):
    """A request's `boost`, with the files in which it travels. Hold it until its searches end."""

    def __init__(self, given: Any) -> None:
        super().__init__(given)
        # By the id of a layer that the booster holds.
        self._packed: dict[int, tuple[PackedLayer, SharedFile | None]] = {}

    def packed(
        self, bonuses: Bonuses, constraint: Constraint, *, one_machine: bool
    ) -> Packed | None:
        """None if they are too large to send. With `one_machine`, workers can read our files."""
        is_known = view_of(constraint.trie).wide is view_of(constraint.matching or constraint.trie)
        attribute = (self.attribute or "") if is_known else ""
        layers = Bonuses(bonuses.top) if attribute else bonuses
        if sum(array.nbytes for layer in layers for array in layer) > MOST_SENT_BYTES:
            return None
        for layer in layers:
            if id(layer) not in self._packed:
                self._packed[id(layer)] = _pack(layer, one_machine)
        return Packed(
            self._packed[id(layers.top)][0], self._packed[id(layers.shared)][0], attribute
        )


def _pack(layer: Layer, one_machine: bool) -> tuple[PackedLayer, SharedFile | None]:
    arrays = [np.ascontiguousarray(getattr(layer, field), kind) for field, kind in _TYPES.items()]
    data, file, lengths = b"".join(array.data for array in arrays), None, tuple(map(len, arrays))
    name = f"{hashlib.sha256(data).hexdigest()[:32]}-{len(layer.nodes)}-{len(layer.own)}.bonuses"
    if one_machine and len(data) > MAX_INLINE_BYTES:
        with suppress(OSError):  # With no room for a file, each request carries it.
            file = SharedFile.keep(name, lambda draft: draft.write_bytes(data))
    return PackedLayer(name, lengths, None if file else data), file


def checked_boosts(boost: Any, constraints: Sequence[Constraint], *, strict: bool) -> list[Boost]:
    """One for each prompt's constraint. With `strict`, their ids must be in the served trie."""
    each = one_for_each("boosts", boost, len(constraints))

    def checked(name: str, own: Any) -> Boost:
        if isinstance(own, Mapping) and len(own) > MAX_BOOSTS:
            raise InputError(f"{name} has {len(own):,} ids, and the limit is {MAX_BOOSTS:,}")
        made = Boost(own)
        if strict and (snapshot := constraints[0].snapshot) is not None:
            view_of(snapshot.trie).check_known(made.ids, name)
        return made

    return each_once(checked, [("boost", own) for own in each])
