import itertools
import random
from collections import Counter

import pytest

from tests.index.blocks import member
from tests.support.cluster import prompt
from warmroute_index.layout import Layout
from warmroute_proto.jobs import Gauges, Load, Report, Sampling
from warmroute_proto.token_ids import pack_ids
from warmroute_router.matching import hash_prompt
from warmroute_router.placement import POLICIES, Placement
from warmroute_router.request import Prompt
from warmroute_router.tickets import ChainKind, Match, Ticket

KIND = ChainKind(Layout.full_attention(16))


def placement_of(names, policy="warm"):
    placement = Placement(POLICIES[policy])
    for name in names:
        roomy = member(name, cache_tokens=10**6, context_tokens=10**6)
        placement.add_worker(roomy, Report(name.encode(), Load(), Gauges(prefill_tokens_per_second=1000)))
    return placement


def ticket(token_ids, max_tokens=16, **held_blocks):
    request = Prompt(pack_ids(token_ids), Sampling(max_tokens))
    units = {name.encode(): blocks for name, blocks in held_blocks.items()}
    return Ticket(request, Match(hash_prompt(request, [KIND]), units))


def place(placement, *tickets, now=0):
    placement.arrive(tickets)
    offers = {}
    while now is not None:
        offers |= {assignment.ticket: assignment.offer for assignment in placement.assign(now)}
        now = placement.wake_at
    return [offers[t] and (offers[t].worker.member.name, offers[t].predicted_tokens) for t in tickets]


def test_the_longest_match_wins_and_the_prediction_follows_the_hit_rule():
    assert place(placement_of("abc"), ticket(prompt(0, 64), a=1, b=4, unknown=4)) == [("b", 48)]


def test_round_robin_takes_turns_and_still_predicts():
    placement = placement_of("ab", "round-robin")
    placed = [place(placement, ticket(prompt(label, 65), b=4))[0] for label in range(4)]
    assert placed == [("a", 0), ("b", 64)] * 2


def test_load_from_other_routers_outweighs_a_short_match_but_not_a_long_one():
    for blocks, expected in ((1, "b"), (60, "a")):
        placement = placement_of("ab")
        placement.workers[0].report = Report(b"a", Load(1, 2000, 2000), Gauges())
        assert place(placement, ticket(prompt(0, 1000), a=blocks))[0][0] == expected


def test_a_full_cache_does_not_attract_new_prefixes_by_a_shared_header():
    placement = placement_of("ab")
    placement.workers[0].report = Report(b"a", Load(), Gauges(used_tokens=10**6))
    assert place(placement, ticket(prompt(0, 1000), a=2)) == [("b", 0)]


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


def test_load_returns_to_zero_after_any_history():
    rng, placement, live = random.Random(0), placement_of("abc"), []
    for now in range(500):
        live.append(ticket(prompt(rng.randrange(3), rng.randint(1, 200)), a=rng.randint(0, 1)))
        place(placement, live[-1], now=now)
        placement.prefilled(rng.choice(live), 0)
        if rng.random() < 0.8:
            ended = live.pop(rng.randrange(len(live)))
            placement.release(ended, 0)
            placement.release(ended, 0)
    assert sum(worker.load.sequences for worker in placement.workers) == len(live)
    for ended in live:
        placement.release(ended, 0)
    assert [(w.load, len(w.sent_keys), w.sent_tokens, len(w.prefills)) for w in placement.workers] == [
        (Load(), 0, 0, 0)
    ] * 3
