from gen_plugins.rows.arrays import Array
from gen_plugins.trie._walk import Walker

class BonusTable:
    def __init__(
        self, walker: Walker, top: tuple[Array, ...], shared: tuple[Array, ...]
    ) -> None: ...
    def fill_below(self, below: Array, levels: Array, limit: int) -> None: ...
