"""Attention over the paged cache, for a step whose chunks are packed into one row of tokens.

A *slot* is the place of one token's KV: block * block size + offset. Each layer first writes the step's keys and
values to their slots, then gathers what each chunk may see. Only slots that a sequence has written are ever
read, padding included, so a NaN that another sequence left behind cannot leak through a mask.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from warmroute_workers.cache.sequence import Chunk

Slots = NDArray[np.int64]


class KvCache:
    def __init__(self, storage: Tensor, block_tokens: int, gather_slots: int, tile_tokens: int) -> None:
        """`storage` is [layer, slot, key or value, head, dimension].

        Decoding gathers `gather_slots` at a time, and prefill attends for `tile_tokens` queries at a time.
        """
        self.layers = storage.unbind()
        self.block_tokens = block_tokens
        self.gather_slots = gather_slots
        self.tile_tokens = tile_tokens
        self.device, self.dtype = storage.device, storage.dtype
        self._scratch = storage.new_empty((gather_slots, *storage.shape[2:]))

    def gather(self, layer: int, slots: Tensor) -> Tensor:
        """Copy slots out of a layer. The result is valid until the next call."""
        scratch = self._scratch[: len(slots)] if len(slots) <= self.gather_slots else None
        return torch.index_select(self.layers[layer], 0, slots, out=scratch)


@dataclass(frozen=True)
class _Decode:
    """Chunks of one token each, with contexts padded to one length."""

    rows: Tensor | slice
    count: int
    slots: Tensor
    mask: Tensor | None


@dataclass(frozen=True)
class _Prefill:
    rows: slice
    slots: Tensor
    mask: Tensor | None
    """None if plain causal attention fits."""


class PagedStep:
    """What all layers share in one step. The model hands it to `paged_attention` as a keyword argument."""

    def __init__(self, cache: KvCache, chunks: list[Chunk]) -> None:
        self._cache = cache
        self._chunks = chunks
        self._slots = [self._context_slots(chunk) for chunk in chunks]
        self._first_rows = np.cumsum([0, *(chunk.end - chunk.start for chunk in chunks)]).tolist()
        written = [slots[chunk.start :] for chunk, slots in zip(chunks, self._slots, strict=True)]
        self._written_slots = self._to_device(np.concatenate(written))
        self._plans: dict[int | None, list[_Decode | _Prefill]] = {}

    def attend(self, layer: int, query: Tensor, key_value: Tensor, scale: float, window: int | None) -> Tensor:
        """`query` and the result are [token, head, dimension]; `key_value` is [token, 2, head, dimension]."""
        self._cache.layers[layer].index_copy_(0, self._written_slots, key_value)
        if window not in self._plans:
            self._plans[window] = self._plan(window)
        output = torch.empty_like(query, memory_format=torch.contiguous_format)
        for part in self._plans[window]:
            context = self._cache.gather(layer, part.slots)
            if isinstance(part, _Decode):
                output[part.rows] = _decode(query[part.rows], context, part, scale)
            else:
                output[part.rows] = _prefill(query[part.rows], context, part, scale)
        return output

    def _context_slots(self, chunk: Chunk) -> Slots:
        block_tokens = self._cache.block_tokens
        blocks = np.array([block[0] for block in chunk.sequence.block_tables[0]], dtype=np.int64)
        return (blocks[:, None] * block_tokens + np.arange(block_tokens)).ravel()[: chunk.end]

    def _plan(self, window: int | None) -> list[_Decode | _Prefill]:
        plan: list[_Decode | _Prefill] = []
        decodes: list[tuple[int, Slots]] = []
        for chunk, slots, row in zip(self._chunks, self._slots, self._first_rows, strict=False):
            if chunk.end - chunk.start == 1:
                decodes.append((row, slots[_first_seen(chunk.start, window) :]))
                continue
            for start in range(chunk.start, chunk.end, self._cache.tile_tokens):
                end, first_row = min(start + self._cache.tile_tokens, chunk.end), row + start - chunk.start
                seen = self._to_device(slots[_first_seen(start, window) : end])
                rows = slice(first_row, first_row + end - start)
                plan.append(_Prefill(rows, seen, self._prefill_mask(start, end, window)))

        # Longest first, so that a batch ends where padding would more than double a context.
        decodes.sort(key=lambda decode: -len(decode[1]))
        while decodes:
            longest = len(decodes[0][1])
            candidates = decodes[: max(1, self._cache.gather_slots // longest)]
            batch = [decode for decode in candidates if 2 * len(decode[1]) + 64 >= longest]
            del decodes[: len(batch)]
            plan.append(self._plan_decode(sorted(batch, key=lambda decode: decode[0]), longest))
        return plan

    def _plan_decode(self, batch: list[tuple[int, Slots]], longest: int) -> _Decode:
        padded = np.empty((len(batch), longest), dtype=np.int64)
        hidden = np.zeros((len(batch), longest), dtype=np.bool_)
        for number, (_, slots) in enumerate(batch):
            padded[number, : len(slots)], padded[number, len(slots) :] = slots, slots[0]
            hidden[number, len(slots) :] = True
        mask = self._additive_mask(self._to_device(hidden))[:, None, None] if hidden.any() else None
        rows = [row for row, _ in batch]
        is_run = rows[-1] - rows[0] == len(rows) - 1
        selector = slice(rows[0], rows[-1] + 1) if is_run else self._to_device(np.array(rows))
        return _Decode(selector, len(batch), self._to_device(padded.ravel()), mask)

    def _prefill_mask(self, start: int, end: int, window: int | None) -> Tensor | None:
        if start == 0 and (window is None or end <= window):
            return None
        queries = torch.arange(start, end, device=self._cache.device)[:, None]
        keys = torch.arange(_first_seen(start, window), end, device=self._cache.device)
        hidden = keys > queries
        return self._additive_mask(hidden | (keys <= queries - window) if window else hidden)

    def _additive_mask(self, hidden: Tensor) -> Tensor:
        return torch.zeros_like(hidden, dtype=self._cache.dtype).masked_fill_(hidden, -torch.inf)

    def _to_device(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._cache.device)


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
    **_: object,
) -> tuple[Tensor, None]:
    """The function that transformers' attention layers call, with tensors as [1, head, token, dimension]."""
    layer = module.layer_idx
    assert isinstance(layer, int)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return paged_step.attend(layer, query, torch.stack((key, value), dim=1), scaling, sliding_window)[None], None


def _first_seen(position: int, window: int | None) -> int:
    return max(0, position - window + 1) if window else 0


def _decode(query: Tensor, context: Tensor, part: _Decode, scale: float) -> Tensor:
    # The query heads of one KV head pose as query rows, so that each key is read once.
    kv_heads, dimensions = context.shape[2:]
    key, value = context.view(part.count, -1, 2, kv_heads, dimensions).permute(2, 0, 3, 1, 4)
    grouped = query.reshape(part.count, kv_heads, -1, dimensions)
    return scaled_dot_product_attention(grouped, key, value, part.mask, scale=scale).reshape(query.shape)


def _prefill(query: Tensor, context: Tensor, part: _Prefill, scale: float) -> Tensor:
    # KV heads pose as the batch, and each is shown to its query heads without a copy.
    tokens, kv_heads = len(query), context.shape[2]
    grouped = query.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
    key, value = context.permute(1, 2, 0, 3)[:, :, None].expand(-1, -1, grouped.shape[1], -1, -1)
    output = scaled_dot_product_attention(grouped, key, value, part.mask, is_causal=part.mask is None, scale=scale)
    return output.permute(2, 0, 1, 3).reshape(tokens, *query.shape[1:])
