import itertools
import random
from collections import Counter
from dataclasses import astuple, replace

import pytest
from msgspec import structs

from tests.index.blocks import keys, member, prefixes
from tests.support.cluster import prompt
from tests.support.placements import SPEEDS, assign, drain, place, placement_of, ticket
from warmroute_index.layout import CacheGroup, GroupKind, Layout
from warmroute_index.members import ChainKind
from warmroute_proto.link.jobs import Gauges, Load, Report, Sampling, Speeds
from warmroute_proto.token_ids import pack_ids
from warmroute_router.dispatch.prompt_keys import PromptHasher
from warmroute_router.placement import offers
from warmroute_router.placement.offers import PricingRound
from warmroute_router.placement.policies import POLICIES
from warmroute_router.placement.pricing import price
from warmroute_router.placement.sent_chains import SentChains
from warmroute_router.placement.tickets import Match, Ticket
from warmroute_router.request import Prompt


def test_the_longest_match_wins_and_the_prediction_follows_the_hit_rule():
    assert place(placement_of("abc"), ticket(prompt(0, 64), a=1, b=4, unknown=4)) == [("b", 48)]


def test_round_robin_takes_turns_and_still_predicts():
    placement = placement_of("ab", "round-robin")
    placed = [place(placement, ticket(prompt(label, 65), b=4))[0] for label in range(4)]
    assert placed == [("a", 0), ("b", 64)] * 2


def test_load_from_other_routers_outweighs_a_short_match_but_not_a_long_one():
    for blocks, expected in ((1, "b"), (60, "a")):
        placement = placement_of("ab")
        placement.workers[0].report = Report(b"a", Load(1, 1500, 1500), Gauges(speeds=SPEEDS))
        assert place(placement, ticket(prompt(0, 1000), a=blocks))[0][0] == expected


def test_a_full_cache_does_not_attract_new_prefixes_by_a_shared_header():
    placement = placement_of("ab")
    placement.workers[0].report = Report(b"a", Load(), Gauges(used_tokens=10**6))
    assert place(placement, ticket(prompt(0, 1000), a=2)) == [("b", 0)]


@pytest.mark.parametrize(("other_sequences", "share"), [(0, 1), (2, 0.5), (6, 0.25)])
def test_a_router_weighs_a_lack_of_room_by_its_share_of_the_load(other_sequences, share):
    placement, late = placement_of("ab", cache_tokens=2000), ticket(prompt(1, 1000))
    assert place(placement, ticket(prompt(0, 33), a=2))[0][0] == "a"
    placement.workers[1].report = Report(b"b", Load(other_sequences), Gauges(speeds=SPEEDS))
    queues = []
    for pinned_tokens in (1000, 1500):
        placement.workers[0].report = Report(b"a", Load(), Gauges(pinned_tokens=pinned_tokens, speeds=SPEEDS))
        queues.append(placement.preview([late], 0)[late][0][0].price.queue_seconds)
    assert queues[1] - queues[0] == pytest.approx(share * 2 * 500 * SPEEDS.prefill_token_seconds)


def test_new_prefixes_take_turns_among_idle_workers_whatever_hits_come_between():
    placement, homes = placement_of("ab"), []
    for now in range(0, 8, 2):
        for offset, sent in enumerate((ticket(prompt(now, 100)), ticket(prompt(99, 100), b=6))):
            homes.append(place(placement, sent, now=now + offset)[0][0])
            placement.release(sent, 0)
    assert homes[::2] == ["a", "b", "a", "b"]


def test_blocks_of_a_prompt_in_flight_count_as_held_until_it_ends():
    placement, first, second = placement_of("ab"), ticket(prompt(0, 1000)), ticket([*prompt(0, 900), 5])
    assert place(placement, first, second) == [("a", 0), ("a", 896)]
    placement.release(first, 0)
    placement.release(second, 0)
    assert [offer.matched_tokens for offer in placement.preview([second], 0)[second][0]] == [0, 0]


@pytest.mark.parametrize("max_tokens", [100, 256, 4096])
@pytest.mark.parametrize("prefix_tokens", [64, 1024, 65_536])
def test_long_generations_spread_a_hot_prefix_over_every_worker(prefix_tokens, max_tokens):
    prefix = prompt(0, prefix_tokens)
    tickets = [ticket([*prefix, tail], max_tokens, a=prefix_tokens // 16) for tail in range(64)]
    shares = Counter(worker for worker, _ in place(placement_of("abcd"), *tickets))
    assert min(shares[worker] for worker in "abcd") >= 8


def test_short_generations_stay_with_their_prefix():
    tickets = [ticket([*prompt(0, 2048), tail], 8, a=128) for tail in range(32)]
    assert set(place(placement_of("abcd"), *tickets)) == {("a", 2048)}


def test_a_prompt_goes_only_where_it_fits():
    placement = placement_of("")
    for name, cache_tokens in (("small", 100), ("large", 200)):
        placement.add_worker(member(name, cache_tokens=cache_tokens), Report(name.encode(), Load(), Gauges()))
    assert place(placement, ticket(prompt(0, 100), small=6), ticket(prompt(1, 200))) == [("large", 0), None]


def test_a_worker_with_room_for_the_whole_output_is_preferred_unless_the_length_is_open():
    for max_tokens, expected in ((56, "small"), (300, "large"), (4096, "small")):
        placement = placement_of("")
        for name, cache_tokens in (("small", 256), ("large", 16_384)):
            placement.add_worker(member(name, cache_tokens=cache_tokens), Report(name.encode(), Load(), Gauges()))
        assert place(placement, ticket(prompt(0, 200), max_tokens, small=12))[0][0] == expected


@pytest.mark.parametrize("policy", POLICIES)
def test_a_preview_foretells_the_placement_and_changes_nothing(policy):
    tickets = [ticket(prompt(0, 50)), ticket(prompt(1, 50)), ticket(prompt(2, 50)), ticket([*prompt(2, 49), 3])]
    placement = placement_of("abc", policy)
    previews = placement.preview(tickets, 5)
    foretold = [(previews[t][1].worker.member.name, previews[t][1].predicted_tokens) for t in tickets]
    assert foretold == place(placement, *tickets) == place(placement_of("abc", policy), *tickets)


@pytest.mark.parametrize("policy", POLICIES)
def test_the_order_of_a_requests_prompts_changes_nothing(policy):
    tickets = [ticket(prompt(0, 64)), ticket(prompt(0, 100)), ticket(prompt(1, 100)), ticket(prompt(2, 80), b=2)]
    outcomes = {
        frozenset(zip(order, place(placement_of("abc", policy), *order), strict=True))
        for order in itertools.permutations(tickets)
    }
    assert len(outcomes) == 1


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(5))
def test_after_any_history_each_prompt_was_sent_once_and_load_returns_to_zero(policy, seed):
    rng, placement, now = random.Random(seed), placement_of("abc", policy, cache_tokens=1000), 0.0
    workers, waiting, running = list(placement.workers), [], []
    for _ in range(200):
        now += rng.expovariate(5)
        tickets = [
            ticket(prompt(rng.randrange(3), rng.randint(1, 600)), priority=rng.randint(0, 1), a=rng.randint(0, 1))
            for _ in range(rng.choice([1, 1, 3]))
        ]
        placement.arrive(tickets)
        waiting += tickets
        if rng.random() < 0.05:
            placement.remove_worker(gone := rng.choice(placement.workers))
            workers.append(placement.add_worker(gone.member, gone.report))
        if rng.random() < 0.3:
            placement.release(waiting.pop(rng.randrange(len(waiting))), now)
        for assignment in placement.assign(now):
            assert assignment.offer.worker in placement.workers
            waiting.remove(assignment.ticket)
            running.append(assignment.ticket)
        assert (placement.waiting_prompts, placement.wake_at is None) == (len(waiting), not waiting)
        assert sum(worker.load.sequences for worker in workers) == len(running)
        while running and rng.random() < 0.6:
            placement.prefilled(rng.choice(running), now)
            placement.release(ended := running.pop(rng.randrange(len(running))), now)
            placement.release(ended, now)
    for ended in waiting + running:
        placement.release(ended, now)
    assert (placement.assign(now), placement.waiting_prompts, placement.wake_at) == ([], 0, None)
    assert {(w.load, len(w.sent_keys), w.sent_tokens, len(w.prefills)) for w in workers} == {(Load(), 0, 0, 0)}


@pytest.mark.parametrize("max_tokens", [1, 16, 4096])
@pytest.mark.parametrize("tokens", [33, 1025])
@pytest.mark.parametrize("distinct", [4, 32])
def test_a_list_of_32_warm_prompts_on_four_workers_all_hit(distinct, tokens, max_tokens):
    homes = ["abcd"[number % 4] for number in range(32)]
    tickets = [
        ticket([*prompt(number % distinct, tokens - 1), number], max_tokens, **{home: tokens // 16})
        for number, home in enumerate(homes)
    ]
    assert place(placement_of("abcd"), *tickets) == [(home, tokens - 1) for home in homes]


@pytest.mark.parametrize("max_tokens", [1, 4096])
@pytest.mark.parametrize("as_one_request", [True, False])
def test_sixteen_cold_prompts_compute_their_shared_prefix_once_on_each_worker_used(as_one_request, max_tokens):
    placement, tickets = placement_of("abcd"), [ticket([*prompt(0, 2048), tail], max_tokens) for tail in range(16)]
    if as_one_request:
        sent = place(placement, *tickets)
    else:
        sent = list((assign(placement, 0, *tickets) | drain(placement, 0)).values())
    assert sorted(worker for worker, hit in sent if hit != 2048) == sorted({worker for worker, _ in sent})


LARGE_FLEET = [f"w{number}" for number in range(200)]


def test_a_large_fleet_is_priced_in_part_and_still_finds_the_holder_and_the_blocks_on_their_way(monkeypatch):
    placement, priced = placement_of(LARGE_FLEET), []
    monkeypatch.setattr(offers, "price", lambda *terms: priced.append(terms) or price(*terms))
    for name in ("w150", "w170"):
        assert place(placement, ticket(prompt(int(name[1:]), 64), **{name: 3})) == [(name, 48)]
    held = dict.fromkeys(LARGE_FLEET, 2) | {"w150": 64}
    assert place(placement, ticket(prompt(0, 1025), **held), now=1) == [("w150", 1024)]
    assert place(placement, ticket(prompt(0, 2049), w170=128), now=2) == [("w170", 2048)]
    assert place(placement, ticket(prompt(0, 2050)), now=3) == [("w170", 2048)]
    assert len(priced) < len(LARGE_FLEET)


@pytest.mark.parametrize("as_one_request", [True, False])
def test_a_burst_reaches_every_worker_of_a_large_fleet(as_one_request):
    placement, tickets = placement_of(LARGE_FLEET), [ticket(prompt(label, 500)) for label in range(200)]
    assign(placement, 0, ticket(prompt(200, 500), w0=31), ticket(prompt(201, 500), w0=31))
    sent = place(placement, *tickets) if as_one_request else assign(placement, 0, *tickets).values()
    assert len({worker for worker, _ in sent}) >= 199


def test_the_one_worker_of_a_large_fleet_that_fits_is_found_and_a_preview_lists_all():
    placement, long = placement_of(LARGE_FLEET, cache_tokens=100), ticket(prompt(0, 200), w0=5)
    placement.add_worker(member("large", cache_tokens=1000), Report(b"large", Load(9, 0, 500), Gauges()))
    listed, chosen = placement.preview([long], 0)[long]
    assert [offer.worker for offer in listed] == placement.workers
    assert chosen in listed
    assert place(placement, long) == [("large", 0)]


def with_speeds(**slowness):
    placement = placement_of(slowness)
    for worker, factor in zip(placement.workers, slowness.values(), strict=True):
        speeds = factor and Speeds(*(factor * seconds for seconds in astuple(SPEEDS)))
        worker.report = structs.replace(worker.report, gauges=Gauges(speeds=speeds))
    return placement


@pytest.mark.parametrize(
    ("slowness", "share_of_b"), [(3, 10), (1, 20), (1.2, 20), (None, 20)], ids=["slow", "equal", "noise", "untimed"]
)
def test_shares_follow_the_speeds_that_workers_report(slowness, share_of_b):
    sent = place(with_speeds(a=1, b=slowness), *(ticket(prompt(label, 500)) for label in range(40)))
    assert Counter(worker for worker, _ in sent)["b"] == pytest.approx(share_of_b, abs=1)


def test_a_slower_workers_cache_is_used_even_when_the_faster_one_is_idle():
    placement, homes = with_speeds(a=1, b=2), Counter()
    for worker in placement.workers:
        placement.set_member(worker, replace(worker.member, cache_tokens=4000))
        worker.report = structs.replace(worker.report, gauges=structs.replace(worker.report.gauges, used_tokens=4000))
    for now in range(100):
        homes[place(placement, sent := ticket(prompt(now, 500)), now=now)[0][0]] += 1
        placement.release(sent, now + 1)
    assert 15 < homes["b"] < 40


def test_on_hybrids_a_true_hit_wins_and_without_one_the_longest_match():
    layout = Layout((CacheGroup(GroupKind.FULL, 16), CacheGroup(GroupKind.RECURRENT, 16)), 16)
    request = Prompt(pack_ids(prompt(0, 1000)), Sampling(16))
    for resume_units, expected in (({b"c": 20}, ("c", 320)), ({}, ("b", 0))):
        match = Match(PromptHasher().hash(request, [ChainKind(layout)]), {b"a": 30, b"b": 60, b"c": 20}, resume_units)
        assert place(placement_of("abc", layout=layout), Ticket(request, match)) == [expected]


def test_sent_chains_agree_with_a_set_of_all_prefixes():
    rng, sent, paths = random.Random(0), SentChains(), []
    for _ in range(500):
        if paths and rng.random() < 0.48:
            sent.remove(keys(paths.pop(rng.randrange(len(paths)))))
        else:
            paths.append("".join(rng.choices("aaab", k=rng.randint(0, 12))))
            sent.add(keys(paths[-1]))
        held, probe = {prefix for path in paths for prefix in prefixes(path)}, "".join(rng.choices("aaab", k=10))
        assert (sent.distinct_units, sent.shared_units(keys(probe))) == (len(held), len(held & {*prefixes(probe)}))
        assert sent.count_readers(keys(probe), 3) == sum(path.startswith(probe[:3]) for path in paths)


def test_leaving_out_hopeless_workers_changes_no_choice(monkeypatch):
    def run():
        rng, placement, sent = random.Random(0), placement_of("abcd", cache_tokens=6000), []
        for now in range(400):
            ids = [rng.randrange(3)] * rng.randrange(20, 900) + [rng.randrange(50)] * rng.randrange(40)
            held = {name: rng.randrange(len(ids) // 16 + 1) for name in "abcd" if rng.random() < 0.4}
            sent += assign(placement, now / 4, ticket(ids, rng.choice([1, 500]), **held)).items()
            for running, _ in sent[-8:]:
                if rng.random() < 0.3:
                    placement.release(running, now / 4)
        return [(running.prompt, choice) for running, choice in sent]

    with_few = run()
    monkeypatch.setattr(PricingRound, "close_offers", PricingRound.offers)
    assert with_few == run()
    assert len(with_few) > 50
