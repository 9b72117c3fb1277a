"""Lets a *follower* skip the line: a prompt whose hit on a hybrid worker lies inside one that is being computed there.

Such a worker keeps a window or a state only where it knows that two prompts part, so it must see both in time.

    being computed   [ shared start ........ | its own rest ..... ]
    follower         [ shared start ........ | another rest ]
                                             ^ kept only if the follower comes before the prefill passes here
"""

from collections.abc import Iterable

from warmroute_router.placement.bookings import Assignment
from warmroute_router.placement.offers import PricingRound
from warmroute_router.placement.tickets import Ticket
from warmroute_router.placement.turns import Turns
from warmroute_router.placement.waiting import Share, Waiter, WaitingRoom
from warmroute_router.placement.worker_state import WorkerState


def call_followers(
    turns: Turns, room: WaitingRoom, pricing: PricingRound, arrived: Iterable[Ticket], sent: list[Assignment]
) -> None:
    """A prompt becomes a follower when it arrives, or when the one that it follows is sent."""
    suspects: dict[Waiter, Iterable[WorkerState]] = {}
    hybrids = {each.offer.worker for each in sent if each.offer and not each.offer.worker.member.layout.is_plain}
    if hybrids:
        suspects = dict.fromkeys(room.front(pricing.now), hybrids)
    suspects |= {room.waiter_of(ticket): pricing.workers for ticket in arrived if ticket in room}
    for waiter, workers in suspects.items():
        for each in _possible_followers(waiter, workers, turns):
            if each.offer and 0 < each.offer.predicted_tokens <= each.offer.worker.unknown_parting_tokens(each.ticket):
                turns.send(waiter, each.ticket, each.offer)


def _possible_followers(waiter: Waiter, workers: Iterable[WorkerState], turns: Turns) -> list[Assignment]:
    work = waiter.work
    if isinstance(work, Share):
        if work.worker.member.layout.is_plain:
            return []
        return [Assignment(ticket, offer) for ticket, offer in work.offers.items() if offer.predicted_tokens]
    if not any(worker.unknown_parting_tokens(work.ticket) for worker in workers):
        return []
    next_up = turns.next_of(waiter)
    return [next_up] if next_up else []
