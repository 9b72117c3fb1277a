"""Paged attention as one Triton kernel, for prefill and decode. Importing this needs triton.

A program takes one *tile*, a few neighbouring tokens of one span, and one KV head. Its rows are all those tokens'
queries for that head, so each key is loaded once for the whole group. It walks the keys that the tile sees, finds
their slots in the block table, and keeps a running softmax in float32.
"""

import triton
import triton.language as tl


# The index arrays start wherever the step's sizes put them, which must not cause a new compilation.
@triton.jit(do_not_specialize_on_alignment=["table", "tiles", "sinks"])
def attend_tiles(
    output,  # [token, head, dimension], contiguous
    queries,  # [token, head, dimension]
    plane,  # [slot, key or value, KV head, dimension], contiguous
    table,  # The page of each block, span after span
    tiles,  # [tile, 4]: its first token in `queries`, that token's position, its length, its block 0 in `table`
    sinks,  # [head], or None
    scale,
    token_stride,
    head_stride,
    kv_heads: tl.constexpr,
    heads_per_kv_head: tl.constexpr,
    dimensions: tl.constexpr,
    block_tokens: tl.constexpr,
    window: tl.constexpr,  # 0 for none
    shift: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_dimensions: tl.constexpr,
):
    tile, kv_head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    first_token, start, length, origin = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)

    # Sizes are powers of two. Spare rows repeat the last token and are not stored; spare dimensions are zero.
    rows, columns = tl.arange(0, tile_rows), tl.arange(0, tile_dimensions)[None, :]
    is_column = columns < dimensions
    offsets = tl.minimum(rows // heads_per_kv_head, length - 1)
    heads = kv_head * heads_per_kv_head + rows % heads_per_kv_head
    tokens, own = first_token + offsets, (start + offsets)[:, None]
    query = tl.load(queries + (tokens * token_stride + heads * head_stride)[:, None] + columns, is_column, other=0.0)

    # A sink is a score that joins the softmax and has no value, so the running softmax simply starts with it.
    if sinks is not None:
        peak = tl.load(sinks + heads).to(tl.float32)
        total = tl.full([tile_rows], 1.0, tl.float32)
    else:
        peak = tl.full([tile_rows], -1e30, tl.float32)  # Finite, since a window may hide all of a row's first keys.
        total = tl.zeros([tile_rows], tl.float32)
    weighted = tl.zeros([tile_rows, tile_dimensions], tl.float32)

    first, end = 0, start + length
    if window > 0:
        first = tl.maximum(start - window + 1, 0)
    for first_key in range(first, end, tile_keys):
        positions = first_key + tl.arange(0, tile_keys)
        is_written = positions < end
        pages = tl.load(table + origin + (positions + shift) // block_tokens, is_written, other=0)
        slots = pages.to(tl.int64) * block_tokens + (positions + shift) % block_tokens
        key_addresses = plane + ((slots * 2 * kv_heads + kv_head) * dimensions)[:, None] + columns
        keys = tl.load(key_addresses, is_written[:, None] & is_column, other=0.0)
        values = tl.load(key_addresses + kv_heads * dimensions, is_written[:, None] & is_column, other=0.0)

        is_seen = positions[None, :] <= own
        if window > 0:
            is_seen = is_seen & (positions[None, :] > own - window)
        # Without "ieee", float32 inputs would be rounded to ten bits.
        scores = tl.where(is_seen, tl.dot(query, tl.trans(keys), input_precision="ieee") * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * fade + tl.sum(weights, axis=1)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * fade[:, None], input_precision="ieee")
        peak = new_peak

    addresses = output + ((tokens * kv_heads * heads_per_kv_head + heads) * dimensions)[:, None] + columns
    is_real = (rows < length * heads_per_kv_head)[:, None] & is_column
    tl.store(addresses, (weighted / total[:, None]).to(output.dtype.element_ty), is_real)
