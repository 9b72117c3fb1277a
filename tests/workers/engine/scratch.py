"""One attention layer's inputs for one step, in a cache of its own."""

import random

import torch
from torch.nn.functional import pad

from warmroute_index.layout import Layout
from warmroute_workers.engine.pages import Geometry, LayerSizes, Pages
from warmroute_workers.engine.spans import Span, View
from warmroute_workers.model_files.cache_layout import CachePlan

PAGES = 400


def view_of(kv_heads, heads_per_kv_head, dimensions, *, window=None, has_sinks=False, shift=0):
    return View(0, (2, kv_heads, dimensions), heads_per_kv_head, window, has_sinks, shift)


class Scratch:
    """Blocks lie in random order, and every slot that no query may see is NaN."""

    def __init__(self, view, ranges, device, dtype=torch.float32, block_tokens=16, shared_blocks=None):
        """`shared_blocks` says how many of the first span's blocks each span begins with."""
        torch.manual_seed(0)
        plan = CachePlan(Layout.full_attention(block_tokens), (0,))
        geometry = Geometry(plan, LayerSizes(view.kv_shape, 0, ()), dtype)
        self.view, self.pages = view, Pages(geometry, PAGES, torch.device(device), 2**20)
        self.memory = self.pages.memory[0].fill_(torch.nan)
        free, self.spans, self.slots = random.Random(0).sample(range(PAGES), PAGES), [], []
        for (start, end), shared in zip(ranges, shared_blocks or [0] * len(ranges), strict=True):
            table = self.spans[0].block_tables[0][:shared] if shared else []
            table += [(free.pop(),) for _ in range(shared, (end + view.shift) // block_tokens + 1)]
            slots = [page * block_tokens + offset for (page,) in table for offset in range(block_tokens)][view.shift :]
            earlier = slots[view.first_seen(start) : start]
            self.memory[earlier] = torch.randn(len(earlier), *view.kv_shape).to(self.memory)
            self.spans.append(Span([table], start, end))
            self.slots.append(slots)

        (_, kv_heads, dimensions), tokens = view.kv_shape, sum(end - start for start, end in ranges)
        heads = kv_heads * view.heads_per_kv_head
        self.query = torch.randn(heads, tokens, dimensions).to(self.memory).transpose(0, 1)
        self.key_value = torch.randn(tokens, *view.kv_shape).to(self.memory)
        self.sinks = (2 * torch.randn(heads)).to(self.memory) if view.has_sinks else None
        self.scale = 2 * dimensions**-0.5
        self.own = [slot for (start, end), slots in zip(ranges, self.slots, strict=True) for slot in slots[start:end]]

    def attend(self, plan_type, padding_tokens=0):
        self.memory[self.own] = torch.nan
        plan, place = plan_type(self.pages, self.spans, self.view), self.pages.geometry.places[0]
        spare = (0, 0, 0, 0, 0, padding_tokens)
        plan.write(place, pad(self.key_value, (0, 0, *spare), value=torch.nan))
        query = pad(self.query, spare, value=torch.nan) if padding_tokens else self.query
        return plan.attend(place, query, self.scale, self.sinks).double()

    def by_definition(self):
        self.memory[self.own] = self.key_value
        seen = [
            slots[max(0, position + 1 - (self.view.window or position + 1)) : position + 1]
            for span, slots in zip(self.spans, self.slots, strict=True)
            for position in range(span.start, span.end)
        ]
        outputs = []
        for query, slots in zip(self.query.double(), seen, strict=True):
            keys, values = self.memory[slots].double().repeat_interleave(self.view.heads_per_kv_head, dim=2).unbind(1)
            weights = ((keys * query).sum(dim=-1) * self.scale).exp()
            total = weights.sum(dim=0) + (0 if self.sinks is None else self.sinks.double().exp())
            outputs.append(((weights / total)[..., None] * values).sum(dim=0))
        return torch.stack(outputs)
