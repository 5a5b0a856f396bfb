"""Attention over a tree as one Triton kernel.

Queries are numbered row by row, and within a row by their place in the key head's group. A program
serves one key head, one *part* of a tile's queries, and one *split* of the prompt's keys. The last
split also takes the rows' paths, and stores their new keys and values.

No program waits for another, and their order does not matter:

- A program stores its own rows, and reads them back after a barrier. A launch that both stores and
  attends is given no batch in which a node is another's ancestor, so no program reads a slot that
  only another writes. Parts that share a row both store it, with the same bytes.
- Each split writes its sums to `partials`, and then counts itself in. Whichever arrives last joins
  them all, in a fixed order, and sets the counter back to zero. See `_arrives_last`.
"""

import triton
import triton.language as tl


@triton.jit
def _load(at: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """[len(at), LANES]: SIZE numbers from each address that is wanted, and zeros elsewhere."""
    lanes = tl.arange(0, LANES)[None, :]
    return tl.load(at[:, None] + lanes, wanted[:, None] & (lanes < SIZE), 0.0)


@triton.jit
def _store(at: tl.tensor, wanted: tl.tensor, vectors: tl.tensor, SIZE: tl.constexpr) -> None:
    lanes = tl.arange(0, vectors.shape[1])[None, :]
    tl.store(at[:, None] + lanes, vectors.to(at.dtype.element_ty), wanted[:, None] & (lanes < SIZE))


@triton.jit
def _products(
    query: tl.tensor, tail: tl.tensor, key_at: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """[queries, keys]. `tail` has the queries' numbers past the lanes of `query`, if any."""
    key = _load(key_at, wanted, SIZE, query.shape[1]).to(query.dtype)
    products = tl.dot(query, tl.trans(key), input_precision="ieee")
    if tail is not None:
        key_tail = _load(key_at + query.shape[1], wanted, SIZE - query.shape[1], tail.shape[1])
        products = tl.dot(tail, tl.trans(key_tail.to(tail.dtype)), products, "ieee")
    return products


@triton.jit
def _adjusted(
    scores: tl.tensor,
    distances: tl.tensor,
    seen: tl.tensor,
    softcap: tl.tensor,
    bias: tl.tensor,
    distance_count: tl.tensor,
    CAPPED: tl.constexpr,
) -> tl.tensor:
    """Cap the scores, add the bias, and hide what is not seen. `bias` points at each query's."""
    if CAPPED:  # tanh, which the interpreter lacks.
        scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
    if bias is not None:
        scores += tl.load(bias + distances, seen & (distances < distance_count), 0.0).to(tl.float32)
    return tl.where(seen, scores, float("-inf"))


@triton.jit
def _accumulated(
    top: tl.tensor, total: tl.tensor, mixed: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A step of a running softmax: the largest score so far, and the sums relative to it."""
    higher = tl.maximum(top, tl.max(scores, 1))
    weights, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], "ieee")
    return higher, total * decay + tl.sum(weights, 1), mixed


@triton.jit
def _arrives_last(counter: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """Count this program in. If it is the last, it may read what all the others have stored.

    One thread makes the atomic addition. The first barrier puts every thread's stores before its
    release, and the second puts every thread's loads after its acquire.
    """
    tl.debug_barrier()
    earlier = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu")
    tl.debug_barrier()
    return earlier == expected - 1


@triton.jit(
    do_not_specialize=(
        "stores attends table_row dropped row_count depth parts window chunk distance_count "
        "key_scale_head value_scale_head"
    ).split(),
    do_not_specialize_on_alignment=(
        "table count tiles depths paths counters sinks bias key_scale value_scale"
    ).split(),
)
def attend_tree(
    stores: tl.tensor,
    attends: tl.tensor,
    queries: tl.tensor,
    query_row: tl.tensor,  # After each tensor come its strides, named for their dimensions.
    query_head: tl.tensor,
    out: tl.tensor,
    out_row: tl.tensor,
    out_head: tl.tensor,
    keys: tl.tensor,
    key_block: tl.tensor,
    key_head: tl.tensor,
    key_position: tl.tensor,
    values: tl.tensor,
    value_block: tl.tensor,
    value_head: tl.tensor,
    value_position: tl.tensor,
    node_keys: tl.tensor,
    node_key_head: tl.tensor,
    node_key_slot: tl.tensor,
    node_values: tl.tensor,
    node_value_head: tl.tensor,
    node_value_slot: tl.tensor,
    new_keys: tl.tensor,
    new_key_row: tl.tensor,
    new_key_head: tl.tensor,
    new_values: tl.tensor,
    new_value_row: tl.tensor,
    new_value_head: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    dropped: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    depths: tl.tensor,
    paths: tl.tensor,
    row_count: tl.tensor,
    depth: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    partials: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    sinks: tl.tensor,
    bias: tl.tensor,
    distance_count: tl.tensor,
    key_scale: tl.tensor,
    key_scale_head: tl.tensor,
    value_scale: tl.tensor,
    value_scale_head: tl.tensor,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CAPPED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    FEWEST_KEYS: tl.constexpr,
    KEY_LANES: tl.constexpr,
    TAIL_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    head, split = tl.program_id(1).to(tl.int64), tl.program_id(2)
    out += head * GROUP * out_head

    # No tile has the padding rows. The n-th tile's programs zero any among the n-th TILE_ROWS.
    padding_first = tl.maximum(tl.load(count), tile * TILE_ROWS) * GROUP
    padding_end = tl.minimum(row_count, (tile + 1) * TILE_ROWS) * GROUP
    if (split == 0) & (padding_first < padding_end):
        padding = padding_first + part * QUERIES + tl.arange(0, QUERIES)
        padding_at = out + (padding // GROUP).to(tl.int64) * out_row + padding % GROUP * out_head
        zeros = tl.zeros([QUERIES, VALUE_LANES], tl.float32)
        _store(padding_at, padding < padding_end, zeros, VALUE_SIZE)

    span = tiles + 5 * tile
    first_number = tl.load(span) * GROUP + part * QUERIES
    end_number = tl.minimum(tl.load(span + 1) * GROUP, first_number + QUERIES)
    prompt, first, end = tl.load(span + 2).to(tl.int64), tl.load(span + 3), tl.load(span + 4)
    first_seen = tl.maximum(tl.maximum(end - (end - first) % chunk, end - window + 1), dropped)
    share = tl.cdiv(tl.cdiv(end - first_seen, tl.num_programs(2)), KEYS) * KEYS
    share = tl.maximum(share, FEWEST_KEYS)
    splits = tl.maximum(tl.cdiv(end - first_seen, share), 1)  # A short prompt needs fewer.
    if (first_number >= end_number) | (split >= splits):
        return
    is_last_split = split == splits - 1
    first_row, end_row = first_number // GROUP, tl.cdiv(end_number, GROUP)
    node_keys, node_values = node_keys + head * node_key_head, node_values + head * node_value_head
    new_keys, new_values = new_keys + head * new_key_head, new_values + head * new_value_head

    if is_last_split & (stores != 0):
        for first_stored in range(first_row, end_row, KEYS):
            stored = (first_stored + tl.arange(0, KEYS)).to(tl.int64)
            is_stored = stored < end_row
            own_slots = tl.load(paths + stored * depth + depth - 1, is_stored, 0).to(tl.int64)
            source, target = new_keys + stored * new_key_row, node_keys + own_slots * node_key_slot
            _store(target, is_stored, _load(source, is_stored, KEY_SIZE, KEY_LANES), KEY_SIZE)
            if TAIL_LANES:
                new_tail = _load(source + KEY_LANES, is_stored, KEY_SIZE - KEY_LANES, TAIL_LANES)
                _store(target + KEY_LANES, is_stored, new_tail, KEY_SIZE - KEY_LANES)
            new_value = _load(
                new_values + stored * new_value_row, is_stored, VALUE_SIZE, VALUE_LANES
            )
            _store(node_values + own_slots * node_value_slot, is_stored, new_value, VALUE_SIZE)
    if attends == 0:
        return
    tl.debug_barrier()  # A thread may read a slot that another has just written.

    numbers = first_number + tl.arange(0, QUERIES)
    real, rows, heads = numbers < end_number, numbers // GROUP, head * GROUP + numbers % GROUP
    query_at = queries + rows.to(tl.int64) * query_row + heads * query_head
    query, tail, own_bias = _load(query_at, real, KEY_SIZE, KEY_LANES), None, None
    if TAIL_LANES:
        tail = _load(query_at + KEY_LANES, real, KEY_SIZE - KEY_LANES, TAIL_LANES)
    if bias is not None:
        own_bias = bias + (heads * distance_count)[:, None]
    own_depth = tl.load(depths + rows, real, 1)
    own_position = end + own_depth - 1
    # The start of a node's chunk limits it as a window does.
    own_window = tl.minimum((own_position - first) % chunk + 1, window)[:, None]
    top, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, VALUE_LANES], tl.float32)
    if sinks is not None:
        top, total = tl.load(sinks + heads).to(tl.float32), total + is_last_split.to(tl.float32)

    prompt_scale = scale
    if key_scale is not None:
        prompt_scale = scale * tl.load(key_scale + head * key_scale_head)
    keys, values = keys + head * key_head, values + head * value_head
    split_first = first_seen + split * share
    for start in range(split_first, tl.minimum(split_first + share, end), KEYS):
        positions = start + tl.arange(0, KEYS)
        inside, places = positions < end, positions - dropped
        if table is None:
            blocks = prompt
        else:
            blocks = tl.load(table + prompt * table_row + places // BLOCK_SIZE, inside, 0)
            blocks, places = blocks.to(tl.int64), places % BLOCK_SIZE
        key_at = keys + blocks * key_block + places * key_position
        scores = _products(query, tail, key_at, inside, KEY_SIZE) * prompt_scale
        distances = own_position[:, None] - positions[None, :]
        seen = inside[None, :] & (distances < own_window)
        scores = _adjusted(scores, distances, seen, softcap, own_bias, distance_count, CAPPED)
        value_at = values + blocks * value_block + places * value_position
        value = _load(value_at, inside, VALUE_SIZE, VALUE_LANES).to(query.dtype)
        top, total, mixed = _accumulated(top, total, mixed, scores, value)
    if value_scale is not None:
        mixed *= tl.load(value_scale + head * value_scale_head)

    # The rows' paths, end to end, are more keys, of which a query sees only its own row's. Matrix
    # products waste most of their work here, but need far fewer registers than a key a query.
    end_entry = tl.where(is_last_split, end_row * depth, 0)
    for start in range(first_row * depth, end_entry, KEYS):
        entries = start + tl.arange(0, KEYS)
        owners, levels, listed = entries // depth, entries % depth, entries < end_entry
        back = tl.load(depths + owners, listed, 0) - 1 - levels
        slots = tl.load(paths + entries, listed, 0).to(tl.int64)
        on_path, node_key_at = back >= 0, node_keys + slots * node_key_slot
        scores = _products(query, tail, node_key_at, on_path, KEY_SIZE) * scale
        distances = tl.broadcast_to(back[None, :], QUERIES, KEYS)
        seen = (rows[:, None] == owners[None, :]) & on_path[None, :] & (distances < own_window)
        scores = _adjusted(scores, distances, seen, softcap, own_bias, distance_count, CAPPED)
        node_value = _load(node_values + slots * node_value_slot, on_path, VALUE_SIZE, VALUE_LANES)
        top, total, mixed = _accumulated(top, total, mixed, scores, node_value)

    out_at = out + rows.to(tl.int64) * out_row + numbers % GROUP * out_head
    if splits == 1:
        _store(out_at, real, mixed / tl.where(real, total, 1.0)[:, None], VALUE_SIZE)
        return

    # `partials` is [splits, key heads, rows * GROUP] vectors, and then as many tops and totals.
    per_split = tl.num_programs(1) * row_count * GROUP
    indices = tl.program_id(1) * row_count * GROUP + numbers
    sums = partials + tl.num_programs(2) * per_split * VALUE_LANES
    written = split * per_split + indices
    _store(partials + written * VALUE_LANES, real, mixed, VALUE_LANES)
    tl.store(sums + 2 * written, top, real)
    tl.store(sums + 2 * written + 1, total, real)
    counter = counters + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    if _arrives_last(counter, splits):
        tl.store(counter, 0)
        joined = _joined(partials, sums, indices, per_split, splits, real, VALUE_LANES)
        _store(out_at, real, joined, VALUE_SIZE)


@triton.jit
def _joined(
    partials: tl.tensor,
    sums: tl.tensor,
    indices: tl.tensor,
    per_split: tl.tensor,
    splits: tl.tensor,
    real: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:
    """[queries, LANES]: the softmax over all splits. ".cg" reads past this processor's cache."""
    indices, real, lanes = indices[:, None], real[:, None], tl.arange(0, LANES)[None, :]
    top, total = tl.full(indices.shape, -1e30, tl.float32), tl.zeros(indices.shape, tl.float32)
    mixed = tl.zeros([indices.shape[0], LANES], tl.float32)
    for split in range(splits):
        at = split * per_split + indices
        split_top = tl.load(sums + 2 * at, real, 0.0, cache_modifier=".cg")
        split_total = tl.load(sums + 2 * at + 1, real, 1.0, cache_modifier=".cg")
        split_mixed = tl.load(partials + at * LANES + lanes, real, 0.0, cache_modifier=".cg")
        higher = tl.maximum(top, split_top)
        decay, weight = tl.exp(top - higher), tl.exp(split_top - higher)
        top, total = higher, total * decay + split_total * weight
        mixed = mixed * decay + split_mixed * weight
    return mixed / total
