"""A request of many prompts is placed over many calls."""

from collections import Counter

import pytest

from tests.support.cluster import prompt
from tests.support.placements import assign, drain, placement_of, ticket
from warmroute_proto.link.jobs import Load
from warmroute_router.placement.offers import PricingRound

NAMES = "abcdefgh"


def begin(policy="warm"):
    placement = placement_of(NAMES, policy)
    tickets = [ticket([10 + at], 1) for at in range(400)]
    placement.arrive(tickets)
    return placement, tickets


@pytest.mark.parametrize("policy", ["warm", "round-robin"])
def test_no_call_prices_or_sends_more_than_a_few_prompts(policy, monkeypatch):
    priced, price = [], PricingRound._offer
    monkeypatch.setattr(PricingRound, "_offer", lambda *arguments: priced.append(1) or price(*arguments))
    (placement, _), sent, now = begin(policy), {}, 0
    while now is not None:
        priced.clear()
        new = assign(placement, now)
        assert (len(priced) < 200, len(new) < 30, len(sent) + len(new) + placement.waiting_prompts) == (True, True, 400)
        sent |= new
        now = placement.wake_at
    assert Counter(name for name, _ in sent.values()) == dict.fromkeys(NAMES, 50)


def test_another_request_passes_meanwhile_and_sees_no_load():
    placement, _ = begin()
    for _ in range(10):
        assert assign(placement, 0) == {}
    assert all(worker.load == Load() and not worker.sent_keys and not worker.prefills for worker in placement.workers)
    assert list(assign(placement, 0, other := ticket(prompt(0, 50)))) == [other]


def test_the_prompts_of_a_worker_that_goes_meanwhile_are_placed_again():
    placement, tickets = begin()
    assign(placement, 0)
    placement.remove_worker(placement.workers[0])
    sent = drain(placement, 0)
    assert {sent[each][0] for each in tickets} == set(NAMES[1:])


@pytest.mark.parametrize("policy", ["warm", "round-robin"])
@pytest.mark.parametrize("kept", [0, 1])
def test_prompts_that_are_released_meanwhile_are_not_sent(policy, kept):
    placement, tickets = begin(policy)
    assign(placement, 0)
    for each in tickets[: 400 - kept]:
        placement.release(each, 0)
    assert list(assign(placement, 0) if not kept else drain(placement, 0)) == tickets[400 - kept :]
    assert (placement.waiting_prompts, placement.wake_at) == (0, None)
