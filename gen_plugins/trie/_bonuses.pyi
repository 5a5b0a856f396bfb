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
def of_moves(
    targets: Array,
    onward: Array,
    may_end_there: bool,
    nodes: Array,
    own: Array,
    below: Array,
    wide_own: Array,
    wide_below: Array,
    walker: Walker,
) -> Array: ...
