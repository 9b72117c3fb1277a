"""Chooses a worker for each prompt, and a moment. A state machine without I/O: prompts, reports and the time go in.

Rules:

- A ticket `arrive`s, gets its worker from a later `assign`, and is `release`d exactly where its job ends, by
  whatever path. Load is the sum over live tickets, so it returns to zero.
- A worker's load is this router's exact count plus what the worker reports of other routers.
- A prompt that could not start on its cheapest worker waits here instead of there. Shorter and more urgent prompts
  can then pass it, and it is priced again whenever something changes.
- The exception is a *follower*, whose hit on a hybrid worker lies inside a prompt that is being computed there. It
  goes at once, since the worker keeps a window or a state only where it knows that two prompts part.
- The prompts of one request get their workers together and for good, in an order of their own. So neither the
  caller's order nor the timing of the workers changes what is cached.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from warmroute_index.members import Member
from warmroute_proto.link.jobs import Load, Report
from warmroute_router.placement.offers import Candidate, Market, Offer
from warmroute_router.placement.pricing import settle_speeds
from warmroute_router.placement.shortlist import Shortlister
from warmroute_router.placement.tickets import Ticket, in_own_order
from warmroute_router.placement.waiting import Share, Waiter, WaitingRoom
from warmroute_router.placement.worker_state import WorkerState

_LEAD_STEPS, _LEAST_LEAD_SECONDS = 4, 0.05
"""A prompt is sent this long before its worker runs out of prefill, so that holding never leaves a worker idle."""

_MAX_PRICED_WAITERS, _LEAST_PRICED_WAITERS = 32, 6
"""How many may be priced in vain in one round. A line that is longer than the first figure gets fewer, in
proportion, so that a router does less for each prompt when it is overloaded."""

_RECHECK_SECONDS = 1.0

_SPEEDS_SECONDS = 0.1
"""Speeds change slowly, so a busy router compares them only this often."""

_cache_tokens = attrgetter("member.cache_tokens")


class Assignment(Struct, frozen=True):
    ticket: Ticket
    offer: Offer | None
    """None if no worker can take the prompt."""


class Policy(NamedTuple):
    choose: Callable[[Ticket, list[Offer], int], Offer]
    """Picks among priced offers. The number counts the prompts placed so far."""
    goes_by_price: bool = False
    """Only then do prompts wait at the router, and a large fleet is priced in part."""


def _cheapest(ticket: Ticket, offers: list[Offer], turn: int) -> Offer:
    if len(offers) == 1:
        return offers[0]
    # Among equals, new prefixes take turns, so that every cache keeps its blocks equally long.
    return min(offers, key=lambda offer: (offer.price and offer.price.total_seconds, offer.worker.last_cold_at))


def _round_robin(ticket: Ticket, offers: list[Offer], turn: int) -> Offer:
    return offers[turn % len(offers)]


POLICIES: Mapping[str, Policy] = {"warm": Policy(_cheapest, goes_by_price=True), "round-robin": Policy(_round_robin)}


class _Placed(Struct):
    worker: WorkerState
    load: Load
    chain: bytes


class Placement:
    def __init__(self, policy: Policy) -> None:
        self.workers: list[WorkerState] = []
        self.wake_at: float | None = None
        """When `assign` wants to be called again if nothing happens before. None while nothing waits."""
        self._policy = policy
        self._turn = 0
        self._arrivals: list[dict[Ticket, None]] = []
        self._room = WaitingRoom()
        self._waiters: dict[Ticket, Waiter] = {}
        self._placed: dict[Ticket, _Placed] = {}
        self._shortlister = Shortlister()
        self._speeds, self._speeds_at = settle_speeds([]), -math.inf

    @property
    def waiting_prompts(self) -> int:
        return len(self._waiters)

    def add_worker(self, member: Member, report: Report) -> WorkerState:
        """Later reports go to the returned state."""
        worker = WorkerState(member, report)
        self.workers = sorted([*self.workers, worker], key=lambda w: (len(w.member.name), w.member.name))
        self._speeds_at = -math.inf
        return worker

    def remove_worker(self, worker: WorkerState) -> None:
        self.workers = [other for other in self.workers if other is not worker]
        self._speeds_at = -math.inf
        for waiter in dict.fromkeys(self._waiters.values()):
            if isinstance(share := waiter.work, Share) and next(iter(share.offers.values())).worker is worker:
                self._arrivals.append(dict.fromkeys(share.offers))
                for ticket in self._arrivals[-1]:
                    self._stop_waiting(ticket)

    def arrive(self, tickets: Iterable[Ticket]) -> None:
        """Queue the prompts of one request."""
        self._arrivals.append(dict.fromkeys(tickets))

    def preview(self, tickets: Iterable[Ticket], now: float) -> dict[Ticket, tuple[list[Offer], Offer | None]]:
        """Each prompt's offers and the one that it would take, if the request came now. This changes nothing."""
        return self._try_out(list(tickets), now, lists_all=True)

    def assign(self, now: float) -> list[Assignment]:
        """Call this after every change, and at `wake_at`. Jobs must be submitted in the order returned."""
        self.wake_at = None
        if not self._arrivals and not self._room:
            return []
        market, assignments = self._market(now), []
        arrivals, self._arrivals = self._arrivals, []
        for tickets in arrivals:
            assignments += self._admit(list(tickets), market)
        if self._room:
            assignments += self._call_waiters(market)
            assignments += self._call_followers(arrivals, assignments, market)
        if self._room:
            moments = (self._open_at(worker, market) for worker in self.workers)
            self.wake_at = min([now + _RECHECK_SECONDS, *(moment for moment in moments if moment > now)])
        return assignments

    def prefilled(self, ticket: Ticket, now: float) -> None:
        """Note a prompt's first token. Later calls change nothing."""
        placed = self._placed[ticket]
        if placed.load.prefill_tokens:
            done = Load(prefill_tokens=placed.load.prefill_tokens)
            placed.load -= done
            placed.worker.own_load -= done
            placed.worker.prefills.reach(ticket, now)

    def release(self, ticket: Ticket, now: float) -> None:
        for tickets in self._arrivals:
            tickets.pop(ticket, None)
        if ticket in self._waiters:
            self._stop_waiting(ticket)
        if placed := self._placed.pop(ticket, None):
            worker = placed.worker
            worker.own_load -= placed.load
            worker.sent_keys.remove(placed.chain)
            self._shortlister.note_ended(placed.chain, worker)
            worker.prefills.discard(ticket, now)
            if self._room and not placed.load.prefill_tokens:
                for waiter in islice(self._room.in_order(now), _MAX_PRICED_WAITERS):
                    if isinstance(waiter.work, Candidate) and (holding := waiter.work.holdings.get(worker)):
                        holding.keep(placed.chain)

    def _market(self, now: float) -> Market:
        if not 0 <= now - self._speeds_at < _SPEEDS_SECONDS:
            self._speeds, self._speeds_at = settle_speeds([worker.report.gauges for worker in self.workers]), now
        return Market(self.workers, self._speeds, now)

    def _offers(self, candidate: Candidate, market: Market) -> list[Offer]:
        if not self._policy.goes_by_price:
            return market.offers(candidate, self.workers)
        return market.close_offers(candidate, self._shortlister.pick(candidate, market))

    def _in_own_order(self, tickets: list[Ticket]) -> list[Ticket]:
        return in_own_order(tickets, [w.report.worker_id for w in self.workers]) if len(tickets) > 1 else tickets

    def _try_out(
        self, tickets: list[Ticket], now: float, *, lists_all: bool = False
    ) -> dict[Ticket, tuple[list[Offer], Offer | None]]:
        """Place the prompts one after another, and take them back."""
        turn, market, previews = self._turn, self._market(now), {}
        before = [(worker.last_cold_at, worker.turnover, worker.prefills.done_at) for worker in self.workers]
        for ticket in self._in_own_order(tickets):
            candidate = Candidate(ticket, self.workers)
            offers = self._offers(candidate, market)
            offer = self._choose(ticket, offers)
            if lists_all and len(offers) < len(self.workers):
                listed = {other.worker: other for other in offers}
                offers = [listed.get(other.worker, other) for other in market.offers(candidate, self.workers)]
            previews[ticket] = offers, offer
            self._send(ticket, offer, market)
        for ticket in previews:
            self.release(ticket, now)
        self._turn = turn
        for worker, state in zip(self.workers, before, strict=True):
            worker.last_cold_at, worker.turnover, worker.prefills.done_at = state
        return previews

    def _admit(self, tickets: list[Ticket], market: Market) -> list[Assignment]:
        """Send new prompts, or put them in the waiting room."""
        if len(tickets) > 1 and self._policy.goes_by_price:
            return self._admit_together(tickets, market)
        assignments = []
        for ticket in self._in_own_order(tickets):
            candidate = Candidate(ticket, self.workers)
            offers = self._offers(candidate, market)
            offer = self._choose(ticket, offers)
            if offer and self._policy.goes_by_price and (self._room or not self._can_start(ticket, offer, market)):
                seconds = min(market.prefill_seconds(ticket, other) for other in offers if other.price)
                self._waiters[ticket] = self._room.enter(candidate, ticket.prompt.priority, market.now, seconds)
            else:
                assignments.append(self._send(ticket, offer, market))
        return assignments

    def _admit_together(self, tickets: list[Ticket], market: Market) -> list[Assignment]:
        shares: dict[WorkerState, Share] = {}
        refusals = []
        for ticket, (_, offer) in self._try_out(tickets, market.now).items():
            if offer is None:
                refusals.append(Assignment(ticket, None))
            else:
                share = shares.setdefault(offer.worker, Share({}, 0.0))
                share.offers[ticket] = offer
                share.seconds += market.prefill_seconds(ticket, offer)
        for share in shares.values():
            waiter = self._room.enter(share, tickets[0].prompt.priority, market.now, share.seconds)
            self._waiters.update(dict.fromkeys(share.offers, waiter))
        return refusals

    def _call_waiters(self, market: Market) -> list[Assignment]:
        """Go down the line. A prompt that stays counts as queued on its worker for those behind it."""
        now, assignments, in_vain = market.now, [], 0
        open_workers = {worker for worker in self.workers if self._open_at(worker, market) <= now}
        limit = min(max(_LEAST_PRICED_WAITERS, _MAX_PRICED_WAITERS**2 // len(self._waiters)), _MAX_PRICED_WAITERS)
        if all(self._lacks_room(waiter, open_workers, now) for waiter in islice(self._room.in_order(now), limit)):
            return []
        # A worker that lacks room for one prompt may take a smaller one, unless that is less urgent.
        least_priority: dict[WorkerState, int] = {}
        for waiter in self._room.in_order(now):
            if in_vain == limit or (self.workers and not open_workers):
                break
            if isinstance(candidate := waiter.work, Candidate):
                candidate.follow(self.workers)
                if candidate.can_use_any(self.workers) and not candidate.can_use_any(open_workers):
                    continue
            promotions = waiter.promotions(now)
            priority = waiter.priority - promotions
            while next_up := self._next_of(waiter, market):
                ticket, offer = next_up
                if offer and not (
                    offer.worker in open_workers
                    and priority <= least_priority.get(offer.worker, priority)
                    and self._can_start(ticket, offer, market, is_overdue=promotions > 0)
                ):
                    self._count_ahead(waiter, ticket, offer, market)
                    least_priority.setdefault(offer.worker, priority)
                    if promotions:
                        open_workers.discard(offer.worker)
                    in_vain += isinstance(waiter.work, Candidate)
                    break
                self._stop_waiting(ticket)
                assignments.append(self._send(ticket, offer, market))
                if offer and isinstance(waiter.work, Share):
                    waiter.work.seconds -= market.prefill_seconds(ticket, offer)
                if offer and self._open_at(offer.worker, market) > now:
                    open_workers.discard(offer.worker)
        return assignments

    def _call_followers(
        self, arrivals: list[dict[Ticket, None]], sent: list[Assignment], market: Market
    ) -> list[Assignment]:
        """A prompt becomes a follower when it arrives, or when the one that it follows is sent."""
        suspects: dict[Waiter, Iterable[WorkerState]] = {}
        if hybrids := {a.offer.worker for a in sent if a.offer and not a.offer.worker.member.layout.is_plain}:
            suspects = dict.fromkeys(islice(self._room.in_order(market.now), _MAX_PRICED_WAITERS), hybrids)
        suspects |= {self._waiters[t]: self.workers for tickets in arrivals for t in tickets if t in self._waiters}
        assignments = []
        for waiter, workers in suspects.items():
            work = waiter.work
            if isinstance(work, Share):
                offers = [(ticket, offer) for ticket, offer in work.offers.items() if offer.predicted_tokens]
            elif any(worker.unknown_parting_tokens(work.ticket) for worker in workers):
                next_up = self._next_of(waiter, market)
                offers = [(work.ticket, next_up[1])] if next_up and next_up[1] else []
            else:
                continue
            for ticket, offer in offers:
                if 0 < offer.predicted_tokens <= offer.worker.unknown_parting_tokens(ticket):
                    self._stop_waiting(ticket)
                    assignments.append(self._send(ticket, offer, market))
                    if isinstance(work, Share):
                        work.seconds -= market.prefill_seconds(ticket, offer)
        return assignments

    def _lacks_room(self, waiter: Waiter, open_workers: set[WorkerState], now: float) -> bool:
        """Whether pricing it would surely be in vain. In a fleet that is out of memory, most rounds end here."""
        if not isinstance(work := waiter.work, Candidate) or waiter.promotions(now):
            return False
        work.follow(self.workers)
        return work.can_use_any(open_workers) and not any(
            worker.may_have_room(work.ticket, work.holding_on(worker).predicted_tokens) for worker in open_workers
        )

    def _next_of(self, waiter: Waiter, market: Market) -> tuple[Ticket, Offer | None] | None:
        """The waiter's next prompt, if it has one left, and where that would go now."""
        work = waiter.work
        if isinstance(work, Share):
            return next(iter(work.offers.items()), None)
        if work.ticket not in self._waiters:
            return None
        return work.ticket, self._choose(work.ticket, self._offers(work, market))

    def _count_ahead(self, waiter: Waiter, ticket: Ticket, offer: Offer, market: Market) -> None:
        outlook, work = market.outlooks[offer.worker], waiter.work
        outlook.ahead_seconds += work.seconds if isinstance(work, Share) else market.prefill_seconds(ticket, offer)
        outlook.ahead_tokens += offer.worker.unpinned_tokens(ticket)

    def _open_at(self, worker: WorkerState, market: Market) -> float:
        """When this router's own prompts leave the worker ready for another."""
        return worker.prefills.done_at - _lead_seconds(worker, market)

    def _can_start(self, ticket: Ticket, offer: Offer, market: Market, *, is_overdue: bool = False) -> bool:
        worker = offer.worker
        if worker.prefills.done_at > market.now and self._open_at(worker, market) > market.now:
            return False
        if is_overdue and not worker.prefills:  # Other routers may take every opening, so queue at the worker.
            return True
        if worker.report.others.prefill_tokens and (
            worker.others_prefill_seconds(market.outlooks[worker].speeds) > _lead_seconds(worker, market)
        ):
            return False
        return worker.may_have_room(ticket, offer.predicted_tokens)

    def _stop_waiting(self, ticket: Ticket) -> None:
        waiter = self._waiters.pop(ticket)
        if isinstance(waiter.work, Share):
            del waiter.work.offers[ticket]
            if waiter.work.offers:
                return
        self._room.leave(waiter)

    def _choose(self, ticket: Ticket, offers: list[Offer]) -> Offer | None:
        priced = [offer for offer in offers if offer.price]
        return self._policy.choose(ticket, priced, self._turn) if priced else None

    def _send(self, ticket: Ticket, offer: Offer | None, market: Market) -> Assignment:
        if offer is None:
            return Assignment(ticket, None)
        self._turn += 1
        worker, prompt = offer.worker, ticket.prompt
        uncached_tokens = (tokens := prompt.tokens) - offer.predicted_tokens
        load = Load(prompt.samples, uncached_tokens + ticket.delivered_tokens, prompt.samples * tokens)
        placed = self._placed[ticket] = _Placed(worker, load, ticket.chain_on(worker.member))
        worker.own_load += load
        worker.sent_keys.add(placed.chain)
        self._shortlister.note_sent(placed.chain, worker)
        worker.prefills.add(ticket, market.prefill_seconds(ticket, offer), market.now)
        if uncached_tokens > offer.predicted_tokens:
            worker.last_cold_at = market.now
        fading = math.exp(-uncached_tokens / sum(map(_cache_tokens, self.workers)))
        for other in self.workers:
            other.turnover *= fading
        worker.turnover += uncached_tokens / worker.member.cache_tokens
        return Assignment(ticket, offer)


def _lead_seconds(worker: WorkerState, market: Market) -> float:
    load = worker.own_load
    step_seconds = market.outlooks[worker].speeds.decode_seconds(load.sequences, load.context_tokens)
    return max(_LEAD_STEPS * step_seconds, _LEAST_LEAD_SECONDS)
