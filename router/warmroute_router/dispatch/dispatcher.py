"""Drives the placer from the event loop, and tells each prompt when it has a worker."""

import asyncio
import time
from collections.abc import Callable

from warmroute_router.dispatch.retries import RetryBudget
from warmroute_router.misses.finder import MissFinder
from warmroute_router.placement.offers import Offer
from warmroute_router.placement.placer import Placer
from warmroute_router.placement.splitting import Split
from warmroute_router.placement.tickets import Ticket

OnAssigned = Callable[[Offer | None], None]
"""It gets None if no worker can take the prompt."""


class Dispatcher:
    def __init__(self, placer: Placer, misses: MissFinder) -> None:
        self.retries = RetryBudget()
        self.misses = misses
        self.settle = placer.settle
        self._placer = placer
        self._waiting: dict[Ticket, OnAssigned] = {}
        self._alarm: asyncio.Handle | None = None
        self._is_due = False

    def enqueue(self, prompts: dict[Ticket, OnAssigned]) -> None:
        """Place the prompts of one request. Those that need not wait are assigned before this returns."""
        self._waiting |= prompts
        self._placer.arrive(prompts)
        self._assign()

    def split(self, ticket: Ticket, offer: Offer) -> Split | None:
        """If the prompt is split, its worker has less to do for now."""
        if split := self._placer.split(ticket, offer, time.monotonic()):
            self.assign_soon()
        return split

    def rebook(self, ticket: Ticket, offer: Offer) -> None:
        self._placer.rebook(ticket, offer, time.monotonic())

    def note_first_token(self, ticket: Ticket) -> None:
        self._placer.prefilled(ticket, time.monotonic())
        self.assign_soon()

    def hand_over(self, ticket: Ticket, address: str) -> Offer | None:
        """A prompt runs on another worker than it was sent to, which reports its load. Returns that worker's offer."""
        self.withdraw(ticket)
        offers, _ = self._placer.preview([ticket], time.monotonic())[ticket]
        return next((offer for offer in offers if offer.worker.member.address == address), None)

    def withdraw(self, ticket: Ticket) -> None:
        self._waiting.pop(ticket, None)
        self._placer.release(ticket, time.monotonic())
        self.assign_soon()

    def assign_soon(self) -> None:
        """Try the waiting prompts again. Not at once, since one message of a worker brings many changes."""
        if self._waiting and not self._is_due:
            self._set_alarm(0.0)

    def _assign(self) -> None:
        now = time.monotonic()
        assignments = self._placer.assign(now)
        wake_at = self._placer.wake_at
        self._set_alarm(None if wake_at is None else wake_at - now)
        for assignment in assignments:
            # A prompt without a worker ends its request, and so withdraws the request's other prompts.
            if on_assigned := self._waiting.pop(assignment.ticket, None):
                on_assigned(assignment.offer)

    def _set_alarm(self, seconds: float | None) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._is_due = seconds == 0
        self._alarm = None if seconds is None else asyncio.get_running_loop().call_later(seconds, self._assign)
