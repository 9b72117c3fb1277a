"""Paged attention, for prefill and decode.

A program takes one *item* and one KV head. An item is a *tile*, a few neighbouring tokens of one span, with a range
of the keys that they see. Its rows are all those tokens' queries for that head, so each key is loaded once for the
whole group. It finds the keys' slots in the block table, and keeps a running softmax in float32.

A tile with a long context is cut into several items, its *parts*, so that all processors have work. Each part leaves
a *partial* result, and `merge_parts` weighs those by their shares of the softmax's sum.

A token's *place* is four integers: its row in the block tables or -1 for padding, its position, its first partial,
and its number of parts.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_NO_SCORE = tl.constexpr(-1e30)
"""Finite, since a window or a cut may hide all of a row's first keys."""

_MERGED_AT_ONCE = tl.constexpr(16)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["tables"])
def write_slots(
    plane,  # [slot, key or value, KV head, dimension], contiguous
    key_value,  # [token, key or value, KV head, dimension], contiguous but for the tokens
    tables,  # [row, block, page of a block], from the page that holds this layer
    places,
    token_stride,
    table_stride,
    slot_values: tl.constexpr,
    block_tokens: tl.constexpr,
    block_pages: tl.constexpr,
    shift: tl.constexpr,
    tile_values: tl.constexpr,
):
    token = tl.program_id(0)
    row = tl.load(places + 4 * token)
    if row < 0:
        return
    position = tl.load(places + 4 * token + 1) + shift
    page = tl.load(tables + row * table_stride + position // block_tokens * block_pages)
    slot = page.to(tl.int64) * block_tokens + position % block_tokens
    columns = tl.program_id(1) * tile_values + tl.arange(0, tile_values)
    values = tl.load(key_value + token * token_stride + columns, columns < slot_values)
    tl.store(plane + slot * slot_values + columns, values, columns < slot_values)


@triton.jit
def _walk_keys(
    softmax,
    query,
    own_positions,
    head_plane,
    table,
    first_key,
    end_key,
    scale,
    kv_heads: tl.constexpr,
    dimensions: tl.constexpr,
    block_tokens: tl.constexpr,
    block_pages: tl.constexpr,
    window: tl.constexpr,
    shift: tl.constexpr,
    tile_keys: tl.constexpr,
    is_masked: tl.constexpr,  # If not, the keys fill whole tiles and every row sees them all.
):
    peak, total, weighted = softmax
    columns = tl.arange(0, query.shape[1])[None, :]
    for first in range(first_key, end_key, tile_keys):
        positions = first + tl.arange(0, tile_keys)
        # Past the end the last key is read again, so that no slot is read that the sequence has not written.
        slots = ((tl.minimum(positions, end_key - 1) if is_masked else positions) + shift).to(tl.uint32)
        pages = tl.load(table + slots // block_tokens * block_pages)
        slots = pages.to(tl.int64) * block_tokens + slots % block_tokens
        addresses = head_plane + (slots * (2 * kv_heads * dimensions))[:, None] + columns
        if dimensions == query.shape[1]:
            keys = tl.load(addresses)
            values = tl.load(addresses + kv_heads * dimensions)
        else:
            keys = tl.load(addresses, columns < dimensions, other=0.0)
            values = tl.load(addresses + kv_heads * dimensions, columns < dimensions, other=0.0)

        # Without "ieee", float32 inputs would be rounded to ten bits.
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if is_masked:
            is_seen = positions[None, :] <= tl.minimum(own_positions, end_key - 1)[:, None]
            if window > 0:
                is_seen = is_seen & (positions[None, :] > own_positions[:, None] - window)
            scores = tl.where(is_seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, axis=1)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * fade[:, None], input_precision="ieee")
        peak = new_peak
    return peak, total, weighted


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["tables", "sinks"])
def attend_items(
    output,  # [token, head, dimension], contiguous
    partials,  # [partial, head, dimension], float32
    log_sums,  # [partial, head], to base 2
    queries,  # [token, head, dimension]
    plane,
    tables,
    items,  # [item, 8], as read below. One of no tokens is padding.
    sinks,  # [head], or None
    scale,
    token_stride,
    head_stride,
    table_stride,
    kv_heads: tl.constexpr,
    heads_per_kv_head: tl.constexpr,
    dimensions: tl.constexpr,
    block_tokens: tl.constexpr,
    block_pages: tl.constexpr,
    window: tl.constexpr,  # 0 for none
    shift: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_dimensions: tl.constexpr,
    skips_masks: tl.constexpr,  # Whether keys that all rows see get a loop of their own. Not with a window.
):
    item = items + 8 * (tl.program_id(0) // kv_heads)
    kv_head = tl.program_id(0) % kv_heads
    length = tl.load(item)
    if length == 0:
        return
    first_token = tl.load(item + 1)
    start = tl.load(item + 2)
    table = tables + tl.load(item + 3) * table_stride
    first_key = tl.load(item + 4)
    end_key = tl.load(item + 5)
    first_partial = tl.load(item + 6)
    parts = tl.load(item + 7)

    # Sizes are powers of two. Spare rows repeat the last token and are not stored; spare dimensions are zero.
    rows = tl.arange(0, tile_rows)
    columns = tl.arange(0, tile_dimensions)[None, :]
    offsets = tl.minimum(rows // heads_per_kv_head, length - 1)
    heads = kv_head * heads_per_kv_head + rows % heads_per_kv_head
    query_rows = queries + (first_token + offsets) * token_stride + heads * head_stride
    query = tl.load(query_rows[:, None] + columns, columns < dimensions, other=0.0)

    peak = tl.full([tile_rows], _NO_SCORE, tl.float32)
    total = tl.zeros([tile_rows], tl.float32)
    if sinks is not None:
        # A sink is a score that joins the softmax and has no value, so the first part simply starts with it.
        is_first_part = first_key == (tl.maximum(start - window + 1, 0) if window > 0 else 0)
        peak = tl.where(is_first_part, tl.load(sinks + heads).to(tl.float32) * _LOG2_E, peak)
        total += is_first_part.to(tl.float32)
    softmax = (peak, total, tl.zeros([tile_rows, tile_dimensions], tl.float32))

    head_plane = plane + kv_head * dimensions
    if skips_masks:
        open_end = first_key + tl.maximum(tl.minimum(start + 1, end_key) - first_key, 0) // tile_keys * tile_keys
        softmax = _walk_keys(
            softmax, query, start + offsets, head_plane, table, first_key, open_end, scale * _LOG2_E,
            kv_heads, dimensions, block_tokens, block_pages, window, shift, tile_keys, False,
        )  # fmt: skip
        first_key = open_end
    peak, total, weighted = _walk_keys(
        softmax, query, start + offsets, head_plane, table, first_key, end_key, scale * _LOG2_E,
        kv_heads, dimensions, block_tokens, block_pages, window, shift, tile_keys, True,
    )  # fmt: skip

    total = tl.maximum(total, 1e-30)  # A part may lie wholly outside what a row sees.
    result = weighted / total[:, None]
    is_row = rows < length * heads_per_kv_head
    is_value = is_row[:, None] & (columns < dimensions)
    if parts == 1:
        own = (first_token + offsets) * (kv_heads * heads_per_kv_head) + heads
        tl.store(output + own[:, None] * dimensions + columns, result.to(output.dtype.element_ty), is_value)
    else:
        own = (first_partial + offsets * parts) * (kv_heads * heads_per_kv_head) + heads
        tl.store(partials + own[:, None] * dimensions + columns, result, is_value)
        tl.store(log_sums + own, peak + tl.log2(total), is_row)


@triton.jit
def merge_parts(
    output,
    partials,
    log_sums,
    places,
    heads: tl.constexpr,
    dimensions: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_dimensions: tl.constexpr,
):
    """A padding token has no parts, and gets zeros."""
    token = tl.program_id(0)
    parts = tl.load(places + 4 * token + 3)
    if parts == 1:
        return
    first_partial = tl.load(places + 4 * token + 2)
    own_heads = tl.program_id(1) * tile_heads + tl.arange(0, tile_heads)
    columns = tl.arange(0, tile_dimensions)

    peak = tl.full([tile_heads], _NO_SCORE, tl.float32)
    total = tl.zeros([tile_heads], tl.float32)
    weighted = tl.zeros([tile_heads, tile_dimensions], tl.float32)
    for first in range(0, parts, _MERGED_AT_ONCE):
        numbers = first + tl.arange(0, _MERGED_AT_ONCE)
        own = (first_partial + numbers)[:, None] * heads + own_heads[None, :]
        is_real = (numbers < parts)[:, None] & (own_heads < heads)[None, :]
        sums = tl.load(log_sums + own, is_real, other=float("-inf"))
        is_value = is_real[:, :, None] & (columns < dimensions)[None, None, :]
        results = tl.load(partials + own[:, :, None] * dimensions + columns[None, None, :], is_value, other=0.0)
        new_peak = tl.maximum(peak, tl.max(sums, axis=0))
        weights = tl.exp2(sums - new_peak[None, :])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, axis=0)
        weighted = weighted * fade[:, None] + tl.sum(weights[:, :, None] * results, axis=0)
        peak = new_peak

    result = weighted / tl.maximum(total, 1e-30)[:, None]
    addresses = output + (token * heads + own_heads)[:, None] * dimensions + columns[None, :]
    is_output = (own_heads < heads)[:, None] & (columns < dimensions)[None, :]
    tl.store(addresses, result.to(output.dtype.element_ty), is_output)
