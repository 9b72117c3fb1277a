"""A runner with a time model in place of tensors. It needs no weights, and its output means nothing."""

import time
import zlib
from collections.abc import Callable
from weakref import WeakKeyDictionary

from warmroute_proto.link.jobs import Speeds
from warmroute_proto.token_ids import pack_ids
from warmroute_workers.cache.pool import Block
from warmroute_workers.cache.scheduler import StepLimits
from warmroute_workers.cache.sequence import Chunk, Sequence
from warmroute_workers.core.draws import draw_key
from warmroute_workers.core.speed_meter import count_work

SIMULATED_CACHE_TOKENS = 430_000
SIMULATED_LIMITS = StepLimits(tokens=8192, sequences=1024)
SIMULATED_TOKEN_BYTES = 2**17
"""What tiers count for a token's KV: that of an 8B model."""

SIMULATED_PAYLOAD_BYTES = 16
"""What a block really takes in a tier."""


def step_seconds(speeds: Speeds, chunks: list[Chunk]) -> float:
    draft_tokens = sum(len(chunk.drafts) for chunk in chunks)
    return count_work(chunks).seconds(speeds) + draft_tokens * speeds.prefill_token_seconds


class SimulatedMemory:
    """Has no KV, so its blocks are all alike."""

    kv_format = "simulated"

    def __init__(self, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self._payload = memoryview(bytes(SIMULATED_PAYLOAD_BYTES))

    def reserve_copies(self, _block_bytes: int, _count: int, /) -> None:
        pass

    def read_block(self, _block: Block, /) -> memoryview:
        return self._payload

    def write_block(self, _block: Block, _payload: memoryview, /) -> None:
        pass


class SimulatedRunner:
    """Each token is a function of the adapter, the context and, unless the sequence is greedy, its random draw."""

    capabilities: frozenset[str] = frozenset()

    def __init__(
        self, vocab_size: int, context_tokens: int, speeds: Speeds, elapse: Callable[[float], None] = time.sleep
    ) -> None:
        self.vocab_size = vocab_size
        self.context_tokens = context_tokens
        self._speeds = speeds
        self._elapse = elapse
        self._checksums: WeakKeyDictionary[Sequence, tuple[int, int]] = WeakKeyDictionary()

    def run(self, chunks: list[Chunk]) -> list[list[int]]:
        self._elapse(step_seconds(self._speeds, chunks))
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
