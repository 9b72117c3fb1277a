import random

import pytest

from warmroute_host.settings import TenantEntry
from warmroute_router.quotas.budgets import SILENCE_SECONDS, Amounts, Budget


def limits_of(**entry):
    return Amounts.allowed_by(TenantEntry(**entry))


def refusal_of(budget, limits, tokens, now):
    return budget.find_refusal(limits, budget.own_with(tokens, now), now)


@pytest.mark.parametrize("seed", range(4))
def test_routers_that_tell_each_other_only_when_they_must_keep_to_the_limit_in_every_minute(seed):
    rng = random.Random(seed)
    limits = limits_of(tokens_per_minute=100_000)
    budgets = [Budget() for _ in range(3)]
    board = {}
    spent = []

    def exchange(budget, now):
        board[budget] = now, budget.notice_at(now)
        budget.hear(
            budget.taken, [(now - at, notice) for other, (at, notice) in board.items() if other is not budget], now
        )

    for step in range(3000):
        now = step / 10
        budget = rng.choice(budgets)
        tokens = rng.randrange(1, 1000)
        if refusal_of(budget, limits, tokens, now):
            exchange(budget, now)
            continue
        slot = budget.take(tokens, now)
        if budget.must_tell(limits, len(budgets)):
            exchange(budget, now)
        budget.give_back(slot, 0, 0, now)
        spent.append((now, tokens))
    minutes = [sum(tokens for at, tokens in spent if start <= at < start + 58) for start in range(240)]
    assert max(minutes) < 107_000
    assert sum(tokens for _, tokens in spent) > 0.95 * 5 * 100_000


def test_a_refusal_says_when_the_request_fits():
    budget = Budget()
    limits = limits_of(tokens_per_minute=100)
    for now in (0, 10, 20):
        budget.take(30, now)
    assert refusal_of(budget, limits, 60, 30) == ("tokens_per_minute", 100, 40)
    assert refusal_of(budget, limits, 60, 69.9)
    assert not refusal_of(budget, limits, 60, 70)


def test_a_long_request_gets_nothing_back_that_no_longer_counts_and_pays_its_excess_at_the_end():
    budget = Budget()
    limits = limits_of(tokens_per_minute=100)
    slots = [budget.take(40, 0) for _ in range(2)]
    budget.left(limits, 90)
    budget.give_back(slots[0], 0, 30, 90)
    budget.give_back(slots[1], 0, -25, 90)
    assert [budget.left(limits, now).tokens_per_minute for now in (90, 150)] == [75, 100]


def test_a_dead_routers_requests_stop_running_but_stay_spent():
    dead, budget = Budget(), Budget()
    dead.take(10, 0)
    limits = limits_of(requests_per_minute=5, tokens_per_minute=100, concurrency=1)
    for age, free in ((1, 0), (SILENCE_SECONDS, 1)):
        budget.hear(budget.taken, [(age, dead.notice_at(0))], age)
        assert budget.left(limits, age) == (4, 90, free)
