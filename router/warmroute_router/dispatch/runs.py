"""Runs a request's prompts on workers, moves them when a worker goes, and cleans up after them on every path.

Nothing here awaits, so between two events each prompt is in one of the states below. Calls go one way: from a request
to its prompts, and from those to the dispatcher, the links and the output. What comes back is a callback.
"""

import math
import time
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from http import HTTPStatus
from typing import Generic, TypeVar

from msgspec.structs import replace

from warmroute_proto.errors import ServingError, UnavailableError, UpstreamError
from warmroute_proto.link.fit import Fit
from warmroute_proto.link.jobs import Update
from warmroute_router.dispatch.dispatcher import Dispatcher
from warmroute_router.dispatch.fleet import Fleet
from warmroute_router.dispatch.link import JobTaker
from warmroute_router.dispatch.prefill_leg import PrefillLeg
from warmroute_router.dispatch.retries import Faults, find_refusal
from warmroute_router.misses.finder import MOST_COMPARED_PROMPTS, Served
from warmroute_router.observing.trace import Trace
from warmroute_router.output.delivery import CannotResume, Remainder
from warmroute_router.output.interface import Accounts, Output
from warmroute_router.placement.offers import Offer
from warmroute_router.placement.splitting import Split
from warmroute_router.placement.tickets import Match, Standard, Ticket
from warmroute_router.request import Prompt
from warmroute_servers.usage import ServerUsage

MAX_ATTEMPTS = 3
"""Bounded, so that a prompt which kills its worker cannot take every worker with it."""
_MAX_RETRIES = 2
"""After refusals, which are counted apart."""

_SILENT_SECONDS = 2.0
_HOPELESS_SECONDS = 30.0
"""How long a stream that cannot move waits on a stalled server, and a prompt on the second that hangs."""

_Output = TypeVar("_Output", bound=Output)


class RequestRun(Generic[_Output]):
    """For a `with` block, which gives the output. Leaving the block, for whatever reason, stops the request."""

    def __init__(
        self, dispatcher: Dispatcher, fleet: Fleet, matches: list[Match], output: _Output, accounts: Accounts
    ) -> None:
        self._dispatcher = dispatcher
        self._output = output
        self._accounts = accounts
        self._unfinished = len(matches)
        on_end = self._on_prompt_end
        self._runs = [
            _PromptRun(dispatcher, fleet, output, index, match, accounts.trace, on_end)
            for index, match in enumerate(matches)
        ]

    @property
    def prompts(self) -> list[Prompt]:
        return [run.ticket.prompt for run in self._runs]

    def __enter__(self) -> _Output:
        try:
            self._dispatcher.enqueue({run.ticket: run.begin for run in self._runs})
        except BaseException:
            self.__exit__()
            raise
        return self._output

    def __exit__(self, *_: object) -> None:
        self._accounts.permit.leave()
        self._cancel()
        runs, self._runs = self._runs, []  # They point back here. Left to the collector, long prompts would pile up.
        trace = self._accounts.trace
        trace.usage = self._output.close()
        self._dispatcher.settle(runs[0].ticket.prompt, trace.usage)
        compared = runs[:MOST_COMPARED_PROMPTS] if len(trace.usage.prompts) == len(runs) else []
        trace.find_misses = partial(self._dispatcher.misses.find, [run.served for run in compared])

    def _on_prompt_end(self, error: ServingError | None) -> None:
        self._unfinished -= 1
        if error or not self._unfinished:
            self._cancel()
            self._output.end(error)

    def _cancel(self) -> None:
        for run in self._runs:
            run.stop(cancel=True)


class _State(Enum):
    """A prompt goes through these in order. When its worker goes, it is WAITING again."""

    WAITING = auto()
    PREFILLING = auto()
    DECODING = auto()
    STOPPED = auto()


class _PromptRun:
    def __init__(
        self,
        dispatcher: Dispatcher,
        fleet: Fleet,
        output: Output,
        index: int,
        match: Match,
        trace: Trace,
        on_end: Callable[[ServingError | None], None],
    ) -> None:
        whole = output.remainder(index)
        assert isinstance(whole, Remainder)
        self.ticket = Ticket(whole.prompt, match)
        self._samples = whole.samples
        self._state = _State.WAITING
        self._job: tuple[JobTaker, int] | None = None
        self._leg: PrefillLeg | None = None
        self._has_handoff = False
        self._attempts = 0
        self._retries = 0
        self._may_pull = True
        self._last_fault = ""
        self._faults = Faults(fleet, dispatcher.retries)
        self._stays_until = -math.inf
        self._dispatcher = dispatcher
        self._fleet = fleet
        self._output = output
        self._index = index
        self._trace = trace
        self._on_end = on_end

    @property
    def pass_on(self) -> Callable[[bytes], bool]:
        return self._output.pass_on

    def begin(self, offer: Offer | None) -> None:
        if offer:
            self._state = _State.PREFILLING
            self._attempts += 1
            self._worker = offer.worker
            self.served = Served(self.ticket, offer)
            self._trace.note_placed()
            if split := self._dispatcher.split(self.ticket, offer):
                self._output.begin(self._index, split.billed)
                self._leg = PrefillLeg(split, self._dispatcher, self._fleet, partial(self._hand_over, split))
            else:
                self._submit(offer)
        elif self.ticket.standard and not all(worker.is_fit_for(self.ticket) for worker in self._fleet.links):
            self._queue(replace(self.ticket, standard=Standard(self.ticket.standard - 1)))
        elif self._attempts:
            self._give_up("its worker was lost, and no other can take it")
        else:
            self._on_end(UnavailableError(self._fleet.describe_lack_of_workers()))

    def stop(self, *, cancel: bool) -> None:
        """This is safe at any time, and more than once."""
        if self._state is _State.STOPPED:
            return
        self._state = _State.STOPPED
        self._dispatcher.withdraw(self.ticket)
        self._faults.note_stopped()
        if self._leg:
            self._leg.stop()
            self._leg = None
        if self._job:
            link, job_id = self._job
            link.forget(job_id, cancel=cancel)
            self._job = None

    def on_update(self, update: Update) -> None:
        refusal = find_refusal(update)
        if refusal and self._has_handoff and self._start_over():  # The fault may well be the prefill server's.
            return
        if refusal and self._retry(refusal):
            return
        if update.is_pull_stalled:
            self._start_over()
            return
        if update.error:
            self._on_error(self._as_callers_error(update.error, update))
            return
        if update.deltas and self._state is _State.PREFILLING:
            self._state = _State.DECODING
            self._dispatcher.note_first_token(self.ticket)
        if update.ran_at and (offer := self._dispatcher.hand_over(self.ticket, update.ran_at)):
            self._output.correct_offer(offer)
        try:
            is_finished = self._output.take(self._index, update)
        except ServingError as error:
            self._on_error(error)
            return
        if is_finished:
            if not update.relayed or update.relayed.status < HTTPStatus.BAD_REQUEST:
                self._faults.note_answer(self._worker)
            self._trace.were_ids_stored = update.were_ids_stored
            self.stop(cancel=False)
            self._on_end(None)

    def on_worker_draining(self) -> None:
        rest = self._output.remainder(self._index)
        if isinstance(rest, CannotResume) or rest.starts_over:
            return
        if any(rest.prompt.fit_on(member) >= Fit.TO_CONTEXT for member in self._fleet.members):
            self._attempts -= 1  # No prompt is to blame for a planned stop.
            self.stop(cancel=True)
            self._move(rest)

    def on_worker_stalled(self) -> None:
        now = time.monotonic()
        silent_seconds = self._trace.silent_seconds(self._index)
        if silent_seconds < _SILENT_SECONDS or now < self._stays_until:
            return
        if not self._faults.find_untried(self.ticket.prompt):
            return
        rest = self._output.remainder(self._index)
        can_move = isinstance(rest, Remainder) and self._faults.find_untried(rest.prompt)
        if (can_move and self._attempts < MAX_ATTEMPTS) or _HOPELESS_SECONDS < silent_seconds < math.inf:
            if not self._worker.health.is_asleep:  # It may be this prompt that takes so long.
                self._stays_until = now + _HOPELESS_SECONDS
            self._last_fault = self._worker.health.reason
            self.stop(cancel=True)
            self._rescue()

    def on_worker_lost(self) -> None:
        self.stop(cancel=False)
        self._rescue()

    def _submit(self, offer: Offer, handoff: bytes = b"") -> None:
        self._has_handoff = bool(handoff)
        self._output.begin(self._index, offer)
        offer.worker.note_sent(self.ticket)
        link = self._fleet.links[offer.worker]
        prompt = self.ticket.prompt
        if offer.peer or handoff:
            prompt = replace(prompt, pull=offer.pull, handoff=handoff)
        self._job = link, link.submit(prompt, self._samples, self)
        self._faults.note_sent(offer.worker)

    def _hand_over(self, split: Split, handoff: bytes, usage: ServerUsage | None) -> None:
        """The prefill leg has ended. Without a hand-off, the worker computes the prompt after all."""
        self._leg = None
        if self._worker not in self._fleet.links or self._worker.health.is_stalled:
            self._start_over()
        elif handoff:
            self._dispatcher.rebook(self.ticket, split.receiving)
            self._submit(split.billed, handoff)
            if usage:
                self._output.note_prefill(usage)
        else:
            self._dispatcher.rebook(self.ticket, split.whole)
            self._submit(split.whole)

    def _on_error(self, error: ServingError) -> None:
        """A reply may break off while its server still seems well, as when that is about to die."""
        if not isinstance(error, UnavailableError):
            self._on_end(error)
            return
        if self._has_handoff and self._start_over():
            return
        self._last_fault = error.problem
        self._faults.note_fault(self._worker, error.problem)
        self.stop(cancel=True)
        if self._faults.pay_for_retry(self.ticket.prompt):
            self._rescue()
        else:
            self._give_up("its server failed, as all others have of late")

    def _retry(self, fault: str) -> bool:
        """Move a prompt that was refused. If this returns False, the caller gets the refusal."""
        self._faults.note_fault(self._worker, fault)
        rest = self._output.remainder(self._index)
        if isinstance(rest, CannotResume) or self._retries == _MAX_RETRIES:
            return False
        if not self._faults.find_untried(rest.prompt) or not self._faults.pay_for_retry(rest.prompt):
            return False
        self._retries += 1
        self._attempts -= 1
        self.stop(cancel=True)
        self._move(rest)
        return True

    def _start_over(self) -> bool:
        """Place a prompt again whose KV has not come, and move none for it any more. Returns whether it could be."""
        rest = self._output.remainder(self._index)
        if isinstance(rest, CannotResume) or not rest.samples:
            return False
        self._attempts -= 1
        self.stop(cancel=True)
        self._may_pull = False
        self._move(rest)
        return True

    def _rescue(self) -> None:
        rest = self._output.remainder(self._index)
        if isinstance(rest, CannotResume):
            self._give_up(rest.reason)
        elif rest.samples:
            self._move(rest)
        else:
            self._on_end(None)

    def _move(self, rest: Remainder) -> None:
        self._trace.note_failover()
        if self._attempts == MAX_ATTEMPTS:
            self._give_up(f"{MAX_ATTEMPTS} workers were lost running it")
            return
        self._state = _State.WAITING
        self._samples = rest.samples
        prompt = replace(rest.prompt, is_moved=True)
        self._queue(
            Ticket(prompt, self.ticket.match, rest.delivered_tokens, self._faults.addresses, may_pull=self._may_pull)
        )

    def _queue(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self._dispatcher.enqueue({ticket: self.begin})

    def _give_up(self, problem: str) -> None:
        if self._last_fault:
            problem = f"{problem} ({self._last_fault})"
        self._on_end(UnavailableError(problem, field=f"prompts[{self._index}]"))

    def _as_callers_error(self, error: ServingError, update: Update) -> ServingError:
        """A worker knows the fields of a job, and not those of the request."""
        if isinstance(error, UpstreamError):
            error.retry_after = update.retry_after
            return error
        job_field = update.error_field
        if job_field == "grammar":
            return type(error)(f"cannot enforce the schema: {error.problem}", self.ticket.prompt.grammar_field)
        return type(error)(f"{job_field}: {error}" if job_field else str(error), f"prompts[{self._index}]")
