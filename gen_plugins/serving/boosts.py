"""How a request's bonuses are checked, and how they reach the process that searches."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gen_plugins.beam.per_prompt import one_for_each
from gen_plugins.errors import InputError
from gen_plugins.rows.ids import as_ids
from gen_plugins.serving.constraint import Constraint
from gen_plugins.serving.limits import MAX_BOOSTS
from gen_plugins.serving.recipes import Recipe, RecipeBook
from gen_plugins.trie.bonuses import Bonuses, bonuses_of
from gen_plugins.trie.trie import view_of

MOST_SENT_BYTES = 64 << 20
_TYPES = (np.int32, *[np.float64] * 4)


class Packed(NamedTuple):
    arrays: list[bytes]
    attribute: str  # If given, the other process works the wide arrays out for itself, once.

    def unpacked(self, recipes: RecipeBook, recipe: Recipe, limit: int | None) -> Bonuses:
        bonuses = Bonuses(*map(np.frombuffer, self.arrays, _TYPES))
        wide = (
            bonuses_of(recipes.matching(recipe), self.attribute, limit) if self.attribute else None
        )
        if wide is None:
            return bonuses
        return bonuses._replace(wide_own=wide.wide_own, wide_below=wide.wide_below)


def packed(bonuses: Bonuses, boost: Any, constraint: Constraint) -> Packed | None:
    """None if they are too large to send."""
    is_shared = isinstance(boost, str) and view_of(constraint.trie).wide is view_of(
        constraint.matching or constraint.trie
    )
    arrays = bonuses[:3] if is_shared else bonuses
    if sum(array.nbytes for array in arrays) > MOST_SENT_BYTES:
        return None
    return Packed([array.tobytes() for array in arrays], boost if is_shared else "")


def checked_boosts(boost: Any, constraints: Sequence[Constraint], *, strict: bool) -> Sequence[Any]:
    """One for each prompt's constraint. With `strict`, their ids must be in the served trie."""
    each = one_for_each("boosts", boost, len(constraints))
    for own in {id(own): own for own in each if isinstance(own, Mapping)}.values():
        if len(own) > MAX_BOOSTS:
            raise InputError(f"boost has {len(own):,} ids, and the limit is {MAX_BOOSTS:,}")
        if strict and (snapshot := constraints[0].snapshot) is not None:
            view_of(snapshot.trie).check_known(as_ids(list(own), "boost"), "boost")
    return each
