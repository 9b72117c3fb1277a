"""Attention over the paged cache, for a step whose spans of tokens are packed into one row.

Each layer first writes the step's keys and values to their slots, then gathers what each span may see. Only slots
that a sequence has written are ever read, padding included, so a NaN that another sequence left behind cannot leak
through a mask. For the same reason a rejected draft needs no undoing: its slot is written before it is read again.
"""

from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from warmroute_workers.cache.pool import Block
from warmroute_workers.engine.pages import KvPlace, Pages

Slots = NDArray[np.int64]
"""[page of a block, token]."""

_SHORT_TOKENS = 8
"""Spans up to this length, such as a token with its drafts, are attended for together."""

# The kernel computes what a mask hides too, so short tiles of queries waste less.
_TILE_TOKENS = {"cpu": 256, "cuda": 2048}

_SINK_DIMENSIONS = 8
"""A sink needs one, but the fast kernels want a multiple of this."""


class Span(NamedTuple):
    """The positions from `start` up to `end` of one sequence."""

    block_tables: list[list[Block]]
    start: int
    end: int


class _View(NamedTuple):
    """All that sets which slots a layer's queries see. Layers with equal views share a plan."""

    group: int
    window: int | None
    has_sinks: bool
    heads_per_kv_head: int

    def first_seen(self, position: int) -> int:
        return max(0, position - self.window + 1) if self.window else 0


@dataclass(frozen=True)
class _Part:
    """One call of the kernel: a batch of short spans padded to one shape, or a tile of a long span."""

    rows: Tensor | slice
    spans: int
    is_tile: bool
    slots: tuple[Tensor, ...]
    mask: Tensor | None
    """None if a batch sees all, or if plain causal attention fits a tile."""


class _Plan(NamedTuple):
    written: tuple[Tensor, ...]
    parts: list[_Part]


class _Queries(NamedTuple):
    row: int
    start: int
    end: int
    slots: Slots
    """Those that they see, which end at `end`."""


class PagedStep:
    """What all attention layers share in one step. The model hands it to `paged_attention` as a keyword argument."""

    def __init__(self, pages: Pages, spans: list[Span], shift: int = 0) -> None:
        """The KV of a position lies `shift` slots after that position's own."""
        self._pages, self._spans, self._shift = pages, spans, shift
        self._plans: dict[_View, _Plan] = {}

    def attend(
        self,
        layer: int,
        query: Tensor,
        key_value: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`query` and the result are [token, head, dimension]; `key_value` is [token, 2, head, dimension]."""
        place, (_, heads, dimensions) = self._pages.geometry.places[layer], query.shape
        view = _View(place.group, window, sinks is not None, heads // place.shape[1])
        if (plan := self._plans.get(view)) is None:
            plan = self._plans[view] = self._plan(view)
        self._pages.write_kv(place, plan.written, key_value)
        if sinks is not None:
            query = _with_sink_scores(query, sinks / scale)
        if len(plan.parts) == 1 and isinstance(plan.parts[0].rows, slice):
            output = self._attend_part(plan.parts[0], place, query, scale, view)
        else:
            output = torch.empty_like(query, memory_format=torch.contiguous_format)
            for part in plan.parts:
                output[part.rows] = self._attend_part(part, place, query[part.rows], scale, view)
        return output if sinks is None else output[..., :dimensions]

    def _attend_part(self, part: _Part, place: KvPlace, query: Tensor, scale: float, view: _View) -> Tensor:
        context = self._pages.read_kv(place, part.slots)
        if view.has_sinks:
            context = _with_sink_keys(context, part.spans)
        return (_attend_tile if part.is_tile else _attend_batch)(query, context, part, scale)

    def _plan(self, view: _View) -> _Plan:
        kept = self._pages.geometry.groups[view.group].window_tokens
        if kept and (view.window is None or view.window > kept):
            raise ValueError(f"a layer with a window of {view.window} is in a cache group that keeps {kept} tokens")
        tile_tokens = _TILE_TOKENS[self._pages.device.type]
        written, parts, short, row = [], [], [], 0
        for tables, start, end in self._spans:
            first = view.first_seen(start)
            slots = self._slots(tables[view.group], first + self._shift, end + self._shift)
            written.append(slots[:, start - first :])
            if end - start <= _SHORT_TOKENS:
                short.append(_Queries(row, start, end, slots))
            else:
                for tile in range(start, end, tile_tokens):
                    tile_end = min(tile + tile_tokens, end)
                    seen = slots[:, view.first_seen(tile) - first : tile_end - first]
                    parts.append(self._plan_tile(_Queries(row + tile - start, tile, tile_end, seen), view))
            row += end - start

        # Longest first, so that a batch ends where padding would more than double a context.
        short.sort(key=lambda queries: -queries.slots.shape[1])
        while short:
            longest = short[0].slots.shape[1]
            candidates = short[: max(1, self._pages.gather_slots // longest)]
            batch = [queries for queries in candidates if 2 * queries.slots.shape[1] + 64 >= longest]
            del short[: len(batch)]
            parts.append(self._plan_batch(sorted(batch, key=lambda queries: queries.row), longest, view))
        return _Plan(self._to_device(np.concatenate(written, axis=1)).unbind(), parts)

    def _slots(self, table: list[Block], start: int, end: int) -> Slots:
        size = self._pages.geometry.block_tokens
        blocks = table[start // size : -(-end // size)]
        pages = np.fromiter(chain.from_iterable(blocks), np.int64).reshape(len(blocks), len(blocks[-1])).T
        slots = (pages[:, :, None] * size + np.arange(size)).reshape(len(pages), -1)
        return slots[:, start % size : start % size + end - start]

    def _plan_batch(self, batch: list[_Queries], longest: int, view: _View) -> _Part:
        """A shorter span repeats its last query, and a shorter context its first slot."""
        sink = int(view.has_sinks)
        padded = np.empty((len(batch[0].slots), len(batch), sink + longest), dtype=np.int64)
        for number, (*_, slots) in enumerate(batch):
            padded[:, number] = slots[:, :1]
            padded[:, number, sink : sink + slots.shape[1]] = slots
        first_rows, tokens, seen = np.array([(q.row, q.end - q.start, q.slots.shape[1]) for q in batch]).T[:, :, None]
        offsets = np.minimum(np.arange(tokens.max()), tokens - 1)
        mask = None
        if offsets.shape[1] > 1:
            own_columns = np.repeat(seen - tokens + offsets, view.heads_per_kv_head, axis=1)
            mask = self._mask(self._to_device(own_columns)[:, None], longest, view)
        elif seen.min() < longest:
            mask = self._mask(self._to_device(seen - 1)[:, None], longest, view)
        rows = (first_rows + offsets).ravel()
        is_run = (np.diff(rows) == 1).all()
        selector = slice(int(rows[0]), int(rows[-1]) + 1) if is_run else self._to_device(rows)
        return _Part(selector, len(batch), False, self._to_device(padded.reshape(len(padded), -1)).unbind(), mask)

    def _plan_tile(self, queries: _Queries, view: _View) -> _Part:
        row, start, end, slots = queries
        seen, mask = slots.shape[1], None
        if start or view.first_seen(end - 1) or view.has_sinks:
            mask = self._mask(torch.arange(seen - (end - start), seen, device=self._pages.device), seen, view)
        if view.has_sinks:
            slots = np.concatenate((slots[:, :1], slots), axis=1)
        return _Part(slice(row, row + end - start), 1, True, self._to_device(slots).unbind(), mask)

    def _mask(self, own_columns: Tensor, columns: int, view: _View) -> Tensor:
        """An additive mask with a row for each of `own_columns`, the place of that query's own key."""
        keys, own = torch.arange(columns, device=own_columns.device), own_columns[..., None]
        hidden = (keys > own) | (keys <= own - view.window) if view.window else keys > own
        mask = torch.zeros_like(hidden, dtype=self._pages.geometry.dtype).masked_fill_(hidden, -torch.inf)
        return pad(mask, (1, 0)) if view.has_sinks else mask

    def _to_device(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._pages.device)


def paged_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged_step: PagedStep,
    scaling: float,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """The function that transformers' attention layers call, with tensors as [1, head, token, dimension]."""
    layer = module.layer_idx
    assert isinstance(layer, int)
    window = sliding_window or getattr(module, "sliding_window", None)  # Qwen2-MoE does not pass its own.
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return paged_step.attend(layer, query, torch.stack((key, value), dim=1), scaling, window, s_aux)[None], None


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
    # The query heads of one KV head pose as query rows, so that each key is read once.
    (rows, _, dimensions), kv_heads = query.shape, context.shape[2]
    key, value = context.view(part.spans, -1, 2, kv_heads, dimensions).permute(2, 0, 3, 1, 4).unbind()
    if rows == part.spans:
        grouped = query.reshape(rows, kv_heads, -1, dimensions)
        return scaled_dot_product_attention(grouped, key, value, part.mask, scale=scale).reshape(query.shape)
    grouped = query.reshape(part.spans, rows // part.spans, kv_heads, -1, dimensions).transpose(1, 2)
    output = scaled_dot_product_attention(grouped.flatten(2, 3), key, value, part.mask, scale=scale)
    return output.reshape(grouped.shape).transpose(1, 2).reshape(query.shape)


def _attend_tile(query: Tensor, context: Tensor, part: _Part, scale: float) -> Tensor:
    # KV heads pose as the batch, and each is shown to its query heads without a copy.
    tokens, kv_heads = len(query), context.shape[2]
    grouped = query.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
    key, value = context.permute(1, 2, 0, 3)[:, :, None].expand(-1, -1, grouped.shape[1], -1, -1)
    output = scaled_dot_product_attention(grouped, key, value, part.mask, is_causal=part.mask is None, scale=scale)
    return output.permute(2, 0, 1, 3).reshape(tokens, *query.shape[1:])
