"""Starts a decode step before the host has the tokens of the step before, which it takes from the device.

    device   | step 1   | step 2   | step 3   |
    host       start 2    start 3    start 4
               wait for 1 wait for 2 wait for 3, then detokenize and schedule

The device thus never waits for Python. A sequence that turns out to have ended has run one token too many. That
wrote one slot past its computed tokens, which no cache entry covers, and before any later owner of the block ran.
"""

from typing import NamedTuple

import numpy as np
import torch

from warmroute_workers.cache.sequence import Chunk, Sequence
from warmroute_workers.engine.forward import Forward
from warmroute_workers.engine.host_copy import HostCopy
from warmroute_workers.engine.model import Model
from warmroute_workers.engine.picker import Drawn, Picker


class _Flight(NamedTuple):
    """A decode step that has been queued on the device."""

    rows: dict[Sequence, int]
    drawn: Drawn


class RunAhead:
    def __init__(self, model: Model, forward: Forward, picker: Picker) -> None:
        self._model = model
        self._forward = forward
        self._picker = picker
        self._flight: _Flight | None = None

    def run(self, chunks: list[Chunk]) -> list[list[int]] | None:
        """Each chunk's token, or None for a step that neither was promised nor makes a promise."""
        flight, self._flight = self._flight, None
        followed = [Chunk(chunk.sequence, chunk.end, chunk.end + 1) for chunk in chunks if chunk.is_followed]
        if flight is None or not all(chunk.sequence in flight.rows for chunk in chunks):
            if not followed:
                return None
            flight = self._start(chunks, None)
        following = self._start(followed, flight) if followed else None
        tokens, scores = flight.drawn.read()
        self._flight = following
        rows = [flight.rows[chunk.sequence] for chunk in chunks]
        for chunk, row in zip(chunks, rows, strict=True):
            if row in scores:
                chunk.sequence.scores.append(scores[row])
        return [[tokens[row]] for row in rows]

    def _start(self, chunks: list[Chunk], before: _Flight | None) -> _Flight:
        sequences = [chunk.sequence for chunk in chunks]
        count, upload, host = len(sequences), self._forward.upload, HostCopy()
        planned = self._forward.plan(chunks, [sequence.token_ids[-1] for sequence in sequences])
        draw = self._picker.plan_draw(sequences, [[]] * count, host, unseen_tokens=1 if before else 0)
        sources = before and upload.add(np.array([before.rows[sequence] for sequence in sequences], np.int64))
        upload.send()
        if before:
            assert sources is not None
            torch.index_select(before.drawn.tokens, 0, sources, out=planned.token_ids[:count])
        # The pass has told the adapters which rows are theirs, and the head takes the same rows.
        drawn = draw(self._model.head(planned.run().last[:count]))
        host.start()
        return _Flight(dict(zip(sequences, range(count), strict=True)), drawn)
