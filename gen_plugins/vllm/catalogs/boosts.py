"""A request's `boost`, and how its bonuses reach the worker that searches.

The front end turns a boost into `Bonuses`, which are two layers of numbers on a trie's nodes. The
top layer is small, and is the prompt's own. The shared layer can be large, and is the same for
prompts that differ only in `exclude`. Each layer travels as a `Blob`, so a large one is written
once for all prompts. An attribute's shared layer does not travel at all: the worker has the
attribute too, and works the layer out for itself.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from cachetools import LRUCache

from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array
from gen_plugins.rows.packed import pack, unpack
from gen_plugins.trie.bonuses import Bonuses, Booster, Layer
from gen_plugins.trie.trie import view_of
from gen_plugins.vllm.catalogs.recipes import Constraint, Recipe, RecipeBook
from gen_plugins.vllm.catalogs.shared_files import Blob, SharedFile

MAX_BOOSTS = 100_000  # Ids, for one prompt.
MOST_SENT_BYTES = 64 << 20  # A search with larger bonuses runs as steps, in the front end.
# The arrays that searches are using, by their blob's digest and their field. A device's cache of
# uploads goes by identity, so searches that were sent the same layer must get the same arrays.
_in_use = WeakValueDictionary[tuple[str, int], Array]()


class SentBonuses(NamedTuple):
    """`Bonuses`, as they travel."""

    top: Blob
    shared: Blob
    attribute: str  # If given, `shared` is an empty layer, and the worker makes it from this.

    def received(self, recipes: RecipeBook, recipe: Recipe, limit: int | None) -> Bonuses:
        """Rebuild them for the trie of `recipe`, and a search of at most `limit` new tokens."""
        made = (
            Booster(self.attribute).on(recipes.matching(recipe), limit) if self.attribute else None
        )
        return Bonuses(_layer(self.top), made.shared if made else _layer(self.shared))


def _layer(blob: Blob) -> Layer:
    fields = enumerate(unpack(blob.read()))
    return Layer(*(_in_use.setdefault((blob.digest, field), array) for field, array in fields))


class ServedBoost(Booster):
    """A checked `boost`, which can also pack its bonuses. Prompts with the same boost share one."""

    def __init__(self, given: Any) -> None:
        if isinstance(given, Mapping) and len(given) > MAX_BOOSTS:
            raise InputError(f"boost has {len(given):,} ids, and the limit is {MAX_BOOSTS:,}")
        super().__init__(given)
        # The last few layers that were packed, by their id. Each entry holds its layer, so that
        # no other layer can take that id.
        self._packed = LRUCache[int, tuple[Layer, Blob, SharedFile | None]](4)

    def packed(
        self, bonuses: Bonuses, constraint: Constraint, *, one_machine: bool
    ) -> tuple[SentBonuses | None, list[SharedFile | None]]:
        """The bonuses to send, or None if they are too large, and the files to hold meanwhile.

        Args:
            one_machine: Whether the workers can read this process's temporary files.
        """
        # The worker has the attributes of the items that `where` keeps. `include` or a long
        # `exclude` makes a trie with other arrays, for which the shared layer must be sent.
        after_where = view_of(constraint.matching or constraint.trie)
        attribute = (view_of(constraint.trie).wide is after_where and self.attribute) or ""
        layers = Bonuses(bonuses.top) if attribute else bonuses
        if sum(array.nbytes for layer in layers for array in layer) > MOST_SENT_BYTES:
            return None, []
        blobs, files = [], []
        for layer in layers:
            if id(layer) not in self._packed:
                self._packed[id(layer)] = layer, *Blob.of(pack(layer), one_machine=one_machine)
            _, blob, file = self._packed[id(layer)]
            blobs.append(blob)
            files.append(file)
        return SentBonuses(blobs[0], blobs[1], attribute), files
