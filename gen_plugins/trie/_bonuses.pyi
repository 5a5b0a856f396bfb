from gen_plugins.rows.arrays import Array
from gen_plugins.trie._walk import Walker

def fill_below(
    walker: Walker,
    nodes: Array | None,
    levels: Array,
    limit: int,
    own: Array,
    below: Array,
    wide_own: Array,
    wide_below: Array,
) -> None: ...

class BonusTable:
    def __init__(
        self,
        walker: Walker,
        nodes: Array,
        own: Array,
        below: Array,
        wide_own: Array,
        wide_below: Array,
    ) -> None: ...
