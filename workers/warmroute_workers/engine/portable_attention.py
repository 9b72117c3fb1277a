"""Attention in torch's own operations: it gathers what each span sees, and calls `scaled_dot_product_attention`."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from warmroute_workers.cache.pool import Block
from warmroute_workers.engine.pages import KvPlace, Pages
from warmroute_workers.engine.shared_prefixes import find_sharers
from warmroute_workers.engine.spans import Span, View

Slots = NDArray[np.int64]
"""[page of a block, token]."""

_SHORT_TOKENS = 8
"""Spans up to this length, such as a token with its drafts, are attended for together."""

# The kernel computes what a mask hides too, so short tiles of queries waste less.
_TILE_TOKENS = {"cpu": 256, "cuda": 2048}

_SINK_DIMENSIONS = 8
"""A sink needs one, but the fast kernels want a multiple of this."""

_LEAST_SAVED_SLOTS = 1024
"""Reading a shared prefix once takes a second call and a merge, which cost about as much as reading this many."""

# Attention that also returns the log of each softmax's sum. It is private to torch, and for CPUs only.
# Without it, each sequence reads a shared prefix for itself.
_attend_with_log_sums = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)


@dataclass(frozen=True)
class _Part:
    """One call of the kernel: a batch of short spans padded to one shape, or a tile of a long span."""

    rows: Tensor | slice
    spans: int
    is_tile: bool
    slots: tuple[Tensor, ...]
    mask: Tensor | None
    """None if a batch sees all, or if plain causal attention fits a tile."""
    shared_slots: tuple[Tensor, ...] | None = None
    """A prefix that every span of a batch sees in front of its own `slots`."""


class _Queries(NamedTuple):
    row: int
    start: int
    end: int
    slots: Slots
    """Those that they see, which end at `end`."""


class PortablePlan:
    def __init__(self, pages: Pages, spans: list[Span], view: View) -> None:
        self._pages, self._view = pages, view
        self._parts: list[_Part] = []
        tile_tokens = _TILE_TOKENS[pages.device.type]
        written, short, row = [], [], 0
        for tables, start, end in spans:
            first = view.first_seen(start)
            slots = self._slots(tables[view.group], first + view.shift, end + view.shift)
            written.append(slots[:, start - first :])
            if end - start <= _SHORT_TOKENS:
                short.append(_Queries(row, start, end, slots))
            else:
                for tile in range(start, end, tile_tokens):
                    tile_end = min(tile + tile_tokens, end)
                    seen = slots[:, view.first_seen(tile) - first : tile_end - first]
                    self._parts.append(self._plan_tile(_Queries(row + tile - start, tile, tile_end, seen)))
            row += end - start
        self._plan_short(short)
        self.written = pages.to_device(np.concatenate(written, axis=1)).unbind()

    def attend(self, place: KvPlace, query: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
        if sinks is not None:
            query = _with_sink_scores(query, sinks / scale)
        if len(self._parts) == 1 and isinstance(self._parts[0].rows, slice):
            output = self._attend_part(self._parts[0], place, query, scale)
        else:
            output = torch.empty_like(query, memory_format=torch.contiguous_format)
            for part in self._parts:
                output[part.rows] = self._attend_part(part, place, query[part.rows], scale)
        return output if sinks is None else output[..., :-_SINK_DIMENSIONS]

    def _attend_part(self, part: _Part, place: KvPlace, query: Tensor, scale: float) -> Tensor:
        context = self._pages.read_kv(place, part.slots)
        if self._view.has_sinks:
            context = _with_sink_keys(context, part.spans)
        if part.is_tile:
            return _attend_tile(query, context, part, scale)
        if part.shared_slots is None:
            return _attend_batch(query, context, part, scale)
        own, own_log_sums = _attend_partly(query, context, part.spans, part.mask, scale)
        prefix = self._pages.read_kv(place, part.shared_slots)
        if self._view.has_sinks:
            prefix = pad(prefix, (0, _SINK_DIMENSIONS))
        shared, shared_log_sums = _attend_partly(query, prefix, 1, None, scale)
        # Each softmax counts by its share of both sums.
        return own.float().lerp_(shared.float(), (shared_log_sums - own_log_sums).sigmoid_()).to(query.dtype)

    def _plan_short(self, short: list[_Queries]) -> None:
        alone = dict(enumerate(short))
        if _attend_with_log_sums and self._pages.device.type == "cpu" and not self._view.window:
            contexts = [queries.slots[0, : queries.start] for queries in short]
            for numbers, shared in find_sharers(contexts, _LEAST_SAVED_SLOTS):
                sharers = [alone.pop(number) for number in numbers]
                prefix = self._pages.to_device(sharers[0].slots[:, :shared]).unbind()
                self._plan_batches([queries._replace(slots=queries.slots[:, shared:]) for queries in sharers], prefix)
        self._plan_batches(list(alone.values()), None)

    def _plan_batches(self, short: list[_Queries], shared_slots: tuple[Tensor, ...] | None) -> None:
        # Longest first, so that a batch ends where padding would more than double a context.
        short.sort(key=lambda queries: -queries.slots.shape[1])
        while short:
            longest = short[0].slots.shape[1]
            candidates = short[: max(1, self._pages.gather_slots // longest)]
            batch = [queries for queries in candidates if 2 * queries.slots.shape[1] + 64 >= longest]
            del short[: len(batch)]
            self._parts.append(self._plan_batch(sorted(batch, key=lambda queries: queries.row), longest, shared_slots))

    def _slots(self, table: list[Block], start: int, end: int) -> Slots:
        size = self._pages.geometry.block_tokens
        blocks = table[start // size : -(-end // size)]
        pages = np.fromiter(chain.from_iterable(blocks), np.int64).reshape(len(blocks), len(blocks[-1])).T
        slots = (pages[:, :, None] * size + np.arange(size)).reshape(len(pages), -1)
        return slots[:, start % size : start % size + end - start]

    def _plan_batch(self, batch: list[_Queries], longest: int, shared_slots: tuple[Tensor, ...] | None) -> _Part:
        """A shorter span repeats its last query, and a shorter context its first slot."""
        sink, to_device = int(self._view.has_sinks), self._pages.to_device
        padded = np.empty((len(batch[0].slots), len(batch), sink + longest), dtype=np.int64)
        for number, (*_, slots) in enumerate(batch):
            padded[:, number] = slots[:, :1]
            padded[:, number, sink : sink + slots.shape[1]] = slots
        first_rows, tokens, seen = np.array([(q.row, q.end - q.start, q.slots.shape[1]) for q in batch]).T[:, :, None]
        offsets = np.minimum(np.arange(tokens.max()), tokens - 1)
        mask = None
        if offsets.shape[1] > 1:
            own_columns = np.repeat(seen - tokens + offsets, self._view.heads_per_kv_head, axis=1)
            mask = self._mask(to_device(own_columns)[:, None], longest)
        elif seen.min() < longest:
            mask = self._mask(to_device(seen - 1)[:, None], longest)
        rows = (first_rows + offsets).ravel()
        is_run = (np.diff(rows) == 1).all()
        selector = slice(int(rows[0]), int(rows[-1]) + 1) if is_run else to_device(rows)
        own_slots = to_device(padded.reshape(len(padded), -1)).unbind()
        return _Part(selector, len(batch), False, own_slots, mask, shared_slots)

    def _plan_tile(self, queries: _Queries) -> _Part:
        row, start, end, slots = queries
        view, seen, mask = self._view, slots.shape[1], None
        if start or view.first_seen(end - 1) or view.has_sinks:
            mask = self._mask(torch.arange(seen - (end - start), seen, device=self._pages.device), seen)
        if view.has_sinks:
            slots = np.concatenate((slots[:, :1], slots), axis=1)
        return _Part(slice(row, row + end - start), 1, True, self._pages.to_device(slots).unbind(), mask)

    def _mask(self, own_columns: Tensor, columns: int) -> Tensor:
        """An additive mask with a row for each of `own_columns`, the place of that query's own key."""
        view, keys, own = self._view, torch.arange(columns, device=own_columns.device), own_columns[..., None]
        hidden = (keys > own) | (keys <= own - view.window) if view.window else keys > own
        mask = torch.zeros_like(hidden, dtype=self._pages.geometry.dtype).masked_fill_(hidden, -torch.inf)
        return pad(mask, (1, 0)) if view.has_sinks else mask


def _with_sink_scores(query: Tensor, scores: Tensor) -> Tensor:
    """A sink is a score that joins a head's softmax and has no value. No public kernel takes one.

    So each query carries its score in a new dimension, which only a key in front of each context picks up.
    """
    widened = pad(query, (0, _SINK_DIMENSIONS))
    widened[..., -1] = scores
    return widened


def _with_sink_keys(context: Tensor, spans: int) -> Tensor:
    widened = pad(context, (0, _SINK_DIMENSIONS))
    sinks = widened.unflatten(0, (spans, -1))[:, 0].zero_()
    sinks[:, 0, :, -1] = 1
    return widened


def _attend_batch(query: Tensor, context: Tensor, part: _Part, scale: float) -> Tensor:
    output = scaled_dot_product_attention(*_by_kv_head(query, context, part.spans), part.mask, scale=scale)
    return _by_token(output, query)


def _attend_partly(
    query: Tensor, context: Tensor, spans: int, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Attention to a part of what the queries see, and the log of each softmax's sum as [token, head, 1]."""
    assert _attend_with_log_sums
    output, log_sums = _attend_with_log_sums(*_by_kv_head(query, context, spans), attn_mask=mask, scale=scale)
    return _by_token(output, query), _by_token(log_sums[..., None], query)


def _by_kv_head(query: Tensor, context: Tensor, spans: int) -> tuple[Tensor, Tensor, Tensor]:
    """As [span, KV head, row, dimension]. The query heads of one KV head pose as rows, so each key is read once."""
    (tokens, _, dimensions), kv_heads = query.shape, context.shape[2]
    key, value = context.view(spans, -1, 2, kv_heads, dimensions).permute(2, 0, 3, 1, 4).unbind()
    if tokens == spans:
        return query.reshape(spans, kv_heads, -1, dimensions), key, value
    return query.reshape(spans, tokens // spans, kv_heads, -1, dimensions).transpose(1, 2).flatten(2, 3), key, value


def _by_token(output: Tensor, query: Tensor) -> Tensor:
    (tokens, heads, _), spans = query.shape, output.shape[0]
    if tokens > spans:
        output = output.unflatten(2, (tokens // spans, -1)).transpose(1, 2)
    return output.reshape(tokens, heads, -1)


def _attend_tile(query: Tensor, context: Tensor, part: _Part, scale: float) -> Tensor:
    # KV heads pose as the batch, and each is shown to its query heads without a copy.
    tokens, kv_heads = len(query), context.shape[2]
    grouped = query.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
    key, value = context.permute(1, 2, 0, 3)[:, :, None].expand(-1, -1, grouped.shape[1], -1, -1)
    output = scaled_dot_product_attention(grouped, key, value, part.mask, is_causal=part.mask is None, scale=scale)
    return output.permute(2, 0, 1, 3).reshape(tokens, *query.shape[1:])
