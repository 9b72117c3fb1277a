"""A runner with a time model in place of tensors. It needs no weights, and its output means nothing."""

import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from warmroute_proto.token_ids import pack_ids
from warmroute_workers.cache.sequence import Chunk, Sequence
from warmroute_workers.draws import draw_key


@dataclass(frozen=True)
class TimeModel:
    """The defaults stand for an 8B model on an H100."""

    step_seconds: float = 6e-3
    prefill_token_seconds: float = 27e-6
    prefill_pair_seconds: float = 1e-9
    """For each prefill token and each token before it."""
    decode_context_seconds: float = 43e-9
    """For each context token of a decoding sequence."""

    def seconds(self, chunks: list[Chunk]) -> float:
        seconds = self.step_seconds
        for chunk in chunks:
            tokens = chunk.end - chunk.start
            if tokens == 1 and chunk.start >= chunk.sequence.prompt_tokens:
                seconds += chunk.end * self.decode_context_seconds + len(chunk.drafts) * self.prefill_token_seconds
            else:
                mean_before = (chunk.start + chunk.end - 1) / 2
                seconds += tokens * (self.prefill_token_seconds + mean_before * self.prefill_pair_seconds)
        return seconds


class SimulatedRunner:
    """Each token is a function of the adapter, the context and, unless the sequence is greedy, its random draw."""

    capabilities: frozenset[str] = frozenset()

    def __init__(
        self,
        vocab_size: int,
        context_tokens: int,
        time_model: TimeModel,
        elapse: Callable[[float], None] = time.sleep,
    ) -> None:
        self.vocab_size = vocab_size
        self.context_tokens = context_tokens
        self._time_model = time_model
        self._elapse = elapse
        self._checksums: WeakKeyDictionary[Sequence, tuple[int, int]] = WeakKeyDictionary()

    def run(self, chunks: list[Chunk]) -> list[list[int]]:
        self._elapse(self._time_model.seconds(chunks))
        return [self._next_tokens(chunk.sequence, chunk.drafts) if chunk.draws_token else [] for chunk in chunks]

    def _next_tokens(self, sequence: Sequence, drafts: tuple[int, ...]) -> list[int]:
        summed_tokens, checksum = self._checksums.get(sequence) or (0, zlib.crc32(sequence.adapter.encode()))
        checksum = zlib.crc32(pack_ids(sequence.token_ids[summed_tokens:]), checksum)
        self._checksums[sequence] = (len(sequence.token_ids), checksum)
        tokens: list[int] = []
        while True:
            noise = draw_key(sequence, len(tokens)) if sequence.sampling.temperature else 0
            tokens.append((checksum + noise) % self.vocab_size)
            if len(tokens) > len(drafts) or tokens[-1] != drafts[len(tokens) - 1]:
                return tokens
            checksum = zlib.crc32(pack_ids(tokens[-1:]), checksum)
