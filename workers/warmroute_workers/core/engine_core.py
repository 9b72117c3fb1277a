"""An engine without its threads and sockets: jobs go in, and each step is schedule, run, postprocess."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from warmroute_host.text_stream import Detokenizer, TextStream
from warmroute_index.hashing import packed_encoding
from warmroute_index.members import Adapter
from warmroute_proto.errors import EngineError, InvalidRequestError, ServingError, one_line
from warmroute_proto.link.jobs import Count, Delta, Gauges, Load, Sampling, Score, Submit, Update
from warmroute_proto.token_ids import unpack_ids
from warmroute_workers.cache.scheduler import Scheduler
from warmroute_workers.cache.sequence import Chunk, Sequence
from warmroute_workers.core.job_checks import check_job
from warmroute_workers.core.ngram import NgramDrafter
from warmroute_workers.core.speed_meter import TIMED_PREFILL_TOKENS, SpeedMeter, count_work
from warmroute_workers.progress import Outgoing, Progress
from warmroute_workers.text.grammar import GrammarCompiler
from warmroute_workers.text.output import SequenceOutput

logger = logging.getLogger(__name__)


class Runner(Protocol):
    """What computes tokens. It reads and writes the KV blocks that the sequences' tables name."""

    vocab_size: int
    context_tokens: int
    capabilities: frozenset[str]

    def run(self, chunks: list[Chunk]) -> list[list[int]]:
        """Return each chunk's new tokens: if it `draws_token`, its accepted drafts and one more; otherwise none.

        Scores, and a draft head's next guesses, are left with the sequences.
        """


@dataclass(eq=False)
class _Job:
    owner: int
    job_id: int
    prompt_tokens: int
    unfinished: dict[Sequence, SequenceOutput]
    prefill_tokens: int
    """What is left to compute of the prompt."""
    counted: bool = False


class EngineCore:
    """An *owner* is whoever submitted a job; job ids are unique within an owner."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        detokenizer: Detokenizer,
        grammars: GrammarCompiler,
        adapters: tuple[Adapter, ...] = (),
        clock: Callable[[], float] = time.perf_counter,
        ngrams: NgramDrafter | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.cache = scheduler.cache
        self.loader = scheduler.loader
        self.runner = runner
        self.adapters = adapters
        self.warm_up_seconds = 0.0
        self.cache_tokens = self.cache.capacity_tokens
        self._max_sequence_tokens = min(runner.context_tokens, self.cache_tokens)
        self._detokenizers = {False: detokenizer, True: detokenizer.keeping_special_tokens()}
        self._grammars = grammars
        self._adapter_digests = {"": ""} | {adapter.name: adapter.digest for adapter in adapters}
        self._clock = clock
        self._ngrams = ngrams
        self._drafted_tokens = [0] * scheduler.draft_tokens
        self._accepted_tokens = [0] * scheduler.draft_tokens
        self._jobs: dict[tuple[int, int], _Job] = {}
        self._job_of: dict[Sequence, _Job] = {}
        self._outgoing: list[Outgoing] = []
        self._meter = SpeedMeter()
        self._last_ran_at = clock()
        self._has_run = False

    @property
    def is_idle(self) -> bool:
        return self.scheduler.is_idle

    @property
    def awaits_loads(self) -> bool:
        """Whether the last step had nothing to run, and the next would have nothing before a source delivers."""
        return not self._has_run and self.loader is not None and self.loader.awaits_sources

    def warm_up(self) -> None:
        """Run a throwaway prompt. It shows a broken model at start, and gives routers a rough speed."""
        tokens = min(TIMED_PREFILL_TOKENS, self._max_sequence_tokens, self.scheduler.limits.tokens)
        sequence = Sequence([0] * tokens, tokens, packed_encoding(), Sampling(max_tokens=1))
        self.cache.admit(sequence, 0, tokens, tokens)
        self.cache.grow(sequence, tokens)
        chunks = [Chunk(sequence, 0, tokens, reserved_end=tokens)]
        self.runner.run(chunks)  # The first run pays for one-off set-up.
        started = self._clock()
        self.runner.run(chunks)
        self.warm_up_seconds = self._clock() - started
        # Other workers may be loading beside it. One that was priced by this time might never get a prompt to mend it.
        self._meter.record_rate(tokens, self.warm_up_seconds)
        self.cache.release(sequence)

    def submit(self, owner: int, submit: Submit) -> None:
        try:
            if (owner, submit.job_id) in self._jobs:
                raise InvalidRequestError(f"job {submit.job_id} is already running")
            outputs = self._open_samples(submit)
        except InvalidRequestError as error:
            self._outgoing.append(Outgoing(owner, Update.of_error(submit.job_id, error), ends_job=True))
            return
        first, *siblings = outputs
        if submit.score_from is not None and submit.score_from < first.prompt_tokens:
            first.score_from = submit.score_from
        first.pull = submit.pull  # Its siblings wait for what it fetches.
        hit = self.cache.hit_tokens(first)
        prefill_tokens = len(first.token_ids) - (self.loader.expected_hit(first, hit) if self.loader else hit)
        layout = self.cache.layout
        prompt_units = (first.prompt_tokens - layout.lookahead_tokens) // layout.hash_unit_tokens
        for sibling in siblings:
            sibling.digests = first.digests[:prompt_units]
            sibling.scorer = None if first.score_from is None else first
        job = self._jobs[owner, submit.job_id] = _Job(
            owner, submit.job_id, first.prompt_tokens, outputs, prefill_tokens
        )
        for sequence in outputs:
            self._job_of[sequence] = job
            self.scheduler.add(sequence)

    def cancel(self, owner: int, job_id: int) -> None:
        """Stop a job and free its blocks. A job that is already over is ignored."""
        if job := self._jobs.get((owner, job_id)):
            for sequence in list(job.unfinished):
                self._retire(job, sequence)

    def cancel_all(self, owner: int) -> None:
        for job_owner, job_id in list(self._jobs):
            if job_owner == owner:
                self.cancel(owner, job_id)

    def step(self) -> None:
        """Raises only if the engine is broken for good, as a GPU is after a device fault."""
        chunks = self.scheduler.schedule()
        self._has_run = bool(chunks)
        if not chunks:
            return
        try:
            new_tokens = self._run(chunks)
        except Exception as error:  # Such as running out of memory. Other jobs must still be served.
            logger.exception("a step failed")
            for job in dict.fromkeys(self._job_of[chunk.sequence] for chunk in chunks):
                self._fail(job, EngineError(f"the engine failed: {one_line(error)}"))
            if self.loader:  # The trial below needs their room. They will begin again.
                self.loader.forget_all()
            # A worker that fails every step has no load, and would attract every prompt. It has to go.
            self.warm_up()
        else:
            self._postprocess(chunks, new_tokens)

    def take_progress(self) -> Progress:
        outgoing, self._outgoing = self._outgoing, []
        totals: defaultdict[int, list[int]] = defaultdict(lambda: [0, 0, 0])
        for job in self._jobs.values():
            total = totals[job.owner]
            total[0] += len(job.unfinished)
            total[1] += job.prefill_tokens
            total[2] += len(job.unfinished) * job.prompt_tokens
        gauges = Gauges(
            used_tokens=self.cache.as_tokens(self.cache.pool.used_pages),
            pinned_tokens=self.cache.as_tokens(self.cache.pool.pinned_pages),
            prefill_tokens_per_second=self._meter.prefill_tokens_per_second,
            preemptions=self.scheduler.preemptions,
            drafted_tokens=tuple(self._drafted_tokens),
            accepted_tokens=tuple(self._accepted_tokens),
            speeds=self._meter.speeds,
            tiers=self.loader.gauges if self.loader else (),
            slots=self.scheduler.limits.sequences,
        )
        loads = {owner: Load(*total) for owner, total in totals.items()}
        events = self.cache.take_events()
        if self.loader:
            events += self.loader.tiers.take_events()
        return Progress(outgoing, events, loads, gauges)

    def _open_samples(self, submit: Submit) -> dict[Sequence, SequenceOutput]:
        """Raises InvalidRequestError."""
        prompt, sampling = unpack_ids(submit.prompt), submit.sampling
        check_job(submit, prompt, self.runner.vocab_size, self._max_sequence_tokens, self.runner.capabilities)
        adapter = self._adapter_digests.get(submit.adapter)
        if adapter is None:
            raise InvalidRequestError(f"this worker has none named {submit.adapter!r}", field="adapter")
        encoding = packed_encoding(adapter=adapter, cache_key=submit.cache_key)
        outputs = {}
        for sample in submit.samples:
            token_ids = [*prompt, *unpack_ids(sample.delivered)]
            delivered_tokens = len(token_ids) - len(prompt)
            sequence = Sequence(token_ids, len(prompt), encoding, sampling, sample.index, adapter=adapter)
            sequence.longest_tokens = min(self._max_sequence_tokens, len(prompt) + sampling.max_tokens)
            sequence.generation_prompt_at = min(submit.generation_prompt_at, len(prompt))
            text = TextStream.of_sample(self._detokenizers[sampling.keep_special_tokens], sampling, delivered_tokens)
            grammar = (
                self._grammars.start(sampling.grammar, sampling.stop_token_ids, submit.cache_key)
                if sampling.grammar
                else None
            )
            outputs[sequence] = SequenceOutput(sequence, text, grammar)
        return outputs

    def _run(self, chunks: list[Chunk]) -> list[list[int]]:
        started = self._clock()
        new_tokens = self.runner.run(chunks)
        self._meter.note_pause(started - self._last_ran_at)
        self._last_ran_at = self._clock()
        self._meter.record(count_work(chunks), self._last_ran_at - started)
        return new_tokens

    def _postprocess(self, chunks: list[Chunk], new_tokens: list[list[int]]) -> None:
        counts: dict[_Job, Count] = {}
        prompt_scores: dict[_Job, tuple[Score, ...]] = {}
        deltas: defaultdict[_Job, list[Delta]] = defaultdict(list)
        errors: dict[_Job, ServingError] = {}
        for chunk, tokens in zip(chunks, new_tokens, strict=True):
            sequence, job = chunk.sequence, self._job_of[chunk.sequence]
            if not job.counted:
                # The first sample speaks for the prompt. Its siblings hit blocks that it has just paid for.
                job.counted = True
                counts[job] = Count(sequence.cached_tokens, min(sequence.loaded_tokens, sequence.cached_tokens or 0))
            if job.prefill_tokens:
                job.prefill_tokens = len(sequence.token_ids) - chunk.end
            if sequence.prompt_scores:
                prompt_scores[job], sequence.prompt_scores = tuple(sequence.prompt_scores), []
            delta = None
            try:
                if chunk.reaches_end:
                    delta = job.unfinished[sequence].extend(tokens)
            except InvalidRequestError as error:
                errors[job] = error
            # Accepted drafts have KV, unless the output ended before them. The newest token never has.
            self.cache.advance(sequence, max(chunk.end, len(sequence.token_ids) - 1) if tokens else chunk.end)
            if tokens and self.scheduler.draft_tokens:
                self._follow_drafts(chunk, len(tokens) - 1)
            if delta:
                deltas[job].append(delta)
                if delta.finish_reason:
                    self._retire(job, sequence)
        for job in counts | prompt_scores | deltas:
            update = Update(job.job_id, counts.get(job), tuple(deltas[job]), prompt_scores=prompt_scores.get(job, ()))
            self._outgoing.append(Outgoing(job.owner, update, ends_job=not job.unfinished))
        for job, failure in errors.items():
            self._fail(job, failure)

    def _follow_drafts(self, chunk: Chunk, accepted_tokens: int) -> None:
        for place in range(len(chunk.drafts)):
            self._drafted_tokens[place] += 1
            self._accepted_tokens[place] += place < accepted_tokens
        if self._ngrams:
            chunk.sequence.draft_ids = self._ngrams.propose(chunk.sequence)

    def _retire(self, job: _Job, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        del job.unfinished[sequence], self._job_of[sequence]
        if not job.unfinished:
            del self._jobs[job.owner, job.job_id]

    def _fail(self, job: _Job, error: ServingError) -> None:
        self.cancel(job.owner, job.job_id)
        self._outgoing.append(Outgoing(job.owner, Update.of_error(job.job_id, error), ends_job=True))
