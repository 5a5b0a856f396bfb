"""A request's `boost`, and how its bonuses reach the worker that searches.

The front end turns a boost into `Bonuses`, which are two layers of numbers on a trie's nodes. The
top layer is small, and is the prompt's own. The shared layer can be large, and is the same for
prompts that differ only in `exclude`. Each layer travels as a `Blob`, so a large one is written
once for all prompts. If the boost names an attribute, the worker works the shared layer out from
its own copy of that, unless `include` or a long `exclude` has changed the trie.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from cachetools import LRUCache

from gen_plugins.errors import InputError
from gen_plugins.rows.arrays import Array
from gen_plugins.rows.packed import pack, unpack
from gen_plugins.trie.bonuses import Bonuses, BonusLayer, Booster
from gen_plugins.trie.trie import view_of
from gen_plugins.vllm.catalogs.recipes import Constraint, Recipe, RecipeBook
from gen_plugins.vllm.catalogs.shared_files import Blob, SharedFile

MAX_BOOSTS = 100_000  # Ids, for one prompt.
MOST_SENT_BYTES = 64 << 20  # A search with larger bonuses runs as steps, in the front end.
# The worker's unpacked arrays, by their blob's digest and their place in the layer. A device caches
# uploads by object identity, so reusing an array avoids a second upload.
_in_use = WeakValueDictionary[tuple[str, int], Array]()


class SentBonuses(NamedTuple):
    """`Bonuses`, as they travel."""

    top: Blob
    shared: Blob
    attribute: str  # The worker makes the shared layer from this. "" if `shared` holds it.

    def received(self, recipes: RecipeBook, recipe: Recipe, limit: int | None) -> Bonuses:
        """Rebuild them for the trie of `recipe`, and a search of at most `limit` new tokens."""
        booster = Booster(self.attribute) if self.attribute else None
        made = booster and booster.on(recipes.matching(recipe), limit)
        return Bonuses(_layer(self.top), made.shared if made else _layer(self.shared))


def _layer(blob: Blob) -> BonusLayer:
    fields = enumerate(unpack(blob.read()))
    return BonusLayer(*(_in_use.setdefault((blob.digest, field), array) for field, array in fields))


class ServedBoost(Booster):
    """A checked `boost`, which can also pack its bonuses. Prompts with the same boost share one."""

    def __init__(self, given: Any) -> None:
        if isinstance(given, Mapping) and len(given) > MAX_BOOSTS:
            raise InputError(f"boost has {len(given):,} ids, and the limit is {MAX_BOOSTS:,}")
        super().__init__(given)
        # The last few layers that were packed, by `id(layer)`. Each entry keeps its layer alive, so
        # that Python cannot give that address to another.
        self._packed = LRUCache[int, tuple[BonusLayer, Blob, SharedFile | None]](4)

    def packed(
        self, bonuses: Bonuses, constraint: Constraint, *, one_machine: bool
    ) -> tuple[SentBonuses | None, list[SharedFile | None]]:
        """The bonuses to send, or None if they are too large, and the files that hold them.

        The caller must keep the files until the search ends, since an unused file is deleted.

        Args:
            one_machine: Whether the workers can read this process's temporary files.
        """
        # The worker has the attributes of the items that `where` keeps. `include` or a long
        # `exclude` makes a trie with other arrays, for which the shared layer must be sent.
        after_where = view_of(constraint.matching or constraint.trie)
        worker_can_rebuild = view_of(constraint.trie).wide is after_where
        attribute = self.attribute if self.attribute and worker_can_rebuild else ""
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
