"""The two CUDA kernels that mask. Logits arrive as integers, with -inf as `minus_infinity`.

Whatever changes with the batch, the step or the trie is listed under `do_not_specialize`, so that
it never causes a new compilation. The logits and their stride stay specialised: Triton widens the
stores only where it knows the rows to be aligned.
"""

import triton
import triton.language as tl

from gen_plugins.trie import _walk

CLOSED = tl.constexpr(_walk.CLOSED)


@triton.jit(do_not_specialize=["bitmask", "rows", "row_count", "words", "minus_infinity"])
def apply_bitmask(
    logits: tl.tensor,  # [row_count, columns]
    logit_stride: tl.tensor,
    row_count: tl.tensor,
    columns: tl.tensor,
    minus_infinity: tl.tensor,
    rows: tl.tensor,  # [entries], or None for every row
    bitmask: tl.tensor,  # int32 [row_count, words], or with BY_ENTRY [entries, words]
    words: tl.tensor,
    BY_ENTRY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program for each tile of each entry. It never reads a logit."""
    tiles = tl.cdiv(columns, TILE)
    entry = (tl.program_id(0) // tiles).to(tl.int64)
    first = (tl.program_id(0) % tiles) * TILE
    row = entry if rows is None else tl.load(rows + entry)
    if (row >= 0) & (row < row_count):
        word = first // 32 + tl.arange(0, TILE // 32)
        mask_row = entry if BY_ENTRY else row
        bits = tl.load(bitmask + mask_row * words + word, mask=word < words, other=0)
        values = logits + row * logit_stride
        banned = minus_infinity.to(logits.dtype.element_ty)
        if (tl.max((bits != 0).to(tl.int32)) == 0) & (first <= columns - TILE):
            tl.store(values + first + tl.arange(0, TILE), banned)
        else:
            place = tl.arange(0, 32)[None, :]
            column = word[:, None] * 32 + place
            is_banned = ((bits[:, None] >> place) & 1) == 0
            tl.store(values + column, banned, mask=is_banned & (column < columns))


@triton.jit
def _children(offsets: tl.tensor, inner: tl.tensor, node: tl.tensor) -> tl.tuple:
    has_any = (node >= 0) & (node < inner)
    low = tl.load(offsets + node, mask=has_any, other=0).to(tl.int64)
    return low, tl.load(offsets + node + 1, mask=has_any, other=0).to(tl.int64)


@triton.jit
def _reach(
    reach: tl.tensor,
    reach_count: tl.tensor,
    changed: tl.tensor,
    changed_reach: tl.tensor,
    changed_count: tl.tensor,
    nodes: tl.tensor,
) -> tl.tensor:
    """The reach of each node, with any filter applied. Off the trie and at a leaf, it is 0."""
    at = nodes * 0
    left = changed_count
    while left > 0:
        half = (left + 1) // 2
        at += tl.where(tl.load(changed + at + half - 1) < nodes, half, 0)
        left -= half
    is_changed = tl.load(changed + at, mask=at < changed_count, other=-2) == nodes
    stored = tl.load(reach + nodes, mask=(nodes >= 0) & (nodes < reach_count), other=0).to(tl.int64)
    return tl.where(
        is_changed, tl.load(changed_reach + at, mask=is_changed, other=0), stored & 0xFFFF
    )


@triton.jit
def _allow(
    values: tl.tensor,
    bits: tl.tensor,
    tokens: tl.tensor,
    chosen: tl.tensor,
    minus_infinity: tl.tensor,
    lift: tl.tensor,
) -> tl.tensor:
    """Set the chosen tokens' bits, or with `lift` set their logits to 0.

    Returns 1 if any of their logits is above -inf.
    """
    if lift:
        tl.store(values + tokens, 0, mask=chosen)
    else:
        ones = tl.full(tokens.shape, 1, tl.int32) << (tokens & 31).to(tl.int32)
        tl.atomic_or(bits + (tokens >> 5), ones, mask=chosen, sem="relaxed")
    seen = tl.load(values + tokens, mask=chosen, other=0)
    return tl.max((chosen & (seen.to(tl.int32) != minus_infinity)).to(tl.int32))


_VARYING = (
    "row_count minus_infinity rows bitmask words tokens token_stride token_columns lengths "
    "labels offsets inner reach reach_count changed changed_reach changed_count eos eos_count"
)


@triton.jit(do_not_specialize=_VARYING.split())
def fill_bitmask(
    logits: tl.tensor,
    logit_stride: tl.tensor,
    row_count: tl.tensor,
    columns: tl.tensor,
    minus_infinity: tl.tensor,
    rows: tl.tensor,
    bitmask: tl.tensor,  # int32 [entries, words], written here
    words: tl.tensor,
    tokens: tl.tensor,  # [entries, token_columns]
    token_stride: tl.tensor,
    token_columns: tl.tensor,
    lengths: tl.tensor,  # [entries]
    labels: tl.tensor,  # From here on, the trie's arrays.
    offsets: tl.tensor,
    inner: tl.tensor,  # How many nodes have children.
    reach: tl.tensor,
    reach_count: tl.tensor,
    changed: tl.tensor,
    changed_reach: tl.tensor,
    changed_count: tl.tensor,
    eos: tl.tensor,
    eos_count: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """One program for each entry: it walks the entry's tokens, and writes what may follow."""
    entry = tl.program_id(0).to(tl.int64)
    row = entry if rows is None else tl.load(rows + entry)
    if (row >= 0) & (row < row_count):
        lane = tl.arange(0, LANES)
        bits = bitmask + entry * words
        cleared = words * 0
        while cleared < words:
            tl.store(bits + cleared + lane, 0, mask=cleared + lane < words)
            cleared += LANES

        length = tl.load(lengths + entry)
        node = tl.where((length >= 0) & (length <= token_columns), 0, -1).to(tl.int64)
        depth = entry * 0
        while (node >= 0) & (depth < length):
            token = tl.load(tokens + entry * token_stride + depth)
            low, high = _children(offsets, inner, node)
            while high - low > LANES:  # Halve until one load covers what is left.
                middle = (low + high) // 2
                is_past = tl.load(labels + middle) > token
                low, high = tl.where(is_past, low, middle), tl.where(is_past, middle, high)
            inside = low + lane < high
            matches = inside & (tl.load(labels + low + lane, mask=inside, other=0) == token)
            node = tl.max(tl.where(matches, low + lane, -1))
            depth += 1

        left = _reach(reach, reach_count, changed, changed_reach, changed_count, node)
        ends = (left == 0) | (left == CLOSED)
        first, last = _children(offsets, inner, node)
        values = logits + row * logit_stride
        tl.debug_barrier()  # No bit is set before its word has been cleared.

        # The first pass sets the bits. A second is needed only if all that they allow is -inf.
        passes = words * 0
        alive = words * 0
        while (passes < 2) & (alive == 0):
            at = first
            while at < last:
                chosen = at + lane < last
                label = tl.load(labels + at + lane, mask=chosen, other=0)
                chosen &= (
                    _reach(reach, reach_count, changed, changed_reach, changed_count, at + lane)
                    != CLOSED
                )
                chosen &= label < columns
                alive |= _allow(values, bits, label, chosen, minus_infinity, passes == 1)
                at += LANES
            at = first * 0
            while ends & (at < eos_count):
                chosen = at + lane < eos_count
                stop = tl.load(eos + at + lane, mask=chosen, other=0)
                chosen &= stop < columns
                alive |= _allow(values, bits, stop, chosen, minus_infinity, passes == 1)
                at += LANES
            passes += 1
