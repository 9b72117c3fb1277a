"""A step's pass through the model's layers. It is planned on the host first, and run once its inputs are sent."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from warmroute_workers.cache.sequence import Chunk
from warmroute_workers.engine.attention import PagedStep, Planner
from warmroute_workers.engine.decoders import Hidden
from warmroute_workers.engine.model import Model
from warmroute_workers.engine.pages import Pages
from warmroute_workers.engine.spans import Span
from warmroute_workers.engine.states import StateStep
from warmroute_workers.engine.upload import Upload


class Pass(NamedTuple):
    token_ids: Tensor
    """They may be overwritten on the device before `run`."""
    run: Callable[[], Hidden]
    """The result may have rows of padding at its end, and is valid until the next pass runs."""
    settle: Callable[[list[int]], None]
    """Leaves each chunk's recurrent state after that many tokens of its sequence."""


class Forward:
    """For a CPU, and for a GPU without kernels."""

    def __init__(self, model: Model, pages: Pages) -> None:
        self.upload = Upload(pages.device)
        self.planner = Planner(pages)
        self._model = model

    def plan(self, chunks: list[Chunk], token_ids: list[int]) -> Pass:
        """This begins the step's upload. `token_ids` are those of all chunks, with their drafts."""
        spans = spans_of(chunks)
        positions = [position for span in spans for position in range(span.start, span.end)]
        inputs = self.upload.add(np.array([token_ids, positions], np.int64))
        states = StateStep(self.planner.pages, chunks)
        assign_adapters = self._plan_adapters(chunks)

        def run() -> Hidden:
            assign_adapters()
            return self._model.decoder(inputs[0], inputs[1], PagedStep(self.planner, spans), states)

        return Pass(inputs[0], run, states.settle)

    def _plan_adapters(self, chunks: list[Chunk]) -> Callable[[], None]:
        return self._model.lora.plan(((chunk.sequence.adapter, chunk.tokens) for chunk in chunks), self.upload)


def spans_of(chunks: list[Chunk]) -> list[Span]:
    return [Span(chunk.sequence.block_tables, chunk.start, chunk.end + len(chunk.drafts)) for chunk in chunks]
