"""The CUDA kernels that walk a trie: two that mask, and one that scores a search's moves.

A mask's logits arrive as integers, with -inf as `minus_infinity`.

Whatever changes with the batch, the step or the trie is listed under `do_not_specialize`, so that
it never causes a new compilation. A mask's logits and stride stay specialised: Triton widens the
stores only where it knows the rows to be aligned.
"""

import triton
import triton.language as tl

from gen_plugins.trie import _walk

CLOSED = tl.constexpr(_walk.CLOSED)
INFINITY = tl.constexpr(float("inf"))
FLOOR = tl.constexpr(-1e30)  # Stands in for -inf, as in the host's ranker.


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
def _lower_bound(values: tl.tensor, count: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """How many of the sorted `values` are below each of `wanted`."""
    at = wanted * 0
    while count > 0:
        half = (count + 1) // 2
        at += tl.where(tl.load(values + at + half - 1) < wanted, half, 0)
        count -= half
    return at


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
    at = _lower_bound(changed, changed_count, nodes)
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


@triton.jit
def _add_exponentials(largest: tl.tensor, total: tl.tensor, values: tl.tensor) -> tl.tuple:
    """One step of a log-sum-exp. `total` is the sum of exp(value - `largest`), and keeps a NaN."""
    larger = tl.maximum(largest, tl.max(values))
    return larger, total * tl.exp(largest - larger) + tl.sum(tl.exp(values - larger))


@triton.jit
def _places(
    values: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    column_count: tl.tensor,
    beam: tl.tensor,
    rules: tl.tensor,
    places: tl.tensor,
) -> tl.tuple:
    """The logit, the child and its reach at some of a beam's places. An end has child -1."""
    ends = tl.load(beam + 6)
    is_child = (places >= ends) & (places < ends + tl.load(beam + 7))
    children = tl.where(is_child, tl.load(beam + 5) + places - ends, -1)
    labels = tl.load(rules).to(tl.pointer_type(tl.int32))
    tokens = tl.load(labels + children, mask=is_child, other=0).to(tl.int64)
    tokens += tl.load(rules + 6 + places, mask=places < ends, other=0)
    stored = tl.load(rules + 1).to(tl.pointer_type(tl.int16))
    reach = tl.load(stored + children, mask=is_child & (children < tl.load(rules + 4)), other=0)
    reach = tl.where(is_child | (places < ends), reach.to(tl.int32) & 0xFFFF, CLOSED)
    # Only an open move is sure to have a column.
    at = tl.where(column_count > 0, _lower_bound(columns, column_count, tokens), tokens)
    logits = tl.load(values + at, mask=(reach != CLOSED) & (at < width), other=0)
    return logits.to(tl.float32), children, reach


_ALL_VARY = (
    "logits logit_stride width totals has_totals columns column_count beams prompts prompt_stride "
    "scores keys has_keys"
)


@triton.jit(do_not_specialize=_ALL_VARY.split())
def score_moves(
    logits: tl.tensor,  # [rows, width]
    logit_stride: tl.tensor,
    width: tl.tensor,
    totals: tl.tensor,  # float32 [rows], to subtract. Without them, the rows are summed here.
    has_totals: tl.tensor,
    columns: tl.tensor,  # int64 [column_count]: the tokens of `logits`, unless the count is 0.
    column_count: tl.tensor,
    # int64 [programs, 9]: a beam's row of logits, prompt, first place, tokens left and float64
    # log-probability, and then its column of `Ranker.layout`.
    beams: tl.tensor,
    # int64 [prompts, prompt_stride]: the addresses of the tokens, the reach, and the bonuses at and
    # below each node; the lengths of the second and the last of those; and the tokens that end.
    prompts: tl.tensor,
    prompt_stride: tl.tensor,
    scores: tl.tensor,  # float64 [places], written here: each move's log-probability.
    keys: tl.tensor,  # float32 [places], written here: what it is ranked by. -inf if it is closed.
    has_keys: tl.tensor,
    TILE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program for each beam. It uses no atomics, so tensor-parallel ranks get the same bits."""
    beam = beams + 9 * tl.program_id(0).to(tl.int64)
    row, rules = tl.load(beam), prompts + tl.load(beam + 1) * prompt_stride
    values, count = logits + row * logit_stride, tl.load(beam + 6) + tl.load(beam + 7)
    lane, lowest = tl.arange(0, LANES), tl.full((), FLOOR, tl.float32)

    if has_totals:
        total = tl.load(totals + row)
    else:
        largest, weight, at = lowest, lowest * 0, row * 0
        while at < width:
            column = at + tl.arange(0, TILE)
            tile = tl.load(values + column, mask=column < width, other=0).to(tl.float32)
            tile = tl.where(column < width, tile, -INFINITY)
            largest, weight = _add_exponentials(largest, weight, tile)
            at += TILE
        total = largest + tl.log(weight)

    # The host takes a softmax over the allowed tokens itself, unless it gets only some of them.
    is_over_allowed = (has_keys != 0) & (tl.load(beam + 8) != 0)
    peak, at = tl.full((), FLOOR, tl.float64), row * 0
    floor, mass = peak, peak * 0
    while is_over_allowed & (at < count):
        own, _, reach = _places(values, width, columns, column_count, beam, rules, at + lane)
        wide = (own - total).to(tl.float64)
        wide = tl.where(reach == CLOSED, -INFINITY, tl.where(wide < floor, floor, wide))
        peak, mass = _add_exponentials(peak, mass, wide)
        at += LANES

    first, left, at = tl.load(beam + 2), tl.load(beam + 3), row * 0
    while at < count:
        places = at + lane
        own, children, reach = _places(values, width, columns, column_count, beam, rules, places)
        score = (own - total).to(tl.float64)
        if is_over_allowed:
            score = tl.where(score < floor, floor, score) - peak - tl.log(mass)
        tl.store(scores + first + places, score, mask=places < count)
        if has_keys:
            value = tl.load(beam + 4).to(tl.float64, bitcast=True) + score
            if tl.load(rules + 5) > 0:
                at_nodes = tl.load(rules + 2).to(tl.pointer_type(tl.float64))
                below = tl.load(rules + 3).to(tl.pointer_type(tl.float64))
                ends_here = (children >= 0) & (reach == 0)
                goes_on = (children >= 0) & (children < tl.load(rules + 5)) & (left > 1)
                value += tl.maximum(
                    tl.load(at_nodes + children, mask=ends_here, other=-INFINITY),
                    tl.load(below + children, mask=goes_on, other=-INFINITY),
                )
            # Rounding keeps the order. A NaN comes first, so that the host sees it.
            key = tl.where(score < INFINITY, tl.maximum(value.to(tl.float32), FLOOR), INFINITY)
            is_usable = (reach != CLOSED) & (reach < left)
            tl.store(keys + first + places, key, mask=is_usable)
        at += LANES
