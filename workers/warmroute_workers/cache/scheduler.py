"""Decides which tokens run in each step.

Rules:

- Running sequences go first, oldest first. What is left of the step admits waiting ones, in order of arrival.
  A prompt that is longer than the step runs in chunks.
- A running sequence that needs a block and finds none preempts the youngest, which may be itself. That one
  returns to the head of the queue, and later resumes from whatever of its blocks is still cached.
- A sequence whose prefix is being computed for another one stays in the queue, and then hits it. The other
  keeps a window or a state where the two part. It learns of that place as soon as both are here, since a long
  prefill leaves no step to the queue until it is past.
- A sequence whose prefix lies in host memory, on the disk or with a peer keeps its place in the queue while the loader
  fetches that. Others pass it.
- Drafts ride with their sequence's last token, as far as the step has tokens to spare.
- While one sample scores its prompt, its siblings stay in the queue, so that no output overtakes the scores.
- For a runner that can run ahead, a step that only decodes comes with a *promise*: each sequence has the slot for
  its next token, and the next step admits no one. So an arrival waits one step longer, and no work is thrown away.
"""

from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass
from itertools import product

from warmroute_index.hit_rule import chain_hit_tokens
from warmroute_index.layout import DraftMode
from warmroute_workers.cache.loader import Loader, Readiness
from warmroute_workers.cache.manager import CacheManager
from warmroute_workers.cache.sequence import Chunk, Sequence

_PATIENCE_STEPS = 16
"""How many promises pass before a queue that could not move is tried again, if no sequence comes or goes."""


@dataclass(frozen=True)
class StepLimits:
    tokens: int
    sequences: int
    runs_ahead: bool = False
    """Whether the runner can start a decode step before the host has the tokens of the one before."""

    def __post_init__(self) -> None:
        if not 1 <= self.sequences <= self.tokens:
            raise ValueError("a step needs at least one token for each sequence that may run")


class Scheduler:
    def __init__(
        self, cache: CacheManager, limits: StepLimits, draft_tokens: int = 0, loader: Loader | None = None
    ) -> None:
        """`draft_tokens` is the most that one step verifies for a sequence."""
        self.cache = cache
        self.limits = limits
        self.loader = loader
        self.draft_tokens = draft_tokens
        # After a step, a draft head writes the KV of the new token and of its own guesses.
        self._head_tokens = 0 if cache.layout.draft_mode is DraftMode.NONE else draft_tokens + 1
        self.preemptions = 0
        self._is_settled = False  # Whether the last step was planned without a preemption or an admission.
        self._has_promised = False
        self._patience_steps = 0
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._running: OrderedDict[Sequence, None] = OrderedDict()

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._running

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence, which must fit the cache when it runs alone."""
        self._waiting[sequence] = None
        self._patience_steps = 0
        if retention := self.cache.retention:
            for ahead in self._running:
                retention.keep_parting(ahead, sequence)

    def remove(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        self._running.pop(sequence, None)
        self._patience_steps = 0
        if self.loader:
            self.loader.forget(sequence)
        self.cache.release(sequence)

    def schedule(self) -> list[Chunk]:
        """Plan a step. Every chunk has its blocks; call `cache.advance` for each once it has run."""
        if self.loader and self.loader.advance():
            self._patience_steps = 0
        chunks: list[Chunk] = []
        budget, preemptions = self.limits.tokens, self.preemptions
        for number, sequence in enumerate(list(self._running), start=1):
            chunk = self._next_chunk(sequence, budget, later_sequences=len(self._running) - number)
            while sequence in self._running and not self.cache.grow(sequence, chunk.reserved_end):
                self._preempt_youngest()
            if sequence in self._running:
                chunks.append(chunk)
                budget -= chunk.tokens
        continuing = len(chunks)
        is_bound = self._has_promised and chunks
        if self._waiting and self.preemptions == preemptions and not is_bound:
            self._admit(chunks, budget)
            self._patience_steps = _PATIENCE_STEPS if len(chunks) == continuing else 0
        self._is_settled = self.preemptions == preemptions and len(chunks) == continuing
        self._has_promised = self.limits.runs_ahead and self._make_promise(chunks)
        if retention := self.cache.retention:  # Last, since saved states take only the room that is left.
            return [c._replace(saves=saves) if (saves := retention.plan_saves(c)) else c for c in chunks]
        return chunks

    def count_like_steps(self, chunks: list[Chunk]) -> int:
        """How many steps, from the one just planned on, only give each of its sequences one more token.

        Unless a sequence is added or removed meanwhile, they may run as one: append that many tokens to each
        sequence, and `cache.advance` it once. They stop where a block fills or an output must end.
        """
        if not (chunks and self._is_settled and self.cache.is_simple) or self.draft_tokens:
            return 1
        # A full block's hash exists a step before its KV does, and a waiting sequence may be after that block.
        size = self.cache.layout.hash_unit_tokens
        steps = stop = size - bool(self._waiting)
        for chunk in chunks:
            sequence = chunk.sequence
            if chunk.start < sequence.prompt_tokens or chunk.start + 1 != len(sequence.token_ids):
                return 1
            steps = min(steps, stop - chunk.start % size, sequence.longest_tokens - chunk.end)
        return max(1, steps)

    def _make_promise(self, chunks: list[Chunk]) -> bool:
        """Mark the chunks whose sequences go on, if that can be promised for all of them."""
        if not self._is_settled or (self._waiting and not self._patience_steps):
            return False
        going_on = []
        for number, chunk in enumerate(chunks):
            sequence = chunk.sequence
            is_decoding = sequence.prompt_tokens <= chunk.start == len(sequence.token_ids) - 1
            if not is_decoding or not sequence.draws_tokens or sequence.draws_by_output:
                return False
            if chunk.end + 1 < sequence.longest_tokens:
                going_on.append(number)
        if not all(self.cache.grow(chunks[number].sequence, chunks[number].end + 1) for number in going_on):
            return False
        for number in going_on:
            chunks[number] = chunks[number]._replace(is_followed=True)
        self._patience_steps = max(0, self._patience_steps - 1)
        return bool(going_on)

    def _admit(self, chunks: list[Chunk], budget: int) -> None:
        if not budget:
            return
        in_progress: dict[bytes, Sequence] = {}
        for chunk in chunks:
            self._note_progress(chunk.sequence, in_progress)
        admitted = []
        for sequence in self._waiting:
            if not budget or len(self._running) == self.limits.sequences:
                break
            if sequence.awaits_scorer or (self.loader and self.loader.holds_back(sequence)):
                continue
            hit = self.cache.hit_tokens(sequence)
            if in_progress and self._waits_for_prefix(sequence, hit, in_progress):
                continue
            tokens = self._reserved_end(sequence, len(sequence.token_ids))
            step_tokens = self.limits.tokens + self._head_tokens
            readiness = self.loader.prepare(sequence, hit, tokens, step_tokens) if self.loader else Readiness.READY
            if readiness is Readiness.LOADING:
                continue
            if readiness is Readiness.LOADED:
                hit = self.cache.hit_tokens(sequence)
            if readiness is Readiness.NO_ROOM or not self.cache.admit(sequence, hit, tokens, step_tokens):
                break
            if sequence.cached_tokens is None:
                sequence.cached_tokens = hit
            sequence.draft_ids = ()
            chunk = self._next_chunk(sequence, budget)
            self.cache.grow(sequence, chunk.reserved_end)
            chunks.append(chunk)
            budget -= chunk.tokens
            self._note_progress(sequence, in_progress)
            self._running[sequence] = None
            admitted.append(sequence)
        for sequence in admitted:
            del self._waiting[sequence]
        if retention := self.cache.retention:
            for ahead, follower in product(admitted, self._waiting):
                retention.keep_parting(ahead, follower)

    def _next_chunk(self, sequence: Sequence, budget: int, later_sequences: int = 0) -> Chunk:
        start, drafts = sequence.computed_tokens, sequence.draft_ids
        end = min(len(sequence.token_ids), start + budget)
        if drafts:
            # A grammar's mask exists for the next token only.
            limit = self.draft_tokens if sequence.allowed_tokens is None else 0
            spare_tokens = budget - (end - start) - later_sequences
            drafts = drafts[: max(0, min(limit, spare_tokens, sequence.longest_tokens - end - 1))]
        return Chunk(sequence, start, end, drafts, self._reserved_end(sequence, end + len(drafts)), sequence.copies)

    def _reserved_end(self, sequence: Sequence, end: int) -> int:
        return max(end, min(end + self._head_tokens, sequence.longest_tokens)) if self._head_tokens else end

    def _preempt_youngest(self) -> None:
        sequence, _ = self._running.popitem()
        self.cache.release(sequence)
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _note_progress(self, sequence: Sequence, in_progress: dict[bytes, Sequence]) -> None:
        for digest in sequence.digests[sequence.computed_tokens // self.cache.layout.hash_unit_tokens :]:
            in_progress.setdefault(digest, sequence)

    def _waits_for_prefix(self, sequence: Sequence, hit: int, in_progress: dict[bytes, Sequence]) -> bool:
        layout, digests = self.cache.layout, sequence.digests
        unit = layout.hash_unit_tokens
        units = self.cache.catalog.matched_tokens(sequence, hit) // unit
        # Another sequence may have computed units that no entry covers yet, up to a scheduler block of them.
        near = range(units, min(len(digests), units + layout.scheduler_block_tokens // unit + 1))
        first = next((at for at in near if digests[at] in in_progress), None)
        if first is None:
            return False
        shared_units = bisect_left(digests, True, first, key=lambda digest: digest not in in_progress)
        position = chain_hit_tokens(layout, sequence.hit_rule_tokens, shared_units * unit)
        ahead = in_progress[digests[shared_units - 1]]
        if position <= max(hit, ahead.latest_position):
            return False
        if retention := self.cache.retention:  # A follower that was preempted has not told it yet.
            retention.keep_parting(ahead, sequence)
        return True
