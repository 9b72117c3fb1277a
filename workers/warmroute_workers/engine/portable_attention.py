"""Attention in torch's own operations: cuts a step into parts, and gathers what each part sees."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Protocol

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

_LEAST_SAVED_SLOTS = 1024
"""Reading a shared prefix once takes a second call and a merge, which cost about as much as reading this many."""


class _Part(Protocol):
    """One call of a kernel, for some rows of the step."""

    @property
    def rows(self) -> Tensor | slice: ...

    def attend(self, place: KvPlace, query: Tensor, scale: float, sinks: Tensor | None) -> Tensor: ...


@dataclass(frozen=True)
class _Gathered:
    """A batch of short spans padded to one shape, or a tile of a long span."""

    pages: Pages
    kernel: Callable[[Tensor, Tensor, Tensor | None, float], Tensor]
    rows: Tensor | slice
    context: Gather
    mask: Tensor | None
    prefix: Gather | None = None
    """What every span of a batch sees in front of its own `context`."""

    def attend(self, place: KvPlace, query: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
        context = self.pages.read_kv(place, self.context)
        if sinks is not None:
            query, context = gathered.with_sink_scores(query, sinks / scale), gathered.with_sink_keys(context)
        if self.prefix is None:
            output = self.kernel(query, context, self.mask, scale)
        else:
            own = gathered.attend_partly(query, context, self.mask, scale)
            prefix = self.pages.read_kv(place, self.prefix)
            if sinks is not None:
                prefix = pad(prefix, (0, gathered.SINK_DIMENSIONS))
            output = gathered.merge(own, gathered.attend_partly(query, prefix, None, scale))
        return output if sinks is None else output[..., : -gathered.SINK_DIMENSIONS]


class Queries(NamedTuple):
    row: int
    start: int
    end: int
    slots: Slots
    """Those that they see, which end at `end`."""


class PortablePlan:
    def __init__(self, pages: Pages, spans: list[Span], view: View) -> None:
        self._pages, self._view = pages, view
        self._parts: list[_Part] = []
        written, short, long, row = [], list[Queries](), list[Queries](), 0
        for tables, start, end in spans:
            first = view.first_seen(start)
            slots = self._slots(tables[view.group], first + view.shift, end + view.shift)
            written.append(slots[:, start - first :])
            (short if end - start <= _SHORT_TOKENS else long).append(Queries(row, start, end, slots))
            row += end - start
        if long:
            self._plan_long(long)
        self._plan_short(short)
        self._written = pages.to_device(np.concatenate(written, axis=1)).unbind()

    def write(self, place: KvPlace, key_value: Tensor) -> None:
        self._pages.write_kv(place, self._written, key_value)

    def attend(self, place: KvPlace, query: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
        if len(self._parts) == 1 and isinstance(self._parts[0].rows, slice):
            return self._parts[0].attend(place, query, scale, sinks)
        output = torch.empty_like(query, memory_format=torch.contiguous_format)
        for part in self._parts:
            output[part.rows] = part.attend(place, query[part.rows], scale, sinks)
        return output

    def _plan_long(self, long: list[Queries]) -> None:
        view, tile_tokens = self._view, _TILE_TOKENS[self._pages.device.type]
        for row, start, end, slots in long:
            first = view.first_seen(start)
            for tile in range(start, end, tile_tokens):
                tile_end = min(tile + tile_tokens, end)
                seen = slots[:, view.first_seen(tile) - first : tile_end - first]
                self._parts.append(self._plan_tile(Queries(row + tile - start, tile, tile_end, seen)))

    def _plan_short(self, short: list[Queries]) -> None:
        alone = dict(enumerate(short))
        if gathered.can_attend_in_two(self._pages.device) and not self._view.window:
            contexts = [queries.slots[0, : queries.start] for queries in short]
            for numbers, shared in find_sharers(contexts, _LEAST_SAVED_SLOTS):
                sharers = [alone.pop(number) for number in numbers]
                prefix = self._pages.plan_gather(self._view.kv_shape, sharers[0].slots[:, None, :shared])
                self._plan_batches([queries._replace(slots=queries.slots[:, shared:]) for queries in sharers], prefix)
        if alone:
            self._plan_unshared(list(alone.values()))

    def _plan_unshared(self, short: list[Queries]) -> None:
        self._plan_batches(short, None)

    def _plan_batches(self, short: list[Queries], prefix: Gather | None) -> None:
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

    def _plan_batch(self, batch: list[Queries], prefix: Gather | None) -> _Part:
        """A shorter span repeats its last query, and a shorter context its first slot."""
        view, sink, to_device = self._view, int(self._view.has_sinks), self._pages.to_device
        first_rows, tokens, seen = np.array([(q.row, q.end - q.start, q.slots.shape[1]) for q in batch]).T[:, :, None]
        offsets, columns = np.minimum(np.arange(tokens.max()), tokens - 1), int(seen.max())
        padded = np.empty((len(batch[0].slots), len(batch), sink + columns), dtype=np.int64)
        for number, (*_, slots) in enumerate(batch):
            padded[:, number] = slots[:, :1]
            padded[:, number, sink : sink + slots.shape[1]] = slots

        mask = None
        if offsets.shape[1] > 1:
            own_columns = np.repeat(seen - tokens + offsets, view.heads_per_kv_head, axis=1)
            mask = self._mask(to_device(own_columns)[:, None], columns)
        elif seen.min() < columns:
            mask = self._mask(to_device(seen - 1)[:, None], columns)
        rows, context = self._select((first_rows + offsets).ravel()), self._pages.plan_gather(view.kv_shape, padded)
        return _Gathered(self._pages, gathered.attend_batch, rows, context, mask, prefix)

    def _plan_tile(self, queries: Queries) -> _Part:
        row, start, end, slots = queries
        view, seen, mask = self._view, slots.shape[1], None
        if start or view.first_seen(end - 1) or view.has_sinks:
            mask = self._mask(torch.arange(seen - (end - start), seen, device=self._pages.device), seen)
        if view.has_sinks:
            slots = np.concatenate((slots[:, :1], slots), axis=1)
        context = self._pages.plan_gather(view.kv_shape, slots[:, None])
        return _Gathered(self._pages, gathered.attend_tile, slice(row, row + end - start), context, mask)

    def _select(self, rows: NDArray[np.int64]) -> Tensor | slice:
        return slice(int(rows[0]), int(rows[-1]) + 1) if (np.diff(rows) == 1).all() else self._pages.to_device(rows)

    def _mask(self, own_columns: Tensor, columns: int) -> Tensor:
        """An additive mask with a row for each of `own_columns`, the place of that query's own key."""
        view, keys, own = self._view, torch.arange(columns, device=own_columns.device), own_columns[..., None]
        hidden = (keys > own) | (keys <= own - view.window) if view.window else keys > own
        mask = torch.zeros_like(hidden, dtype=self._pages.geometry.dtype).masked_fill_(hidden, -torch.inf)
        return pad(mask, (1, 0)) if view.has_sinks else mask
