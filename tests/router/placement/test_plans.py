"""Whether a prompt is computed, loaded or pulled. Each worker prefills 1,000 tokens a second."""

import pytest
from msgspec.structs import replace

from tests.support.cluster import prompt
from tests.support.placements import assign, placement_of, ticket
from warmroute_index.members import Capability
from warmroute_index.tiers import Tier, TierSpace, View, view_id
from warmroute_proto.link.jobs import Load, Pull, TierGauges
from warmroute_router.placement.loads import Source
from warmroute_router.placement.placer import Placer
from warmroute_router.placement.policies import POLICIES
from warmroute_router.placement.regret import Regret

TIERS = (TierSpace(Tier.HOST), TierSpace(Tier.DISK))
PULLING = {
    "capabilities": frozenset([Capability.PULL]),
    "kv_digest": "kv",
    "kv_token_bytes": 2**17,
    "pull_address": "somewhere:1",
    "offered_tiers": (Tier.DEVICE,),
}


def in_tiers(tokens=1610, **held_blocks):
    """For each worker, how far its device reaches, then with host memory, then with the disk."""
    plain = ticket(prompt(0, tokens))
    units = {
        view_id(name.encode(), view): blocks
        for name, reaches in held_blocks.items()
        for view, blocks in zip(View, reaches, strict=False)
    }
    return replace(plain, match=replace(plain.match, units=units))


def report(worker, **changes):
    worker.take_report(replace(worker.report, **changes))


def time_loads(worker, source, tokens, seconds):
    report(worker, gauges=replace(worker.report.gauges, tiers=(TierGauges(source, None, tokens, seconds),)))


def choice(placement, request, now=0):
    return placement.preview([request], now)[request][1]


def with_a_busy_holder(placement):
    """Worker a has one second of prefill queued, so it is worth waiting for unless its cache can be pulled."""
    report(placement.workers[0], others=Load(1, 1000, 1000))
    return placement


def test_a_hit_is_split_by_tier_and_priced_at_each_ones_measured_speed():
    placement = placement_of("a", tiers=TIERS)
    gauges = (TierGauges("host", 0, 1000, 0.01), TierGauges("disk", 0, 1000, 0.1))
    report(placement.workers[0], gauges=replace(placement.workers[0].report.gauges, tiers=gauges))
    offer = choice(placement, in_tiers(a=(10, 30, 100)))
    assert (offer.predicted_tokens, offer.loaded_tokens) == (1600, {Source.HOST: 320, Source.DISK: 1120})
    assert offer.price.load_seconds == pytest.approx(320e-5 + 1120e-4)


def test_a_faster_tier_wins_and_a_tier_that_is_slower_than_computing_loses():
    placement = placement_of("abc", tiers=TIERS)
    assert choice(placement, in_tiers(a=(0, 0, 100), b=(0, 100, 100))).worker.member.name == "b"
    time_loads(placement.workers[0], "disk", 1000, 10.0)
    assert choice(placement, in_tiers(a=(0, 0, 100)), now=1).worker.member.name != "a"


@pytest.mark.parametrize(("loads_whole_prompts", "expected"), [(False, 1584), (True, 1600)])
def test_a_server_may_load_the_last_token_too(loads_whole_prompts, expected):
    placement = placement_of("a", tiers=TIERS, loads_whole_prompts=loads_whole_prompts)
    assert choice(placement, in_tiers(1600, a=(0, 100, 100))).predicted_tokens == expected


def test_an_idle_worker_pulls_from_a_busy_holder_and_an_idle_holder_keeps_its_prompt():
    placement = placement_of("ab", **PULLING)
    request = ticket(prompt(0, 1610), a=100, b=10)
    assert (choice(placement, request).worker.member.name, choice(placement, request).pull) == ("a", None)
    offer = choice(with_a_busy_holder(placement), request)
    assert (offer.worker.member.name, offer.pull) == ("b", Pull("somewhere:1", 1600))
    assert (offer.peer, offer.loaded_tokens) == (placement.workers[0], {Source.PEER: 1440})


@pytest.mark.parametrize("obstacle", ["no pulls", "other KV", "it failed the prompt"])
def test_nothing_is_pulled_from_a_peer_that_must_not_be_asked(obstacle):
    placement = Placer(POLICIES["warm"], pulls=obstacle != "no pulls")
    digest = "other" if obstacle == "other KV" else "kv"
    for worker in placement_of("a", **PULLING).workers + placement_of("b", **PULLING | {"kv_digest": digest}).workers:
        placement.add_worker(worker.member, worker.report)
    request = replace(ticket(prompt(0, 1610), a=100), failed_at=("a:1",) * (obstacle == "it failed the prompt"))
    assert choice(with_a_busy_holder(placement), request).pull is None


def test_a_slow_link_is_learnt_from_a_first_token_and_tried_again_much_later():
    placement = with_a_busy_holder(placement_of("abc", **PULLING))
    first = ticket(prompt(0, 1610), a=100)
    assert assign(placement, 0, first) == {first: ("b", 1600)}
    placement.prefilled(first, 8.01)
    placement.release(first, 8.01)
    second = ticket(prompt(1, 1610), a=100)
    assert choice(placement, second, now=9).worker.member.name == "a"
    assert placement.workers[2].loader.token_seconds[Source.PEER] == pytest.approx(8 / 1600)
    assert choice(placement, second, now=1000).pull


@pytest.mark.parametrize("has_first_token", [False, True])
def test_ordered_loads_return_to_zero(has_first_token):
    placement = with_a_busy_holder(placement_of("ab", **PULLING))
    holder, puller = (worker.loader for worker in placement.workers)
    request = ticket(prompt(0, 1610), a=100)
    choice(placement, request)
    assign(placement, 0, request)
    assert holder.serving_tokens == puller.ordered_tokens[Source.PEER] == 1600
    if has_first_token:
        placement.prefilled(request, 1)
    placement.release(request, 2)
    assert holder.serving_tokens == puller.ordered_tokens[Source.PEER] == 0


def test_no_copy_is_made_once_the_fleet_keeps_computing_what_it_had():
    placement = placement_of("ab", **PULLING)
    for _ in range(10):
        evicted = ticket(prompt(1, 4000))
        assign(placement, 0, evicted)
        placement.release(evicted, 0)
    assert choice(with_a_busy_holder(placement), ticket(prompt(0, 1610), a=100)).worker.member.name == "a"


def test_regret_counts_only_missed_tokens_that_were_sent_before():
    regret = Regret()
    chains = [next(iter(ticket(prompt(seed, 51_200)).match.chains.values())) for seed in range(2)]
    regret.note_miss(chains[0], 0, 16)
    regret.note_miss(chains[0], 51_200, 16)
    regret.note_miss(chains[1], 0, 16)
    assert regret.share == 0
    regret.note_miss(chains[0], 25_600, 16)
    assert regret.share == pytest.approx(1 / 5, abs=0.01)


def test_a_new_conversation_avoids_a_device_whose_conversations_are_only_pausing():
    placement = placement_of("ab", tiers=TIERS, cache_tokens=10_000)
    report(placement.workers[0], others=Load(4, 0, 8000))
    assert choice(placement, ticket(prompt(0, 1000)), now=0).worker.member.name == "b"
    report(placement.workers[0], others=Load())
    assert choice(placement, ticket(prompt(0, 1000)), now=2).worker.member.name == "b"


def test_pulls_go_one_at_a_time_until_a_link_has_been_timed():
    placement = with_a_busy_holder(placement_of("abc", **PULLING))
    assign(placement, 0, ticket(prompt(0, 1610), a=100))
    second = ticket(prompt(1, 1610), a=100)
    assert choice(placement, second).pull is None
    time_loads(placement.workers[1], "peer", 1600, 0.01)
    assert choice(placement, second, now=1).pull


@pytest.mark.parametrize("began_at", [1, 1000])
def test_a_link_that_once_worked_and_now_only_stalls_is_soon_left_alone(began_at):
    placement = with_a_busy_holder(placement_of("ab", **PULLING))
    puller = placement.workers[1]
    time_loads(puller, "peer", 1600, 0.01)
    choice(placement, ticket(prompt(0, 1610)))
    stalls = 0
    for now in range(began_at, began_at + 50, 10):
        request = ticket(prompt(now, 1610), a=100)
        if choice(placement, request, now).pull:
            assign(placement, now, request)
            stalls += 1
            time_loads(puller, "peer", 1600, 0.01 + 3 * stalls)
            placement.prefilled(request, now + 4.6)
            placement.release(request, now + 4.6)
    assert 1 <= stalls <= 2


def test_a_long_pull_is_not_risked_on_a_link_that_has_never_been_timed():
    """Its 8 GB would take 0.7 s on the link that is hoped for, and the holder is busy for 3 s."""
    placement = placement_of("ab", **PULLING, context_tokens=2**17, cache_tokens=2**20)
    report(placement.workers[0], others=Load(1, 3000, 3000))
    request = ticket(prompt(0, 64_010), a=4000)
    assert choice(placement, request).worker.member.name == "a"
    time_loads(placement.workers[1], "peer", 1600, 0.01)
    assert choice(placement, request, now=1).pull == Pull("somewhere:1", 64_000)
