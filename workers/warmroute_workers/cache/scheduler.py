"""Decides which tokens run in each step.

Rules:

- Running sequences go first, oldest first. What is left of the step admits waiting ones, in order of arrival.
  A prompt that is longer than the step runs in chunks.
- A running sequence that needs a block and finds none preempts the youngest, which may be itself. That one
  returns to the head of the queue, and later resumes from whatever of its blocks is still cached.
- A sequence whose next block is being computed for another one stays in the queue, and then hits that block.
- While one sample scores its prompt, its siblings stay in the queue, so that no output overtakes the scores.
"""

from collections import OrderedDict
from dataclasses import dataclass

from warmroute_index.hit_rule import chain_hit_tokens
from warmroute_workers.cache.manager import CacheManager
from warmroute_workers.cache.sequence import Chunk, Sequence


@dataclass(frozen=True)
class StepLimits:
    tokens: int
    sequences: int

    def __post_init__(self) -> None:
        if not 1 <= self.sequences <= self.tokens:
            raise ValueError("a step needs at least one token for each sequence that may run")


class Scheduler:
    def __init__(self, cache: CacheManager, limits: StepLimits) -> None:
        self.cache = cache
        self.limits = limits
        self.preemptions = 0
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._running: OrderedDict[Sequence, None] = OrderedDict()

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._running

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence, which must fit the cache when it runs alone."""
        self._waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        self._running.pop(sequence, None)
        self.cache.release(sequence)

    def schedule(self) -> list[Chunk]:
        """Plan a step. Every chunk has its blocks; call `cache.advance` for each once it has run."""
        chunks: list[Chunk] = []
        budget, preemptions = self.limits.tokens, self.preemptions
        for sequence in list(self._running):
            chunk = self._next_chunk(sequence, budget)
            while sequence in self._running and not self.cache.grow(sequence, chunk.end):
                self._preempt_youngest()
            if sequence in self._running:
                chunks.append(chunk)
                budget -= chunk.end - chunk.start
        if self._waiting and budget and self.preemptions == preemptions:
            self._admit(chunks, budget)
        return chunks

    def _admit(self, chunks: list[Chunk], budget: int) -> None:
        in_progress = {digest for chunk in chunks for digest in self._uncomputed_digests(chunk.sequence)}
        admitted = []
        for sequence in self._waiting:
            if not budget or len(self._running) == self.limits.sequences:
                break
            if sequence.awaits_scorer:
                continue
            hit = self.cache.hit_tokens(sequence)
            if self._hit_will_grow(sequence, hit, in_progress):
                continue
            if not self.cache.admit(sequence, hit):
                break
            if sequence.cached_tokens is None:
                sequence.cached_tokens = hit
            chunk = self._next_chunk(sequence, budget)
            self.cache.grow(sequence, chunk.end)
            chunks.append(chunk)
            budget -= chunk.end - chunk.start
            in_progress.update(self._uncomputed_digests(sequence))
            self._running[sequence] = None
            admitted.append(sequence)
        for sequence in admitted:
            del self._waiting[sequence]

    def _next_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        start = sequence.computed_tokens
        return Chunk(sequence, start, min(len(sequence.token_ids), start + budget))

    def _preempt_youngest(self) -> None:
        sequence, _ = self._running.popitem()
        self.cache.release(sequence)
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _uncomputed_digests(self, sequence: Sequence) -> list[bytes]:
        return sequence.digests[sequence.computed_tokens // self.cache.layout.hash_unit_tokens :]

    def _hit_will_grow(self, sequence: Sequence, hit: int, in_progress: set[bytes]) -> bool:
        layout = self.cache.layout
        longer = hit + layout.alignment_tokens
        unit = longer // layout.hash_unit_tokens - 1
        return (
            unit < len(sequence.digests)
            and sequence.digests[unit] in in_progress
            and chain_hit_tokens(layout, sequence.hit_rule_tokens, longer) > hit
        )
