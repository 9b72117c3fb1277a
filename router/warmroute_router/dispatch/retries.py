"""Which faults are worth trying elsewhere, how many, and whom they are held against.

A retry is free while some server that could take it has failed nothing of late. Other retries are paid from a budget,
which new prompts fill, and are refunded if they help. So they add at most a tenth to an overload of all servers.
"""

import asyncio
import time

from warmroute_proto.errors import UpstreamError
from warmroute_proto.link.fit import Fit
from warmroute_proto.link.jobs import Relayed, Update
from warmroute_router.dispatch.fleet import Fleet
from warmroute_router.placement.worker_state import WorkerState
from warmroute_router.request import Prompt
from warmroute_servers.connection import is_stray_answer

_OWN_STATUSES = frozenset((401, 429, 500, 502, 503, 504))
"""Those that say something of the server, and not of the request. A 401 is about our key."""
_RETRIES_PER_PROMPT = 0.1
_MOST_SAVED_RETRIES = 256.0
_CLEAN_SECONDS = 2.0
_BLAME_SECONDS = 1.0
"""A server that has kept a prompt for so long has taken it. Refusals come sooner, and a whole reply may come late."""


def find_refusal(update: Update) -> str | None:
    """What happened, if the update is a refusal that another server might not give."""
    answer = update.error if isinstance(update.error, UpstreamError) else update.relayed
    if answer is None or not answer.status:
        return None
    if answer.status in _OWN_STATUSES:
        return f"it answered with status {answer.status}"
    if isinstance(answer, Relayed) and is_stray_answer(answer.status, answer.content_type):
        return f"something else answered in its place, with status {answer.status}"
    return None


class RetryBudget:
    def __init__(self) -> None:
        self._retries = _MOST_SAVED_RETRIES

    def take(self) -> bool:
        if self._retries < 1:
            return False
        self._retries -= 1
        return True

    def add(self, retries: float) -> None:
        self._retries = min(self._retries + retries, _MOST_SAVED_RETRIES)


class Faults:
    """Those that one prompt has met on servers which are up."""

    def __init__(self, fleet: Fleet, budget: RetryBudget) -> None:
        self._fleet = fleet
        self._budget = budget
        self._workers: tuple[WorkerState, ...] = ()
        self._unproven: dict[WorkerState, str] = {}
        self._paid_retries = 0
        self._blaming: asyncio.TimerHandle | None = None
        budget.add(_RETRIES_PER_PROMPT)

    @property
    def addresses(self) -> tuple[str, ...]:
        return tuple(worker.member.address for worker in self._workers)

    def find_untried(self, prompt: Prompt) -> list[WorkerState]:
        """The workers that could take the prompt, and have not failed it."""
        others = [each for each in self._fleet.links if each not in self._workers and not each.health.is_stalled]
        return [worker for worker in others if prompt.fit_on(worker.member) > Fit.NONE]

    def pay_for_retry(self, prompt: Prompt) -> bool:
        clean_before = time.monotonic() - _CLEAN_SECONDS
        if any(worker.health.failed_at < clean_before for worker in self.find_untried(prompt)):
            return True
        is_paid = self._budget.take()
        self._paid_retries += is_paid
        return is_paid

    def note_sent(self, worker: WorkerState) -> None:
        if self._unproven:
            self._blaming = asyncio.get_running_loop().call_later(_BLAME_SECONDS, self._blame_all_but, worker)

    def note_stopped(self) -> None:
        if self._blaming:
            self._blaming.cancel()
            self._blaming = None

    def note_fault(self, worker: WorkerState, fault: str) -> None:
        worker.health.failed_at = time.monotonic()
        self._workers += (worker,)
        if worker.health.cause:  # It gets no benefit of the doubt.
            self._fleet.rotation.blame(worker, fault)
        else:
            self._unproven[worker] = fault

    def note_answer(self, worker: WorkerState) -> None:
        """The prompt has run to its end."""
        worker.health.note_answer()
        if self._workers:
            self._blame_all_but(worker)
            self._budget.add(self._paid_retries)

    def _blame_all_but(self, worker: WorkerState) -> None:
        self._unproven.pop(worker, None)
        while self._unproven:
            self._fleet.rotation.blame(*self._unproven.popitem())
