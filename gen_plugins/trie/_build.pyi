from gen_plugins.rows.arrays import Array

def split_level(
    tokens: Array,
    starts: Array,
    width: int,
    depth: int,
    keys: Array,
    spare: Array,
    bounds: Array,
    first_node: int,
    item_nodes: Array,
    ended_rows: Array,
    labels: Array,
    counts: Array,
    ends: Array,
    next_bounds: Array,
) -> int: ...
def end_level(
    keys: Array, bounds: Array, first_node: int, item_nodes: Array, ended_rows: Array
) -> None: ...
def distances_to_ends(offsets: Array, ends: Array) -> Array: ...
