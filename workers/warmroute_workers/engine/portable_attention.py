"""Attention in torch's own operations: cuts a step into parts, and gathers what each part sees."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from warmroute_workers.cache.pool import Block
from warmroute_workers.engine import gathered
from warmroute_workers.engine.pages import Gather, KvPlace, Pages
from warmroute_workers.engine.shared_prefixes import find_sharers
from warmroute_workers.engine.spans import Span, View

Slots = NDArray[np.int64]
"""[page of a block, token]."""

_SHORT_TOKENS = 8
"""Spans up to this length, such as a token with its drafts, are attended for together."""

# The kernel computes what a mask hides too, so short tiles of queries waste less.
_TILE_TOKENS = {"cpu": 256, "cuda": 2048}

_PRODUCT_TILE_TOKENS = 128
_PRODUCT_SCORES = range(512, 4096 * _PRODUCT_TILE_TOKENS + 1)
"""Scores per head for which products pay. Fewer do not cover the calls, and more leave the processor's cache."""

_LEAST_SAVED_SLOTS = 1024
"""Reading a shared prefix once takes a second call and a merge, which cost about as much as reading this many."""


@dataclass(frozen=True)
class _Part:
    """One call of a kernel: a batch of short spans padded to one shape, or a tile of a long span."""

    attend: Callable[[Tensor, Tensor, Tensor | None, float], Tensor]
    rows: Tensor | slice
    context: Gather
    mask: Tensor | None
    prefix: Gather | None = None
    """What every span of a batch sees in front of its own `context`."""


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
        self._has_products = gathered.has_fast_products(pages.device, pages.geometry.dtype)
        written, short, row = [], [], 0
        for tables, start, end in spans:
            first = view.first_seen(start)
            slots = self._slots(tables[view.group], first + view.shift, end + view.shift)
            written.append(slots[:, start - first :])
            if end - start <= _SHORT_TOKENS:
                short.append(_Queries(row, start, end, slots))
            else:
                by_products = self._has_products and (end - first) * _PRODUCT_TILE_TOKENS < _PRODUCT_SCORES.stop
                tile_tokens = _PRODUCT_TILE_TOKENS if by_products else _TILE_TOKENS[pages.device.type]
                for tile in range(start, end, tile_tokens):
                    tile_end = min(tile + tile_tokens, end)
                    seen = slots[:, view.first_seen(tile) - first : tile_end - first]
                    queries = _Queries(row + tile - start, tile, tile_end, seen)
                    self._parts.append(self._plan_batch([queries], None) if by_products else self._plan_tile(queries))
            row += end - start
        self._plan_short(short)
        self.written = pages.to_device(np.concatenate(written, axis=1)).unbind()

    def attend(self, place: KvPlace, query: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
        if sinks is not None:
            query = gathered.with_sink_scores(query, sinks / scale)
        if len(self._parts) == 1 and isinstance(self._parts[0].rows, slice):
            output = self._attend_part(self._parts[0], place, query, scale)
        else:
            output = torch.empty_like(query, memory_format=torch.contiguous_format)
            for part in self._parts:
                output[part.rows] = self._attend_part(part, place, query[part.rows], scale)
        return output if sinks is None else output[..., : -gathered.SINK_DIMENSIONS]

    def _attend_part(self, part: _Part, place: KvPlace, query: Tensor, scale: float) -> Tensor:
        context = self._pages.read_kv(place, part.context)
        if self._view.has_sinks:
            context = gathered.with_sink_keys(context)
        if part.prefix is None:
            return part.attend(query, context, part.mask, scale)
        own = gathered.attend_partly(query, context, part.mask, scale)
        prefix = self._pages.read_kv(place, part.prefix)
        if self._view.has_sinks:
            prefix = pad(prefix, (0, gathered.SINK_DIMENSIONS))
        return gathered.merge(own, gathered.attend_partly(query, prefix, None, scale))

    def _plan_short(self, short: list[_Queries]) -> None:
        alone = dict(enumerate(short))
        if gathered.can_attend_in_two(self._pages.device) and not self._view.window:
            contexts = [queries.slots[0, : queries.start] for queries in short]
            for numbers, shared in find_sharers(contexts, _LEAST_SAVED_SLOTS):
                sharers = [alone.pop(number) for number in numbers]
                prefix = self._pages.plan_gather(self._view.kv_shape, sharers[0].slots[:, None, :shared])
                self._plan_batches([queries._replace(slots=queries.slots[:, shared:]) for queries in sharers], prefix)
        self._plan_batches(list(alone.values()), None)

    def _plan_batches(self, short: list[_Queries], prefix: Gather | None) -> None:
        # Longest first, so that a batch ends where padding would more than double a context.
        short.sort(key=lambda queries: -queries.slots.shape[1])
        while short:
            longest = short[0].slots.shape[1]
            candidates = short[: max(1, self._pages.gather_slots // longest)]
            batch = [queries for queries in candidates if 2 * queries.slots.shape[1] + 64 >= longest]
            del short[: len(batch)]
            self._parts.append(self._plan_batch(sorted(batch, key=lambda queries: queries.row), prefix))

    def _slots(self, table: list[Block], start: int, end: int) -> Slots:
        size = self._pages.geometry.block_tokens
        blocks = table[start // size : -(-end // size)]
        pages = np.fromiter(chain.from_iterable(blocks), np.int64).reshape(len(blocks), len(blocks[-1])).T
        slots = (pages[:, :, None] * size + np.arange(size)).reshape(len(pages), -1)
        return slots[:, start % size : start % size + end - start]

    def _plan_batch(self, batch: list[_Queries], prefix: Gather | None) -> _Part:
        """A shorter span repeats its last query, and a shorter context its first slot."""
        view, sink, to_device = self._view, int(self._view.has_sinks), self._pages.to_device
        first_rows, tokens, seen = np.array([(q.row, q.end - q.start, q.slots.shape[1]) for q in batch]).T[:, :, None]
        offsets, columns = np.minimum(np.arange(tokens.max()), tokens - 1), int(seen.max())
        by_products = self._has_products and prefix is None and offsets.size * columns in _PRODUCT_SCORES
        if by_products:  # oneDNN compiles a product for each shape, so there must be few.
            columns += -columns % max(16, 1 << max(0, columns.bit_length() - 4))
        padded = np.empty((len(batch[0].slots), len(batch), sink + columns), dtype=np.int64)
        for number, (*_, slots) in enumerate(batch):
            padded[:, number] = slots[:, :1]
            padded[:, number, sink : sink + slots.shape[1]] = slots

        mask = None
        if offsets.shape[1] > 1:
            own_columns = np.repeat(seen - tokens + offsets, view.heads_per_kv_head, axis=1)
            mask = self._mask(to_device(own_columns)[:, None], columns)
        elif by_products or seen.min() < columns:
            mask = self._mask(to_device(seen - 1)[:, None], columns)
        if by_products and mask is not None:
            mask = mask.expand(-1, view.kv_shape[1], -1, -1).flatten(0, 1)
        rows = (first_rows + offsets).ravel()
        selector = slice(int(rows[0]), int(rows[-1]) + 1) if (np.diff(rows) == 1).all() else to_device(rows)
        attend = gathered.attend_by_products if by_products else gathered.attend_batch
        return _Part(attend, selector, self._pages.plan_gather(view.kv_shape, padded), mask, prefix)

    def _plan_tile(self, queries: _Queries) -> _Part:
        row, start, end, slots = queries
        view, seen, mask = self._view, slots.shape[1], None
        if start or view.first_seen(end - 1) or view.has_sinks:
            mask = self._mask(torch.arange(seen - (end - start), seen, device=self._pages.device), seen)
        if view.has_sinks:
            slots = np.concatenate((slots[:, :1], slots), axis=1)
        context = self._pages.plan_gather(view.kv_shape, slots[:, None])
        return _Part(gathered.attend_tile, slice(row, row + end - start), context, mask)

    def _mask(self, own_columns: Tensor, columns: int) -> Tensor:
        """An additive mask with a row for each of `own_columns`, the place of that query's own key."""
        view, keys, own = self._view, torch.arange(columns, device=own_columns.device), own_columns[..., None]
        hidden = (keys > own) | (keys <= own - view.window) if view.window else keys > own
        mask = torch.zeros_like(hidden, dtype=self._pages.geometry.dtype).masked_fill_(hidden, -torch.inf)
        return pad(mask, (1, 0)) if view.has_sinks else mask
