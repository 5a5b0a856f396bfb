from gen_plugins.rows.arrays import Array
from gen_plugins.trie._walk import Walker

def apply_bitmask(logits: Array, bitmask: Array, rows: Array, minus_infinity: int) -> None: ...
def mask_rows(
    logits: Array,
    walker: Walker,
    tokens: Array,
    lengths: Array,
    eos: Array,
    rows: Array,
    minus_infinity: int,
) -> int: ...
