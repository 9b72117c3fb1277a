"""Carries the recurrent states of a step's chunks through their tokens, and saves them on the way.

Each chunk is cut into *pieces*, counted from its end so that the last piece has all its drafts. Pieces of different
chunks run side by side, as a *wave*. A layer leaves a *record* of a wave, from which the state after any number of
a piece's tokens follows in one product. So a save needs no cut, and a rejected draft no undoing: a wave with drafts
writes nothing until `settle` knows where each sequence stands.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from warmroute_workers.cache.sequence import Chunk
from warmroute_workers.engine.delta_rule import DeltaRule, ScanRecord
from warmroute_workers.engine.pages import Pages

_PIECE_TOKENS = 64
_SHORT_TOKENS = 8
"""Pieces up to this length get waves of their own, so that decoding is not padded to the length of a prefill."""

_WAVE_GATHERS = 4
"""A wave's states may take this many times the bytes that attention gathers at once."""


class States(Protocol):
    """What all recurrent layers share in one step. The model hands it to them as a keyword argument."""

    def run(self, layer: int, inputs: Tensor, rule: DeltaRule) -> Tensor:
        """Takes [token, feature] and returns [token, head, dimension]."""

    def settle(self, computed_tokens: list[int]) -> None:
        """Leave each chunk's working state after that many tokens of its sequence."""


class _Piece(NamedTuple):
    number: int
    """Its chunk's."""
    row: int
    start: int
    end: int


@dataclass(frozen=True)
class _Writes:
    pieces: Tensor
    tokens: Tensor
    cells: dict[int, Tensor]


@dataclass(frozen=True)
class _Wave:
    pieces: list[_Piece]
    rows: Tensor
    """[piece, token]. A shorter piece repeats its last row, which no real token looks back on."""
    real: Tensor
    """The places in the flattened `rows` that are no padding."""
    real_rows: Tensor
    cells: dict[int, Tensor]
    fresh: Tensor | None
    """Which pieces start their sequence, if any does."""
    writes: _Writes | None
    """None if they wait for the drafts to be verified."""
    records: dict[int, ScanRecord]


class StateStep:
    """`States` in torch's own operations."""

    def __init__(self, pages: Pages, chunks: list[Chunk]) -> None:
        self._pages = pages
        self._chunks = chunks
        self._waves: list[_Wave] = []
        group = pages.geometry.state_group
        if group is not None:
            self._blocks = [chunk.sequence.block_tables[group][0] for chunk in chunks]
            self._waves = [self._plan_wave(pieces) for pieces in self._cut()]

    def run(self, layer: int, inputs: Tensor, rule: DeltaRule) -> Tensor:
        result = None
        for wave in self._waves:
            states = self._read(wave, layer)
            outputs, record = rule.scan(inputs[wave.rows].float(), states)
            if wave.writes:
                self._write(wave.writes, layer, states, record)
            else:
                wave.records[layer] = record
            if result is None:
                result = outputs.new_empty((len(inputs), *outputs.shape[2:]))
            result[wave.real_rows] = outputs.flatten(0, 1)[wave.real]
        assert result is not None
        return result.to(inputs.dtype)

    def settle(self, computed_tokens: list[int]) -> None:
        for wave in self._waves:
            if not wave.writes:
                pieces = [piece._replace(end=min(piece.end, computed_tokens[piece.number])) for piece in wave.pieces]
                writes = self._plan_writes(pieces)
                for layer, record in wave.records.items():
                    self._write(writes, layer, self._read(wave, layer), record)

    def _cut(self) -> list[list[_Piece]]:
        """The pieces of each wave, in the order in which they must run."""
        size = max(_PIECE_TOKENS, *(len(chunk.drafts) + 1 for chunk in self._chunks))
        rounds: dict[tuple[int, bool], list[_Piece]] = {}
        first_rows = accumulate((chunk.tokens for chunk in self._chunks), initial=0)
        for number, (chunk, row) in enumerate(zip(self._chunks, first_rows, strict=False)):
            for following, end in enumerate(range(chunk.start + chunk.tokens, chunk.start, -size)):
                start = max(chunk.start, end - size)
                piece = _Piece(number, row + start - chunk.start, start, end)
                rounds.setdefault((following, end - start <= _SHORT_TOKENS), []).append(piece)
        state_bytes = self._pages.geometry.state_floats * torch.float32.itemsize
        width = max(1, _WAVE_GATHERS * self._pages.gather_bytes // state_bytes)
        ordered = [rounds[key] for key in sorted(rounds, reverse=True)]
        return [pieces[first : first + width] for pieces in ordered for first in range(0, len(pieces), width)]

    def _plan_wave(self, pieces: list[_Piece]) -> _Wave:
        _, first_rows, starts, ends = torch.tensor(pieces).T[:, :, None]
        device = self._pages.device
        offsets = torch.arange(int((ends - starts).max()))
        rows = first_rows + torch.minimum(offsets, ends - starts - 1)
        real = (offsets < ends - starts).flatten().nonzero()[:, 0]
        has_drafts = any(piece.end > self._chunks[piece.number].end for piece in pieces)
        return _Wave(
            pieces,
            rows.to(device),
            real.to(device),
            rows.flatten()[real].to(device),
            cells=self._pages.state_cells([self._blocks[piece.number] for piece in pieces]),
            fresh=None if starts.all() else (starts == 0).to(device),
            writes=None if has_drafts else self._plan_writes(pieces),
            records={},
        )

    def _plan_writes(self, pieces: list[_Piece]) -> _Writes:
        writes = [
            (place, position - piece.start, block)
            for place, piece in enumerate(pieces)
            for position, block in (*self._chunks[piece.number].saves, (piece.end, self._blocks[piece.number]))
            if piece.start < position <= piece.end
        ]
        places, tokens, blocks = zip(*writes, strict=True)
        indices = torch.tensor([places, tokens], device=self._pages.device)
        return _Writes(indices[0], indices[1], self._pages.state_cells(blocks))

    def _read(self, wave: _Wave, layer: int) -> Tensor:
        states = self._pages.read_states(wave.cells[layer])
        return states if wave.fresh is None else states.masked_fill_(wave.fresh, 0)

    def _write(self, writes: _Writes, layer: int, states: Tensor, record: ScanRecord) -> None:
        before = states if len(writes.pieces) == len(states) else states[writes.pieces]
        self._pages.write_states(writes.cells[layer], record.states_after(before, writes.pieces, writes.tokens))
