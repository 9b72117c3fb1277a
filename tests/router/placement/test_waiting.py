"""When a prompt is held at the router, and in what order the held ones go."""

from dataclasses import replace

import pytest
from msgspec import structs

from tests.support.cluster import prompt
from tests.support.placements import SPEEDS, assign, drain, placement_of, ticket
from warmroute_index.layout import CacheGroup, GroupKind, Layout
from warmroute_index.members import ChainKind
from warmroute_proto.link.jobs import Gauges, Load
from warmroute_router.placement.waiting import PATIENCE_SECONDS

HYBRID = ChainKind(Layout((CacheGroup(GroupKind.FULL, 16), CacheGroup(GroupKind.RECURRENT, 16)), 16))


def busy(names="a", tokens=2000, **changes):
    """Worker a has just been sent a prompt."""
    placement, running = placement_of(names, **changes), ticket(prompt(99, tokens))
    assert assign(placement, 0, running) == {running: ("a", 0)}
    return placement, running


def test_a_quiet_cluster_holds_nothing():
    placement = placement_of("ab")
    for now in range(20):
        sent = [ticket(prompt(2 * now + label, 5000)) for label in range(2)]
        assert (len(assign(placement, now, *sent)), placement.wake_at) == (2, None)
        for ended in sent:
            placement.prefilled(ended, now + 0.1)


def test_a_prompt_leaves_before_its_worker_runs_dry_or_as_soon_as_a_first_token_tells():
    for is_told in (False, True):
        (placement, running), held = busy(tokens=900), ticket(prompt(0, 100))
        assert assign(placement, 0.1, held) == {}
        assert 0.7 < placement.wake_at < 0.9
        if is_told:
            placement.prefilled(running, 0.2)
        assert assign(placement, 0.2 if is_told else placement.wake_at) == {held: ("a", 0)}


@pytest.mark.parametrize(("blocks", "expected"), [(120, {}), (5, {"b"})])
def test_a_prompt_waits_for_its_cache_only_while_that_beats_recomputing(blocks, expected):
    placement, _ = busy("ab")
    sent = assign(placement, 0, ticket(prompt(0, 2000), a=blocks))
    assert {worker for worker, _ in sent.values()} == set(expected)


def test_a_cold_prompt_takes_whichever_worker_is_free_first():
    placement, _ = busy("ab")
    longer, held = ticket(prompt(0, 3000)), ticket(prompt(1, 500))
    assert assign(placement, 0, longer, held) == {longer: ("b", 0)}
    placement.release(longer, 0.5)
    assert assign(placement, 0.5) == {held: ("b", 0)}


def test_priority_goes_first_then_short_work_then_arrival():
    placement, _ = busy()
    low, long, short, later, urgent = (
        ticket(prompt(label, tokens), priority=priority)
        for label, (tokens, priority) in enumerate([(100, 1), (900, 0), (200, 0), (200, 0), (900, -1)])
    )
    assert assign(placement, 0, low, long, short, later, urgent) == {}
    assert list(drain(placement, 0)) == [urgent, short, later, long, low]


def test_an_urgent_prompt_passes_the_rest_of_a_long_list():
    placement, urgent = placement_of("a"), ticket(prompt(99, 1000), priority=-1)
    placement.arrive([ticket(prompt(label, 1000)) for label in range(10)])
    assert len(assign(placement, 0)) == 1
    assert assign(placement, 0.1, urgent) == {}
    assert next(iter(drain(placement, 0.1))) is urgent


@pytest.mark.parametrize(("priority", "bound_seconds"), [(0, 40), (1, 40 + PATIENCE_SECONDS)])
def test_an_endless_stream_of_short_prompts_starves_no_one(priority, bound_seconds):
    (placement, _), long = busy(), ticket(prompt(0, 2000), priority=priority)
    sent, now = assign(placement, 0, long), 0.0
    while long not in sent:
        now += 0.25
        assert now < bound_seconds + 5
        sent = assign(placement, now, ticket(prompt(1 + int(4 * now), 250)))
    assert now > bound_seconds - 10


def test_a_prompt_without_room_lets_smaller_ones_pass_but_not_less_urgent_ones_and_not_for_ever():
    placement, running = busy(tokens=600, cache_tokens=1000)
    placement.prefilled(running, 1)
    large, small, low, late = (ticket(prompt(n, 500 if n == 0 else 20), priority=int(n == 2)) for n in range(4))
    assert assign(placement, 1, large, low) == {}
    assert list(assign(placement, 12, small)) == [small]
    assert assign(placement, 12 + PATIENCE_SECONDS, late) == {}
    placement.release(running, 50)
    assert next(iter(assign(placement, 50))) is large


def test_other_routers_cannot_keep_a_prompt_out_for_ever():
    placement, held = placement_of("a", cache_tokens=1000), ticket(prompt(0, 500))
    worker = placement.workers[0]
    worker.take_report(structs.replace(worker.report, others=Load(2, 0, 900), gauges=Gauges(900, 900, speeds=SPEEDS)))
    assert assign(placement, 0, held) == {}
    assert assign(placement, 11 + PATIENCE_SECONDS) == {held: ("a", 0)}


def test_a_hit_that_other_routers_may_have_pinned_needs_no_room():
    placement, warm = placement_of("a", cache_tokens=1000), ticket(prompt(0, 801), a=50)
    worker = placement.workers[0]
    worker.take_report(structs.replace(worker.report, others=Load(1, 0, 800), gauges=Gauges(816, 816, speeds=SPEEDS)))
    assert assign(placement, 0, warm) == {warm: ("a", 800)}


def test_a_waiting_prompt_still_finds_the_blocks_of_one_that_has_ended():
    (placement, running), follower = busy("ab"), ticket([*prompt(99, 2000), 5])
    assert assign(placement, 0, follower) == {}
    placement.prefilled(running, 1)
    placement.release(running, 1)
    assert assign(placement, 1) == {follower: ("a", 2000)}


def test_prompts_that_wait_for_one_worker_do_not_keep_others_from_a_free_one():
    placement, _ = busy("ab", tokens=60_000)
    placement.set_member(placement.workers[1], replace(placement.workers[1].member, cache_tokens=500))
    too_long = [ticket(prompt(label, 600)) for label in range(50)]
    fitting = ticket(prompt(60, 400), priority=1)
    assert assign(placement, 0, *too_long, fitting) == {fitting: ("b", 0)}


@pytest.mark.parametrize("is_one_request", [False, True])
@pytest.mark.parametrize("is_first_held", [False, True])
def test_a_hybrid_worker_hears_at_once_of_each_place_where_a_prompt_parts_from_its_own(is_one_request, is_first_held):
    placement = placement_of("a", layout=HYBRID.layout)
    if is_first_held:
        assign(placement, -1, earlier := ticket(prompt(99, 5000), kind=HYBRID))
    # Of two that part at one place, only one need tell. The first is the longest and the most urgent.
    first, second, third, fourth = tickets = [
        ticket(prompt(0, shared) + prompt(1 + at, 1000 - at), kind=HYBRID, priority=min(at, 1))
        for at, shared in enumerate((960, 960, 960, 480))
    ]
    for request in [tickets] if is_one_request else [[each] for each in tickets]:
        placement.arrive(request)
    if is_first_held:
        assert assign(placement, -0.5) == {}
        placement.release(earlier, 0)
    sent = assign(placement, 0)
    assert (sent.pop(first), sent.pop(fourth)) == (("a", 0), ("a", 480))
    assert sent in ({second: ("a", 960)}, {third: ("a", 960)})


def test_a_prompt_that_extends_one_on_a_hybrid_worker_waits_like_any_other():
    placement, first = placement_of("a", layout=HYBRID.layout), ticket(prompt(0, 970), kind=HYBRID)
    assert assign(placement, 0, first, ticket(prompt(0, 1500), kind=HYBRID)) == {first: ("a", 0)}


def serve_in_order(placement, now, arrivals, seconds):
    """Each prompt ends once it is prefilled. `arrivals` makes one for each tenth of a second. Returns those sent."""
    sent, running = [], {}
    for tick in range(round(10 * seconds)):
        at = now + tick / 10
        for done in [each for each, ends_at in running.items() if ends_at <= at]:
            placement.prefilled(done, at)
            placement.release(done, at)
            del running[done]
        for each, (_, hit) in assign(placement, at, *arrivals(tick)).items():
            running[each] = max([at, *running.values()]) + (each.prompt.tokens - hit) / 1000
            sent.append(each)
    return sent


def test_under_overload_warm_turns_go_first_and_cold_prompts_keep_a_share():
    placement = placement_of("a")
    cold = [ticket(prompt(label, 500)) for label in range(40)]

    def arrivals(tick):
        """The warm turns alone take all of the worker's time."""
        return [ticket(prompt(100 + tick, 420), a=20), *(cold if tick == 1 else ())]

    sent_cold = [each for each in serve_in_order(placement, 0, arrivals, 60) if each in cold]
    assert sent_cold == cold[: len(sent_cold)]
    assert 3 <= len(sent_cold) <= 8
    assert set(cold) <= {*sent_cold, *serve_in_order(placement, 60, lambda _: [], 40)}


def test_small_cold_prompts_that_pass_a_large_one_do_not_put_off_its_turn():
    """Warm turns overlap, so the worker never has room for it unless it is overdue."""
    placement = placement_of("a", cache_tokens=8000)
    large = ticket(prompt(0, 6500))
    ends = {}
    for now in range(1, 400):
        for ended in [each for each, end in ends.items() if end == now]:
            placement.release(ended, now)
        sent = assign(placement, now, *[large] * (now == 105))
        if not now % 10:
            sent |= assign(placement, now, ticket(prompt(now, 2000), a=75))
            sent |= assign(placement, now, ticket(prompt(now + 1, 10)))  # It falls due behind that one's prefill.
        if large in sent:
            break
        for each in sent:
            placement.prefilled(each, now)
            ends[each] = now + (15 if each.prompt.tokens > 10 else 1)
    assert 105 + PATIENCE_SECONDS < now < 105 + 20 * 6.5 + 2 * PATIENCE_SECONDS
