"""Runs a request's prompts on workers, and cleans up after them on every path.

Nothing here awaits, so between two events each prompt is waiting for placement, on one worker, or over.
"""

import asyncio
import time
from array import array
from collections import defaultdict

from msgspec.structs import replace

from warmroute_proto.errors import ServingError, UnavailableError, UpstreamError
from warmroute_proto.link.jobs import Sample, Update
from warmroute_proto.replies import PromptUsage, Usage
from warmroute_proto.token_ids import count_ids, pack_ids
from warmroute_router.dispatch.fleet import Fleet
from warmroute_router.dispatch.link import WorkerLink
from warmroute_router.observing.trace import Trace
from warmroute_router.output.relay import Relay
from warmroute_router.output.reply import Reply
from warmroute_router.output.usage import PromptTally, RunningTotals, sum_usage
from warmroute_router.placement.offers import Offer
from warmroute_router.placement.placer import Placement
from warmroute_router.placement.tickets import Match, Ticket
from warmroute_router.placement.worker_state import WorkerState
from warmroute_router.request import Prompt

MAX_ATTEMPTS = 3
"""Bounded, so that a prompt which kills its worker cannot take every worker with it."""

_GRAMMAR_FAULT = "grammar: "
"""How a worker's message starts if the job's grammar is at fault."""


class Dispatcher:
    def __init__(self, placement: Placement, fleet: Fleet) -> None:
        self.placement = placement
        self.fleet = fleet
        self.totals: defaultdict[str, RunningTotals] = defaultdict(RunningTotals)
        """By the tenant's name."""
        self._waiting: dict[Ticket, _PromptRun] = {}
        self._alarm: asyncio.Handle | None = None
        self._is_due = False
        fleet.on_opening = self._assign_soon

    def enqueue(self, runs: list["_PromptRun"]) -> None:
        self._waiting |= (by_ticket := {run.ticket: run for run in runs})
        self.placement.arrive(by_ticket)
        self._assign()

    def note_first_token(self, ticket: Ticket) -> None:
        self.placement.prefilled(ticket, time.monotonic())
        self._assign_soon()

    def count(self, prompt: Prompt, usage: PromptUsage, *, by_messages: bool = False) -> None:
        self.totals[prompt.tenant_name].add(usage, by_messages=by_messages)

    def withdraw(self, ticket: Ticket) -> None:
        self._waiting.pop(ticket, None)
        self.placement.release(ticket, time.monotonic())
        self._assign_soon()

    def _assign(self) -> None:
        now = time.monotonic()
        assignments = self.placement.assign(now)
        self._set_alarm(None if self.placement.wake_at is None else self.placement.wake_at - now)
        for assignment in assignments:
            # A prompt without a worker ends its request, and so withdraws the request's other prompts.
            if run := self._waiting.pop(assignment.ticket, None):
                run.begin(assignment.offer)

    def _assign_soon(self) -> None:
        """Not at once: one message of a worker, or one cancelled request, brings many changes."""
        if self._waiting and not self._is_due:
            self._set_alarm(0.0)

    def _set_alarm(self, seconds: float | None) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._is_due = seconds == 0
        self._alarm = None if seconds is None else asyncio.get_running_loop().call_later(seconds, self._assign)


class RequestRun:
    def __init__(
        self, dispatcher: Dispatcher, prompts: list[Prompt], matches: list[Match], reply: Reply | Relay, trace: Trace
    ) -> None:
        self.dispatcher = dispatcher
        self.reply = reply
        self.trace = trace
        self._runs = [
            _PromptRun(self, index, Ticket(prompt, match))
            for index, (prompt, match) in enumerate(zip(prompts, matches, strict=True))
        ]
        self._unfinished = len(self._runs)
        self._usage: Usage | None = None  # Once every prompt has finished.

    def start(self) -> None:
        self.dispatcher.enqueue(self._runs)

    def cancel(self) -> None:
        """Stop whatever still runs. This is safe at any time, and more than once."""
        for run in self._runs if self._unfinished else ():
            run.stop(cancel=True)

    def close(self) -> None:
        """Cancel, and give the trace what was used. Call it once."""
        self.cancel()
        started = [run for run in self._runs if run.is_counted or run.tally.completion_tokens]
        for run in started:
            run.count(run.tally.usage)
            self.trace.saved_seconds += run.saved_seconds(run.tally.usage)
        known = self._usage if len(started) == len(self._runs) else None
        self.trace.usage = known or sum_usage([run.tally for run in started])
        self._runs.clear()  # They point back here. Left to the collector, long prompts would pile up.

    def close_forwarded(self, relay: Relay, *, by_messages: bool) -> None:
        """In place of `close`, since only the server's reply tells what a forwarded request used."""
        self.cancel()
        run = self._runs.pop()
        prompt = run.ticket.prompt
        assert prompt.forward is not None
        if not prompt.sampling.max_tokens:  # The route runs no prompt.
            return
        if usage := relay.final_usage(run.tally.usage, count_ids(prompt.forward.rendered_ids(prompt.token_ids))):
            run.count(usage.prompts[0], by_messages=by_messages)
            self.trace.usage, self.trace.is_estimate = usage, relay.server_usage is None
            self.trace.saved_seconds = run.saved_seconds(usage.prompts[0])

    def fail(self, error: ServingError) -> None:
        self.cancel()
        self.reply.end(error)

    def finish_prompt(self) -> None:
        self._unfinished -= 1
        if not self._unfinished:
            self._usage = sum_usage([run.tally for run in self._runs])
            self.reply.end(self._usage)


class _PromptRun:
    def __init__(self, request: RequestRun, index: int, ticket: Ticket) -> None:
        self.ticket = ticket
        self.tally = PromptTally(ticket.prompt.tokens)
        self.is_counted = False
        self._worker: WorkerState | None = None  # That of the attempt which the count is from.
        self._request = request
        self._dispatcher = request.dispatcher
        self._index = index
        self._attempts = 0
        self._is_prefilling = False
        self._score_from = ticket.prompt.score_from  # The first prompt token whose score is still to come.
        self._job: tuple[WorkerLink, int] | None = None
        # For each unfinished sample, what another worker would need to carry on.
        self._delivered = {sample: array("I") for sample in range(ticket.prompt.samples)}

    def begin(self, offer: Offer | None) -> None:
        if offer is None:
            self._request.fail(UnavailableError(self._describe_lack_of_workers()))
            return
        self._attempts += 1
        self._is_prefilling = True
        self.tally.begin_attempt(offer.worker.member.name, offer.predicted_tokens)
        self._worker = self._worker if self.is_counted else offer.worker
        link = self._dispatcher.fleet.links[offer.worker]
        samples = tuple([Sample(sample, pack_ids(ids) if ids else b"") for sample, ids in self._delivered.items()])
        self._job = link, link.submit(self.ticket.prompt, samples, self)

    def stop(self, *, cancel: bool) -> None:
        self._dispatcher.withdraw(self.ticket)
        if self._job:
            (link, job_id), self._job = self._job, None
            link.forget(job_id, cancel=cancel)

    def count(self, usage: PromptUsage, *, by_messages: bool = False) -> None:
        if not self.is_counted:
            self.is_counted = True
            self._dispatcher.count(self.ticket.prompt, usage, by_messages=by_messages)

    def saved_seconds(self, usage: PromptUsage) -> float:
        return self._worker.prefill_seconds(usage.cached_tokens or 0) if self._worker else 0.0

    def on_update(self, update: Update) -> None:
        try:
            self._apply(update)
        except ServingError as error:
            self._request.fail(error)
            return
        if not self._delivered:
            self.stop(cancel=False)
            self._request.finish_prompt()

    def on_worker_draining(self) -> None:
        prompt = self.ticket.prompt
        if prompt.forward or self._bar_to_resuming():
            return  # No other vLLM server could carry on from where this one is.
        tokens = prompt.tokens + prompt.sampling.max_tokens
        members = (worker.member for worker in self._dispatcher.placement.workers)
        if any(min(tokens, m.context_tokens) <= m.cache_tokens and not prompt.missing_on(m) for m in members):
            self._attempts -= 1  # No prompt is to blame for a planned stop.
            self.stop(cancel=True)
            self.on_worker_lost()

    def on_worker_lost(self) -> None:
        bar = self._bar_to_resuming()
        self.stop(cancel=False)
        if bar:
            problem = f"its worker was lost in mid-stream, and vLLM cannot resume a request with {bar} exactly"
            self._request.fail(UnavailableError(f"prompts[{self._index}]: {problem}"))
            return
        self._request.trace.note_failover()
        if self._attempts == MAX_ATTEMPTS:
            self._request.fail(UnavailableError(f"prompts[{self._index}]: {MAX_ATTEMPTS} workers were lost running it"))
            return
        delivered_tokens = max(map(len, self._delivered.values()))
        self.ticket = Ticket(
            replace(self.ticket.prompt, score_from=self._score_from), self.ticket.match, delivered_tokens
        )
        self._dispatcher.enqueue([self])

    def _bar_to_resuming(self) -> str | None:
        if self._job and self._job[0].member.forwards and any(self._delivered.values()):
            return self.ticket.prompt.bar_to_resuming_on_vllm
        return None

    def _apply(self, update: Update) -> None:
        if update.error:
            raise self._as_callers_error(update.error)
        if update.count and self.tally.report(update.count):
            self.count(self.tally.usage)
        if self._score_from is not None:
            self._score_from += len(update.prompt_scores)
        if update.deltas:
            if self._is_prefilling:
                self._is_prefilling = False
                self._dispatcher.note_first_token(self.ticket)
            if not self.ticket.prompt.forward:
                self._request.trace.note_output(self._index)
        for delta in update.deltas:
            self.tally.completion_tokens += len(delta.token_ids)
            self._delivered[delta.sample].extend(delta.token_ids)
            if delta.finish_reason:
                del self._delivered[delta.sample]
        self._request.reply.take(self._index, update)

    def _as_callers_error(self, error: ServingError) -> ServingError:
        if isinstance(error, UpstreamError):
            return error
        field, problem = f"prompts[{self._index}]", str(error)
        if problem.startswith(_GRAMMAR_FAULT):
            field = self.ticket.prompt.grammar_field
            problem = f"cannot enforce the schema: {problem.removeprefix(_GRAMMAR_FAULT)}"
        return type(error)(f"{field}: {problem}")

    def _describe_lack_of_workers(self) -> str:
        if self._attempts:
            return f"prompts[{self._index}]: its worker was lost, and no other can take it"
        return self._dispatcher.fleet.describe_lack_of_workers()
