"""Attention over the paged cache, for a step whose spans of tokens are packed into one row.

Each layer first writes the step's keys and values to their slots, then reads what each span may see. Only slots
that a sequence has written are ever read, padding included, so a NaN that another sequence left behind cannot leak
through a mask. For the same reason a rejected draft needs no undoing: its slot is written before it is read again.

A GPU reads through the Triton kernel. A CPU has kernels of its own for decode and, with AVX-512, for prefill. The
portable path does the rest.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from warmroute_workers.engine.cpu.support import has_kernels
from warmroute_workers.engine.pages import Pages
from warmroute_workers.engine.portable_attention import PortablePlan
from warmroute_workers.engine.spans import Plan, Span, View

Path = Callable[[Pages, list[Span], View], Plan]


class Planner:
    """Chooses a path for each view when it first sees it. That is in the warm-up, which runs every layer."""

    def __init__(self, pages: Pages) -> None:
        self.pages = pages
        self.paths: dict[View, Path] = {}

    def plan(self, spans: list[Span], view: View) -> Plan:
        if view not in self.paths:
            self.paths[view] = self._choose(view)
        return self.paths[view](self.pages, spans, view)

    def _choose(self, view: View) -> Path:
        geometry = self.pages.geometry
        kept = geometry.groups[view.group].window_tokens
        if kept and (view.window is None or view.window > kept):
            raise ValueError(f"a layer with a window of {view.window} is in a cache group that keeps {kept} tokens")
        if view.kv_shape != geometry.kv_shape:  # A draft head's KV may not fill one lane.
            return PortablePlan
        return self._fastest_path(view)

    def _fastest_path(self, view: View) -> Path:
        if not has_kernels(self.pages.device, self.pages.geometry.dtype):
            return PortablePlan
        from warmroute_workers.engine.cpu.plan import CpuPlan

        return CpuPlan if CpuPlan.fits(self.pages, view) else PortablePlan


class PagedStep:
    """What all attention layers share in one step. The model hands it to `paged_attention` as a keyword argument."""

    def __init__(
        self, planner: Planner, spans: list[Span], shift: int = 0, plans: dict[View, Plan] | None = None
    ) -> None:
        """The KV of a position lies `shift` slots after that position's own. Missing `plans` are made when needed."""
        self._planner, self._pages, self._spans, self._shift = planner, planner.pages, spans, shift
        self._plans = plans or {}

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
        place = self._pages.geometry.places[layer]
        view = View(place.group, place.shape, query.shape[1] // place.shape[1], window, sinks is not None, self._shift)
        if (plan := self._plans.get(view)) is None:
            plan = self._plans[view] = self._planner.plan(self._spans, view)
        plan.write(place, key_value)
        return plan.attend(place, query, scale, sinks)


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
