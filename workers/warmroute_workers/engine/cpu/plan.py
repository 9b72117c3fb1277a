"""Gives the spans of a step to the CPU's kernels. What they cannot take stays on the portable path."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from warmroute_workers.engine.cpu.attention import Shape, Work, launch
from warmroute_workers.engine.cpu.compiler import Kernel
from warmroute_workers.engine.cpu.language import LANES
from warmroute_workers.engine.cpu.support import has_kernels
from warmroute_workers.engine.cpu.tile_attention import GROUP_ROWS, compile_tile_attention
from warmroute_workers.engine.cpu.tiles import has_tiles
from warmroute_workers.engine.cpu.token_attention import compile_token_attention
from warmroute_workers.engine.pages import KvPlace, Pages
from warmroute_workers.engine.portable_attention import PortablePlan, Queries
from warmroute_workers.engine.spans import Span, View


@dataclass(frozen=True)
class _InPlace:
    pages: Pages
    shape: Shape
    kernel: Kernel
    rows: Tensor | slice
    work: list[Work]
    """For each page of a block."""

    def attend(self, place: KvPlace, query: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
        page, plane = self.pages.locate(place.lanes[0])
        return launch(self.kernel, self.shape, self.work[page], plane, query, scale, sinks)


class CpuPlan(PortablePlan):
    @staticmethod
    def fits(pages: Pages, view: View) -> bool:
        """The view's KV must fill one lane."""
        return view.kv_shape[2] % LANES == 0 and has_kernels(pages.device, pages.geometry.dtype)

    def __init__(self, pages: Pages, spans: list[Span], view: View) -> None:
        _, kv_heads, dimensions = view.kv_shape
        self._shape = Shape(pages.geometry.dtype, kv_heads, view.heads_per_kv_head, dimensions, view.has_sinks)
        self._token_kernel = compile_token_attention(self._shape)  # Even for a prompt, so that the warm-up pays.
        super().__init__(pages, spans, view)

    def _plan_long(self, long: list[Queries]) -> None:
        if has_tiles(self._pages.device, self._pages.geometry.dtype):
            self._plan_in_place(long, compile_tile_attention(self._shape), GROUP_ROWS)
        else:
            super()._plan_long(long)

    def _plan_unshared(self, short: list[Queries]) -> None:
        self._plan_in_place(short, self._token_kernel, self._view.heads_per_kv_head)

    def _plan_in_place(self, spans: list[Queries], kernel: Kernel, group_rows: int) -> None:
        view, to_device, columns = self._view, self._pages.to_device, 0
        rows: list[int] = []
        seen: list[tuple[int, int]] = []
        groups: list[tuple[int, int]] = []
        for row, start, end, slots in spans:
            columns += slots.shape[1]
            first_row, end_row = len(rows) * view.heads_per_kv_head, (len(rows) + end - start) * view.heads_per_kv_head
            groups += [(at, min(at + group_rows, end_row)) for at in range(first_row, end_row, group_rows)]
            seen += [(columns - end + view.first_seen(at), columns - end + at + 1) for at in range(start, end)]
            rows += range(row, row + end - start)
        joined = to_device(np.concatenate([span.slots for span in spans], axis=1)).contiguous()
        tables = [to_device(np.array(table, np.int64)) for table in (seen, groups)]
        work = [Work(slots, *tables) for slots in joined]
        self._parts.append(_InPlace(self._pages, self._shape, kernel, self._select(np.array(rows)), work))
