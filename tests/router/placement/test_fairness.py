"""How accounts share workers."""

import random
from dataclasses import replace

import pytest
from msgspec import structs

from tests.support.cluster import prompt
from tests.support.floods import FULL_STEP_SECONDS, Flood, Traffic
from tests.support.placements import SPEEDS, assign, placement_of, ticket
from warmroute_proto.link.jobs import Gauges, Load
from warmroute_proto.replies import PromptUsage, Usage
from warmroute_router.placement.waiting import PATIENCE_SECONDS
from warmroute_router.tenants import Stake

ANN, BOB = Stake("ann"), Stake("bob")
WARM = Traffic("warm", 1, 8200, 50, shared_tokens=8000)
COLD = Traffic("cold", 0.5, 2000, 50)
SHORT_RUN = {"seconds": 30, "warm_up_seconds": 8, "workers": 1}


def tickets(stake, count, tokens=1000, first_label=0, **options):
    return [ticket(prompt(first_label + label, tokens), stake=stake, **options) for label in range(count)]


def in_order_sent(placement, now, *requests):
    """Each prompt gets its first token when the worker is next looked at."""
    order = list(assign(placement, now, *requests))
    while placement.wake_at is not None:
        now = placement.wake_at
        for each in order[-1:]:
            placement.prefilled(each, now)
        order += assign(placement, now)
    return order


def with_slots(slots):
    placement = placement_of("a")
    worker = placement.workers[0]
    worker.take_report(structs.replace(worker.report, gauges=Gauges(speeds=SPEEDS, slots=slots)))
    return placement


def run(placement, now, until):
    """Each prompt gets its first token as soon as it is sent, and never ends. Returns when each was sent."""
    sent = {}
    while now is not None and now < until:
        for each in assign(placement, now):
            sent[each] = now
            placement.prefilled(each, now)
        now = now + 0.01 if placement.waiting_prompts else None
    return sent


@pytest.mark.parametrize(
    "flood",
    [
        Traffic("flood", 40, 8000, 20, priority=-1000),
        Traffic("flood", 100, 200, 1000, priority=-1000, spread=0),
        Traffic("flood", 40, 4000, 20, priority=-1000, routers=(1,)),
    ],
    ids=["long prompts", "long outputs", "at another router"],
)
def test_a_flood_at_top_priority_costs_another_tenant_less_than_a_step(flood):
    alone = Flood([WARM, COLD], **SHORT_RUN)
    flooded = Flood([flood, WARM, COLD], **SHORT_RUN)
    for name in ("warm", "cold"):
        assert flooded.mean_wait(name) < 2 * alone.mean_wait(name) + FULL_STEP_SECONDS


def test_served_work_follows_the_weights_whatever_the_priorities_and_lengths():
    one = Traffic("one", 80, 2000, 1, priority=-1000)
    served = Flood([one, replace(one, name="two", weight=2, prompt_tokens=3000, priority=5)], **SHORT_RUN).tokens
    assert served["two"] / served["one"] == pytest.approx(2, rel=0.1)


def test_floods_of_long_outputs_take_turns_all_the_time():
    one = Traffic("one", 40, 50, 900)
    started = Flood([one, replace(one, name="two", weight=2)], seconds=24, warm_up_seconds=12, workers=1).started
    assert started["two"] / started["one"] == pytest.approx(2, rel=0.3)


def test_a_cached_token_is_nearly_free():
    placement = placement_of("a")
    cold = tickets(ANN, 20)
    warm = tickets(BOB, 100, first_label=100, a=58)
    order = in_order_sent(placement, 0, *cold, *warm)
    assert 5 < len(set(order[:60]) & set(warm)) / len(set(order[:60]) & set(cold)) < 15


def test_long_outputs_are_charged_once_they_are_known():
    placement = placement_of("a")
    (first,) = assign(placement, 0, *tickets(ANN, 1))
    placement.settle(first.prompt, Usage(1000, 5000, 6000, 0, [PromptUsage(1000, 0, 0, "a")]))
    anns, bobs = tickets(ANN, 5, first_label=10), tickets(BOB, 5, first_label=20)
    assert in_order_sent(placement, 0, *anns, *bobs)[:5] == bobs


def test_an_account_that_was_idle_has_saved_nothing_up():
    placement = placement_of("a")
    in_order_sent(placement, 0, *tickets(ANN, 20))
    anns, bobs = tickets(ANN, 10, first_label=30), tickets(BOB, 10, first_label=50)
    order = in_order_sent(placement, 100, *bobs, *anns)
    assert len(set(order[:10]) & set(anns)) >= 3


def test_a_few_long_prompts_at_a_time_get_no_more_than_their_share():
    placement = placement_of("a")
    flood = tickets(ANN, 100, 250)
    long = tickets(BOB, 4, 5000, first_label=200)
    order = in_order_sent(placement, 0, *flood, *long)
    assert order.index(long[-1]) > 50


@pytest.mark.parametrize("is_one_request", [False, True])
def test_a_flood_of_long_outputs_leaves_slots_for_others(is_one_request):
    placement = with_slots(32)
    flood = tickets(ANN, 100, 20, priority=-1000)
    for request in [flood] if is_one_request else [[each] for each in flood]:
        placement.arrive(request)
    assert len(run(placement, 0, 2 * PATIENCE_SECONDS)) == 30
    (small,) = tickets(BOB, 1, 20, first_label=200)
    assert list(assign(placement, 2 * PATIENCE_SECONDS, small)) == [small]


def test_a_flood_does_not_pile_up_on_a_worker_that_is_slower_than_it_seems():
    placement = placement_of("a")
    sent = assign(placement, 0, *tickets(ANN, 20))
    for now in range(1, 10):
        sent |= assign(placement, now)
    assert len(sent) == 2


def test_without_keys_a_large_request_enters_a_worker_in_parts():
    placement = with_slots(64)
    placement.arrive([ticket([10 + label]) for label in range(600)])
    first_part = run(placement, 0, 5)
    assert len(first_part) == 256
    for each in list(first_part)[:10]:
        placement.release(each, 5)
    assert len(run(placement, 5, 6)) == 10


def test_a_router_that_has_little_of_a_full_worker_gets_further_into_the_reserve():
    placement = with_slots(256)
    worker = placement.workers[0]
    worker.take_report(structs.replace(worker.report, others=Load(240, 0, 4800)))
    for each in tickets(ANN, 50, 20):
        placement.arrive([each])
    assert len(run(placement, 0, 2)) == 8


@pytest.mark.parametrize("own_debt_tokens", [20, 200_000])
def test_where_priorities_count_between_keys_they_hold_a_prompt_back_for_less_than_a_minute(own_debt_tokens):
    ann, bob = (replace(stake, heeds_priorities=True) for stake in (ANN, BOB))
    placement = placement_of("a")
    (earlier,) = assign(placement, 0, ticket(prompt(0, own_debt_tokens), stake=bob))
    placement.release(earlier, 0)
    flood = tickets(ann, 200, 500, first_label=1, priority=-1000)
    (small,) = tickets(bob, 1, 50, first_label=300)
    sent = assign(placement, 0, *flood, small)
    now = 0
    while small not in sent:
        now = placement.wake_at
        for each in sent:
            placement.release(each, now)
        sent = assign(placement, now)
    assert PATIENCE_SECONDS <= now < 60


@pytest.mark.parametrize("seed", range(5))
def test_nothing_stays_counted_whatever_way_prompts_end(seed):
    rng = random.Random(seed)
    placement = placement_of("ab", cache_tokens=4000)
    live = {}
    for step in range(300):
        now = step / 10
        request = tickets(rng.choice([ANN, BOB]), rng.choice([1, 1, 3]), rng.randrange(1, 900), first_label=3 * step)
        placement.arrive(request)
        live |= dict.fromkeys(request)
        for each in assign(placement, now):
            if rng.random() < 0.5:
                placement.prefilled(each, now)
        for each in rng.sample(list(live), len(live) // 8):
            placement.release(each, now)
            del live[each]
    for each in live:
        placement.release(each, 30)
    fairness = placement._room.fairness
    left = [fairness._running, fairness._growths, fairness._guards, fairness._waiting_prompts]
    assert not any([*left, *(account.sequences for account in fairness.accounts.values())])
