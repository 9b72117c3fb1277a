"""A draft head's part in a step: it catches up with the tokens that the model has settled, then guesses the next.

The head's KV at position i comes from the model's features at i and from token i + 1. Where hashes look one token
ahead, it lies in slot i. Where a unit is dropped instead, it lies in slot i + 1, so that a block depends on its own
tokens alone; a hit at L then finds slot L in its copy of the dropped unit. The KV of guesses lies beyond the
computed tokens, where nothing is hashed, and the next step writes over it.
"""

from itertools import accumulate

import numpy as np
from torch import Tensor

from warmroute_index.layout import DraftMode
from warmroute_workers.cache.sequence import Chunk
from warmroute_workers.engine.attention import PagedStep
from warmroute_workers.engine.decoders import Hidden
from warmroute_workers.engine.eagle.head import Head
from warmroute_workers.engine.forward import Forward
from warmroute_workers.engine.lora import Lora
from warmroute_workers.engine.picker import Picker
from warmroute_workers.engine.spans import Span


class Drafter:
    def __init__(
        self, head: Head, forward: Forward, picker: Picker, lora: Lora, mode: DraftMode, draft_tokens: int
    ) -> None:
        self._head = head
        self._planner = forward.planner
        self._upload = forward.upload
        self._picker = picker
        self._lora = lora
        self._draft_tokens = draft_tokens
        self._shift = 1 if mode is DraftMode.DROP else 0

    def follow(self, chunks: list[Chunk], hidden: Hidden, outputs: list[list[int]]) -> None:
        """Call this after the model's pass, before `outputs` join their sequences. It sets their `draft_ids`."""
        spans: list[Span] = []
        token_ids: list[int] = []
        rows: list[int] = []
        guessing, last_rows = [], []
        first_rows = accumulate((chunk.tokens for chunk in chunks), initial=0)
        for chunk, output, row in zip(chunks, outputs, first_rows, strict=False):
            sequence = chunk.sequence
            sequence.draft_ids = ()
            following = sequence.token_ids[chunk.start + 1 : chunk.end + 1] + output
            count = min(len(following), self._room(chunk) - chunk.start)
            if count:
                spans.append(Span(sequence.block_tables, chunk.start, chunk.start + count))
                token_ids += following[:count]
                rows += range(row, row + count)
            if output and count == len(following) and sequence.allowed_tokens is None:
                guessing.append((chunk, output))
                last_rows.append(len(rows) - 1)
        if spans:
            features = self._head.features(hidden, self._send(rows))
            self._guess(guessing, self._advance(spans, token_ids, features)[last_rows])

    def _guess(self, guessing: list[tuple[Chunk, list[int]]], features: Tensor) -> None:
        """With the model's own settings and random draws, so that a head that knew its logits would never miss."""
        while guessing:
            sequences = [chunk.sequence for chunk, _ in guessing]
            pending = [[*output, *chunk.sequence.draft_ids] for chunk, output in guessing]
            # A head may use the model's lm_head.
            assign_adapters = self._lora.plan(((sequence.adapter, 1) for sequence in sequences), self._upload)
            pick = self._picker.plan_pick(sequences, pending)
            self._upload.send()
            assign_adapters()
            tokens = pick(self._head.logits(features)).tolist()
            rows, spans = [], []
            for row, (chunk, _) in enumerate(guessing):
                chunk.sequence.draft_ids += (tokens[row],)
                position = chunk.end + len(pending[row]) - 1
                if len(chunk.sequence.draft_ids) < self._draft_tokens and position < self._room(chunk):
                    rows.append(row)
                    spans.append(Span(chunk.sequence.block_tables, position, position + 1))
            guessing = [guessing[row] for row in rows]
            if rows:
                features = self._advance(spans, [tokens[row] for row in rows], features[rows])

    def _advance(self, spans: list[Span], token_ids: list[int], features: Tensor) -> Tensor:
        positions = [position for span in spans for position in range(span.start, span.end)]
        inputs = self._send([token_ids, positions])
        return self._head.advance(inputs[0], features, inputs[1], PagedStep(self._planner, spans, self._shift))

    def _send(self, integers: list[int] | list[list[int]]) -> Tensor:
        tensor = self._upload.add(np.array(integers, np.int64))
        self._upload.send()
        return tensor

    def _room(self, chunk: Chunk) -> int:
        """How many positions have a slot."""
        return chunk.reserved_end - self._shift
