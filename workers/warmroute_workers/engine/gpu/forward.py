"""A step's pass through the layers with the kernels, in a form that a CUDA graph could replay.

Small steps are padded to one of a few sizes. All inputs of a size lie at fixed addresses, and no launch depends on
their values. No graph is captured, so each kernel is still launched from Python.
"""

import numpy as np

from warmroute_workers.cache.sequence import Chunk
from warmroute_workers.engine.attention import PagedStep, Path, Planner
from warmroute_workers.engine.decoders import Hidden
from warmroute_workers.engine.forward import Forward, Pass, spans_of
from warmroute_workers.engine.gpu.attention_check import kernel_passes
from warmroute_workers.engine.gpu.attention_plan import KernelPlan
from warmroute_workers.engine.gpu.batch import Batch, Padding
from warmroute_workers.engine.gpu.states import KernelStateStep
from warmroute_workers.engine.gpu.tables import BlockTables
from warmroute_workers.engine.model import Model
from warmroute_workers.engine.pages import Pages
from warmroute_workers.engine.portable_attention import PortablePlan
from warmroute_workers.engine.spans import Plan, Span, View
from warmroute_workers.engine.states import States, StateStep
from warmroute_workers.engine.upload import StagedUpload

_DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256)
_MIXED_SIZES = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512)
"""For drafts, and for the short prefill of a warm prompt. A longer step hides its launches behind its own work."""


class KernelPlanner(Planner):
    def __init__(self, tables: BlockTables) -> None:
        super().__init__(tables.pages)
        self.kernel_views: list[View] = []
        self._tables = tables

    def _fastest_path(self, view: View) -> Path:
        if not kernel_passes(view, self.pages.geometry, self.pages.device):
            return PortablePlan
        self.kernel_views.append(view)
        return self._plan_late

    def _plan_late(self, _: Pages, spans: list[Span], view: View) -> Plan:
        """For a view that was not planned with its step: in the very first one, or a draft head's."""
        plan = KernelPlan(Batch(self._tables, spans), view)
        self._tables.upload.send()
        return plan


class KernelForward(Forward):
    planner: KernelPlanner

    def __init__(self, model: Model, pages: Pages, sequences: int, longest_tokens: int) -> None:
        super().__init__(model, pages)
        self.upload = StagedUpload(pages.device)
        self._tables = BlockTables(pages, self.upload, sequences, longest_tokens)
        self.planner = KernelPlanner(self._tables)
        self.views: list[View] = []
        """Those of the model's own layers that take the kernel. They are known once it has run."""
        self.has_only_kernels = False
        """Whether that is all of them. The portable path knows no padding."""

    def plan(self, chunks: list[Chunk], token_ids: list[int]) -> Pass:
        self.upload.begin()
        sequences = [chunk.sequence for chunk in chunks]
        self._tables.assign_rows(sequences)
        spans = spans_of(chunks)
        batch = Batch(self._tables, spans, self._choose_padding(chunks, len(token_ids)))
        inputs = np.zeros((2, batch.tokens), np.int64)
        inputs[0, : len(token_ids)] = token_ids
        inputs[1, : len(token_ids)] = batch.positions

        # What the layers read comes first, so that it keeps its addresses.
        own_ids, positions = self.upload.add(inputs[0]), self.upload.add(inputs[1])
        step = PagedStep(self.planner, spans, plans={view: KernelPlan(batch, view) for view in self.views})
        pages = self.planner.pages
        states: States = KernelStateStep(batch, chunks) if pages.geometry.state_layers else StateStep(pages, [])
        update_tables = self._tables.plan_update(sequences)
        assign_adapters = self._plan_adapters(chunks)

        def run() -> Hidden:
            update_tables()
            assign_adapters()
            return self._model.decoder(own_ids, positions, step, states)

        return Pass(own_ids, run, states.settle)

    def _choose_padding(self, chunks: list[Chunk], tokens: int) -> Padding | None:
        """None for a step that could not be replayed, or is too long to gain by it."""
        if not self.has_only_kernels:
            return None
        if any(chunk.sequence.adapter for chunk in chunks):
            return None
        if self.planner.pages.geometry.state_layers and any(chunk.drafts for chunk in chunks):
            return None
        is_decode = tokens == len(chunks)
        sizes = _DECODE_SIZES if is_decode else _MIXED_SIZES
        return next((Padding(size, is_decode) for size in sizes if size >= tokens), None)
