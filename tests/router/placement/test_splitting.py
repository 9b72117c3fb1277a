from tests.index.blocks import member
from tests.support.cluster import prompt
from tests.support.placements import SPEEDS, placement_of, ticket
from warmroute_proto.link.jobs import Gauges, Load, Report


def fleet(prefillers="pq"):
    placement = placement_of("ab", takes_handoffs=True)
    for name in prefillers:
        settings = {"cache_tokens": 10**6, "context_tokens": 10**6, "only_prefills": True, "takes_handoffs": True}
        settings["capabilities"] = frozenset({"forward"})
        placement.add_worker(member(name, **settings), Report(name.encode(), Load(), Gauges(speeds=SPEEDS)))
    return placement


def plan(placement, request):
    """The names of the prompt's worker and of its prefill server, and the hit that the caller is told."""
    placement.arrive([request])
    (assignment,) = placement.assign(0)
    offer = assignment.offer
    if split := placement.split(request, offer, 0):
        return offer.worker.member.name, split.prefill.worker.member.name, split.billed.predicted_tokens
    return offer.worker.member.name, None, offer.predicted_tokens


def test_a_long_cold_prompt_is_split_and_each_leg_goes_to_its_cache():
    placement = fleet()
    assert plan(placement, ticket(prompt(0, 4000), b=20, q=100)) == ("b", "q", 1600)
    loads = {worker.member.name: worker.own_load for worker in placement.workers}
    assert (loads["b"], loads["q"]) == (Load(1, 1, 4000), Load(1, 2400, 4000))


def test_a_warm_follow_up_is_not_split_though_a_prefill_server_has_more_of_it():
    assert plan(fleet(), ticket(prompt(0, 4000), b=200, p=249)) == ("b", None, 3200)


def test_a_short_prompt_is_not_split_and_never_runs_on_a_prefill_server():
    assert plan(fleet(), ticket(prompt(0, 6))) == ("a", None, 0)


def test_no_prompt_is_split_while_the_prefill_servers_are_the_busier():
    placement = fleet("p")
    plans = [plan(placement, ticket(prompt(label, 2000)))[1] for label in range(2)]
    assert plans == ["p", None]


def test_a_leg_that_could_outlast_its_lease_is_not_sent():
    assert plan(fleet(), ticket(prompt(0, 11_000)))[1] is None


def test_a_slow_link_ends_the_splitting_but_its_handshake_does_not():
    placement, were_split = fleet("p"), []
    placement.remove_worker(placement.workers[1])
    for label in range(3):
        request, now = ticket(prompt(label, 2000)), 100.0 * label
        placement.arrive([request])
        split = placement.split(request, placement.assign(now)[0].offer, now)
        were_split.append(bool(split))
        if split:
            placement.release(split.leg, now + 2)
            placement.rebook(request, split.receiving, now + 2)
        placement.prefilled(request, now + 12)
        placement.release(request, now + 12)
    assert were_split == [True, True, False]
