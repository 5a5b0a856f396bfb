from gen_plugins.rows.arrays import Array

def column_ranges(matrix: Array) -> Array: ...
def pack(matrix: Array, lows: Array, shifts: Array, keys: Array) -> None: ...
def split_packed_level(
    keys: Array,
    shift: int,
    bits: int,
    low: int,
    bounds: Array,
    labels: Array,
    counts: Array,
    next_bounds: Array,
) -> int: ...
