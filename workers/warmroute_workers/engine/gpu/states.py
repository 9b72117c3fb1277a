"""Carries the recurrent states of a step's chunks through their tokens, with the kernels.

A chunk with drafts leaves its working state alone at first. Once `settle` knows how many were accepted, its tokens
are scanned again up to there.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr

from warmroute_workers.cache.sequence import Chunk
from warmroute_workers.engine.delta_rule import DeltaRule
from warmroute_workers.engine.gpu.batch import Batch, as_records
from warmroute_workers.engine.gpu.kernels.delta_rule import Cells, Sizes, convolve, keep_inputs, scan

_CONVOLVED_VALUES = 1024
_KEPT_CHANNELS = 512
_DECODE_TILE = (32, 4)
_PREFILL_TILE = (8, 1)
"""The columns and the warps of a program that scans. In a long scan, one warp never has to wait for another."""


class KernelStateStep:
    def __init__(self, batch: Batch, chunks: list[Chunk]) -> None:
        """Plan this last. Its saves vary in number, so no array behind them keeps its address."""
        self._batch = batch
        self._traces: list[tuple[int, DeltaRule, Tensor, Tensor]] = []
        self._has_drafts = np.array([bool(chunk.drafts) for chunk in chunks], bool)
        is_decode = batch.padding.is_decode if batch.padding else len(chunks) == batch.tokens
        self._tile_values, self._warps = _DECODE_TILE if is_decode else _PREFILL_TILE

        upload = batch.tables.upload
        counts = np.array([len(chunk.saves) for chunk in chunks], np.int64)
        spans = as_records(
            batch.tokens if batch.padding else len(chunks),
            *(batch.lengths, batch.first_tokens, batch.starts, batch.table_rows),
            *(counts.cumsum() - counts, counts, ~self._has_drafts, 0),
        )
        self._spans = upload.add(spans)
        self._token_spans = upload.add(as_records(batch.tokens, batch.token_spans, fill=-1))
        saves = [(position, *block) for chunk in chunks for position, block in chunk.saves]
        self._saves = upload.add(np.array(saves or [(0,)], np.int32))

    def run(self, layer: int, inputs: Tensor, rule: DeltaRule) -> Tensor:
        if rule.activation != "silu":
            raise ValueError(f"a recurrent layer's hidden_act must be 'silu' on a GPU, not {rule.activation!r}")
        mixed = inputs.new_empty(inputs.shape, dtype=torch.float32)
        tile_dimensions = next_power_of_2(rule.key_dimensions)
        tile_groups = max(1, _CONVOLVED_VALUES // tile_dimensions)
        convolve[len(inputs), cdiv(rule.channels, tile_groups * rule.key_dimensions)](
            *(mixed, inputs, rule.taps, rule.decay_rates, rule.decay_bias, self._token_spans, self._spans),
            token_stride=inputs.stride(0),
            tile_groups=tile_groups,
            tile_dimensions=tile_dimensions,
            tile_heads=next_power_of_2(rule.heads),
            **self._describe(layer, rule),
        )
        if self._has_drafts.any():
            self._traces.append((layer, rule, inputs, mixed))
        return self._advance(self._spans, layer, rule, inputs, mixed)

    def settle(self, computed_tokens: list[int]) -> None:
        if not self._traces:
            return
        batch, upload = self._batch, self._batch.tables.upload
        fields = (np.array(computed_tokens) - batch.starts, batch.first_tokens, batch.starts, batch.table_rows)
        spans = upload.add(as_records(len(computed_tokens), *fields, 0, 0, 1, 0)[self._has_drafts])
        upload.send()
        for trace in self._traces:
            self._advance(spans, *trace)

    def _advance(self, spans: Tensor, layer: int, rule: DeltaRule, inputs: Tensor, mixed: Tensor) -> Tensor:
        make = inputs.new_zeros if self._batch.padding else inputs.new_empty
        output = make((len(inputs), rule.heads, rule.value_dimensions))
        states = self._describe(layer, rule)
        scan[cdiv(rule.value_dimensions, self._tile_values), rule.heads, len(spans)](
            *(output, mixed, spans, self._saves),
            tile_keys=next_power_of_2(rule.key_dimensions),
            tile_values=self._tile_values,
            num_warps=self._warps,
            **states,
        )
        keep_inputs[cdiv(rule.channels, _KEPT_CHANNELS), len(spans)](
            *(inputs, spans, self._saves),
            token_stride=inputs.stride(0),
            tile_held=next_power_of_2(len(rule.taps) - 1),
            tile_channels=_KEPT_CHANNELS,
            **states,
        )
        return output

    def _describe(self, layer: int, rule: DeltaRule) -> dict[str, Any]:
        """The arguments that tell a kernel the shape of a layer's states, and where they lie."""
        tables = self._batch.tables
        pages, geometry = tables.pages, tables.pages.geometry
        assert geometry.state_group is not None
        cells = (pages.cells.shape[1], pages.lane_cells, geometry.planes, geometry.block_pages[geometry.state_group])
        sizes = (rule.key_heads, rule.heads, rule.key_dimensions, rule.value_dimensions, rule.channels, len(rule.taps))
        return {
            "memory": pages.cells,
            "tables": tables.start_of(geometry.state_group),
            "table_stride": tables.row_stride,
            "first_cell": geometry.state_layers.index(layer) * geometry.layer_cells,
            "total_pages": pages.total_pages,
            "cells": Cells(*map(constexpr, cells)),
            "sizes": Sizes(*map(constexpr, sizes)),
        }
