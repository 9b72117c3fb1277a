"""From a step's hidden states to what its callers get: the scores of their prompts, and their next tokens."""

from collections.abc import Callable, Iterator
from itertools import accumulate

import numpy as np
from torch import Tensor

from warmroute_proto.link.jobs import Score
from warmroute_workers.cache.sequence import Chunk
from warmroute_workers.engine.host_copy import HostCopy
from warmroute_workers.engine.logprobs import score
from warmroute_workers.engine.model import Model
from warmroute_workers.engine.picker import Picker
from warmroute_workers.engine.upload import Upload


class Readout:
    """Making one adds what it needs to the step's upload."""

    def __init__(self, chunks: list[Chunk], model: Model, picker: Picker, upload: Upload, slice_rows: int) -> None:
        """Prompts are scored `slice_rows` at a time."""
        self._chunks = chunks
        self._model = model
        self._upload = upload
        self._slice_rows = slice_rows
        self._host = HostCopy()
        self._drawing: list[Chunk] = []
        self._scored: list[tuple[Chunk, int, Tensor]] = []
        rows: list[int] = []
        for chunk, row_end in zip(chunks, accumulate(chunk.tokens for chunk in chunks), strict=True):
            if chunk.sequence.score_from is not None and (positions := chunk.scored_positions):
                token_ids = np.array(chunk.sequence.token_ids[positions.start : positions.stop], np.int64)
                first_row = row_end - chunk.tokens + positions.start - 1 - chunk.start
                self._scored.append((chunk, first_row, upload.add(token_ids)))
            if chunk.draws_token:
                self._drawing.append(chunk)
                rows += range(row_end - len(chunk.drafts) - 1, row_end)
        runs = ((chunk.sequence.adapter, len(chunk.drafts) + 1) for chunk in self._drawing)
        self._assign_adapters = model.lora.plan(runs, upload)
        if self._drawing:
            self._rows = upload.add(np.array(rows, np.int64))
            self._verify = picker.plan_verify(self._drawing, self._host)

    def run(self, hidden: Tensor) -> list[list[int]]:
        """Returns each chunk's new tokens, and leaves scores with the sequences."""
        scored = [
            (chunk.sequence, read)
            for chunk, first_row, token_ids in self._scored
            for read in self._score_prompt(chunk, hidden[first_row : first_row + len(token_ids)], token_ids)
        ]
        self._assign_adapters()
        outputs = iter(self._verify(self._model.head(hidden[self._rows])) if self._drawing else [])
        for sequence, read in scored:  # Only now, so that they come to the host with the tokens.
            sequence.add_prompt_scores(read())
        return [next(outputs) if chunk.draws_token else [] for chunk in self._chunks]

    def _score_prompt(self, chunk: Chunk, hidden: Tensor, token_ids: Tensor) -> Iterator[Callable[[], list[Score]]]:
        for rows, own_ids in zip(hidden.split(self._slice_rows), token_ids.split(self._slice_rows), strict=True):
            self._model.lora.plan([(chunk.sequence.adapter, len(rows))], self._upload)()  # One run needs no upload.
            top_counts = [chunk.sequence.sampling.logprobs or 0] * len(rows)
            yield score(self._model.head(rows), own_ids, top_counts, self._host)
