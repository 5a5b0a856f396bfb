"""The trie that one request is held to."""

from dataclasses import dataclass
from typing import Any

from gen_plugins.patterns.matcher import Matcher
from gen_plugins.serving.recipes import Recipe
from gen_plugins.serving.shared_files import SharedFile
from gen_plugins.serving.snapshots import Snapshot
from gen_plugins.trie.trie import Trie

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
