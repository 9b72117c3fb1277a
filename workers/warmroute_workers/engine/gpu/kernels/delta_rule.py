"""The gated delta rule over paged states, in three launches for any mix of prefill and decode.

`convolve` prepares every token at once. `scan` then takes each span token by token, with a program for a few columns
of one head's matrix, which stay in registers. `keep_inputs` moves the convolution's own part of the state along.

A span is eight integers: its length (0 for padding), its first token, its start, its row in the block tables, its
first save, its number of saves, and whether it updates its working state. A save is a position, and then the pages of
the block that gets the state after that many tokens.
"""

from typing import NamedTuple

import triton
import triton.language as tl

_UNIT_EPSILON = tl.constexpr(1e-6)


class Cells(NamedTuple):
    """How states lie in the cache's memory. See `Pages`."""

    floats: tl.constexpr
    per_lane: tl.constexpr
    planes: tl.constexpr
    block_pages: tl.constexpr


class Sizes(NamedTuple):
    key_heads: tl.constexpr
    heads: tl.constexpr
    key_dimensions: tl.constexpr
    value_dimensions: tl.constexpr
    channels: tl.constexpr
    taps: tl.constexpr


@triton.jit
def _read_span(span, tables, table_stride, saves, cells):
    first_token = tl.load(span + 1)
    start = tl.load(span + 2)
    working_block = tables + tl.load(span + 3) * table_stride
    own_saves = saves + tl.load(span + 4) * (1 + cells.block_pages)
    save_count = tl.load(span + 5)
    return first_token, start, working_block, own_saves, save_count


@triton.jit
def _locate(memory, block, floats, first_cell, total_pages, cells, is_real):
    """The addresses of some floats of one layer's state, in the block whose pages are listed at `block`."""
    cell = first_cell + floats // cells.floats
    lane = cell // cells.per_lane
    page = tl.load(block + lane // cells.planes, is_real, other=0)
    lane_number = (lane % cells.planes).to(tl.int64) * total_pages + page
    return memory + (lane_number * cells.per_lane + cell % cells.per_lane) * cells.floats + floats % cells.floats


@triton.jit(do_not_specialize=["table_stride", "first_cell", "total_pages"], do_not_specialize_on_alignment=["tables"])
def convolve(
    mixed,  # [token, feature], float32: queries, keys and values, then each head's beta, then its decay
    inputs,  # [token, feature], in the same order
    tap_weights,  # [tap, channel]
    decay_rates,
    decay_bias,
    token_spans,  # The number of each token's span, or -1 for padding
    spans,
    memory,
    tables,
    token_stride,
    table_stride,
    first_cell,
    total_pages,
    cells,
    sizes,
    tile_groups: tl.constexpr,
    tile_dimensions: tl.constexpr,
    tile_heads: tl.constexpr,
):
    token = tl.program_id(0)
    number = tl.load(token_spans + token)
    if number < 0:
        return
    offset = token - tl.load(spans + 8 * number + 1)
    has_state = tl.load(spans + 8 * number + 2) > 0
    block = tables + tl.load(spans + 8 * number + 3) * table_stride

    # Channels come in groups of a key's size, so that a query or a key is one row.
    groups = tl.program_id(1) * tile_groups + tl.arange(0, tile_groups)[:, None]
    columns = tl.arange(0, tile_dimensions)[None, :]
    channels = groups * sizes.key_dimensions + columns
    is_real = (columns < sizes.key_dimensions) & (channels < sizes.channels)
    sums = tl.zeros([tile_groups, tile_dimensions], tl.float32)
    for tap in tl.static_range(sizes.taps):
        back = sizes.taps - 1 - tap
        if offset >= back:
            values = tl.load(inputs + (token - back) * token_stride + channels, is_real, other=0.0).to(tl.float32)
        else:
            floats = (offset + tap) * sizes.channels + channels
            held = _locate(memory, block, floats, first_cell, total_pages, cells, is_real)
            values = tl.where(has_state, tl.load(held, is_real, other=0.0), 0.0)
        sums += values * tl.load(tap_weights + tap * sizes.channels + channels, is_real, other=0.0)
    sums *= tl.sigmoid(sums)
    to_unit = tl.rsqrt(tl.sum(sums * sums, axis=1) + _UNIT_EPSILON)[:, None]
    sums *= tl.where(groups < 2 * sizes.key_heads, to_unit, 1.0)
    sums *= tl.where(groups < sizes.key_heads, sizes.key_dimensions**-0.5, 1.0)
    row = mixed + token * (sizes.channels + 2 * sizes.heads)
    tl.store(row + channels, sums, is_real)

    if tl.program_id(1) == 0:
        heads = tl.arange(0, tile_heads)
        is_head = heads < sizes.heads
        gates = inputs + token * token_stride + sizes.channels + heads
        beta = tl.load(gates, is_head, other=0.0).to(tl.float32)
        step = tl.load(gates + sizes.heads, is_head, other=0.0).to(tl.float32)
        step += tl.load(decay_bias + heads, is_head, other=0.0)
        softplus = tl.maximum(step, 0.0) + _log_one_plus(tl.exp(-tl.abs(step)))
        decay = tl.exp(tl.load(decay_rates + heads, is_head, other=0.0) * softplus)
        tl.store(row + sizes.channels + heads, tl.sigmoid(beta), is_head)
        tl.store(row + sizes.channels + sizes.heads + heads, decay, is_head)


@triton.jit
def _log_one_plus(small):
    return tl.where(small < 1 / 64, small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4))), tl.log(1 + small))


@triton.jit(do_not_specialize=["table_stride", "first_cell", "total_pages"], do_not_specialize_on_alignment=["tables"])
def scan(
    output,  # [token, head, dimension]
    mixed,
    spans,
    saves,
    memory,
    tables,
    table_stride,
    first_cell,
    total_pages,
    cells,
    sizes,
    tile_keys: tl.constexpr,
    tile_values: tl.constexpr,
):
    span = spans + 8 * tl.program_id(2)
    length = tl.load(span)
    if length == 0:
        return
    first_token, start, working_block, own_saves, save_count = _read_span(span, tables, table_stride, saves, cells)

    head = tl.program_id(1)
    rows = tl.arange(0, tile_keys)
    columns = tl.program_id(0) * tile_values + tl.arange(0, tile_values)
    is_row = rows < sizes.key_dimensions
    is_column = columns < sizes.value_dimensions
    is_real = is_row[:, None] & is_column[None, :]
    matrix_rows = (sizes.taps - 1) * sizes.channels + (head * sizes.key_dimensions + rows) * sizes.value_dimensions
    floats = matrix_rows[:, None] + columns[None, :]
    working = _locate(memory, working_block, floats, first_cell, total_pages, cells, is_real)
    matrix = tl.where(start > 0, tl.load(working, is_real, other=0.0), 0.0)

    features: tl.constexpr = sizes.channels + 2 * sizes.heads
    queries = head // (sizes.heads // sizes.key_heads) * sizes.key_dimensions + rows
    keys = queries + sizes.key_heads * sizes.key_dimensions
    values = 2 * sizes.key_heads * sizes.key_dimensions + head * sizes.value_dimensions + columns
    gates = sizes.channels + head
    coming = _read_token(mixed + first_token * features, queries, keys, values, gates, is_row, is_column, sizes)
    done = 0
    for stop_number in range(save_count + 1):
        save = own_saves + stop_number * (1 + cells.block_pages)
        is_save = stop_number < save_count
        stop = tl.load(save, is_save, other=start + length) - start
        for offset in range(done, stop):
            query, key, value, beta, decay = coming
            # Each token waits for the one before, so its inputs are asked for a token early.
            following = mixed + (first_token + tl.minimum(offset + 1, length - 1)) * features
            coming = _read_token(following, queries, keys, values, gates, is_row, is_column, sizes)
            correction = beta * (value - decay * tl.sum(matrix * key[:, None], axis=0))
            matrix = matrix * decay + key[:, None] * correction[None, :]
            result = tl.sum(matrix * query[:, None], axis=0).to(output.dtype.element_ty)
            own = ((first_token + offset) * sizes.heads + head) * sizes.value_dimensions
            tl.store(output + own + columns, result, is_column)
        done = stop
        if is_save | (tl.load(span + 6) > 0):
            block = save + 1 if is_save else working_block
            tl.store(_locate(memory, block, floats, first_cell, total_pages, cells, is_real), matrix, is_real)


@triton.jit
def _read_token(row, queries, keys, values, gates, is_row, is_column, sizes):
    query = tl.load(row + queries, is_row, other=0.0)
    key = tl.load(row + keys, is_row, other=0.0)
    value = tl.load(row + values, is_column, other=0.0)
    return query, key, value, tl.load(row + gates), tl.load(row + gates + sizes.heads)


@triton.jit(do_not_specialize=["table_stride", "first_cell", "total_pages"], do_not_specialize_on_alignment=["tables"])
def keep_inputs(
    inputs,
    spans,
    saves,
    memory,
    tables,
    token_stride,
    table_stride,
    first_cell,
    total_pages,
    cells,
    sizes,
    tile_held: tl.constexpr,
    tile_channels: tl.constexpr,
):
    span = spans + 8 * tl.program_id(1)
    length = tl.load(span)
    if length == 0:
        return
    first_token, start, working_block, own_saves, save_count = _read_span(span, tables, table_stride, saves, cells)

    held = tl.arange(0, tile_held)[:, None]
    channels = tl.program_id(0) * tile_channels + tl.arange(0, tile_channels)[None, :]
    is_real = (held < sizes.taps - 1) & (channels < sizes.channels)
    for stop_number in range(save_count + tl.load(span + 6)):
        save = own_saves + stop_number * (1 + cells.block_pages)
        is_save = stop_number < save_count
        stop = tl.load(save, is_save, other=start + length) - start
        offsets = stop - (sizes.taps - 1) + held
        is_old = is_real & (offsets < 0)
        old_floats = (stop + held) * sizes.channels + channels
        old = _locate(memory, working_block, old_floats, first_cell, total_pages, cells, is_old)
        kept = tl.where(start > 0, tl.load(old, is_old, other=0.0), 0.0)
        new = inputs + (first_token + offsets) * token_stride + channels
        kept += tl.load(new, is_real & (offsets >= 0), other=0.0).to(tl.float32)
        tl.debug_barrier()  # The working state moves onto itself.
        block = save + 1 if is_save else working_block
        floats = held * sizes.channels + channels
        tl.store(_locate(memory, block, floats, first_cell, total_pages, cells, is_real), kept, is_real)
