import itertools

import pytest

from tests.support.placements import placement_of
from warmroute_proto.link.jobs import Count, Delta, Sampling, Update
from warmroute_proto.replies import PromptUsage
from warmroute_proto.token_ids import pack_ids
from warmroute_router.output.delivery import Delivery
from warmroute_router.output.usage import sum_usage
from warmroute_router.placement.offers import Offer
from warmroute_router.request import Prompt

FIRST, SECOND = placement_of("ab").workers


def delivery(*reports):
    delivery = Delivery(Prompt(pack_ids(range(300)), Sampling(16)))
    delivery.begin(Offer(FIRST, 16, 16, None))
    for cached_tokens in reports:
        delivery.report(Count(cached_tokens))
    return delivery


@pytest.mark.parametrize(
    ("reports", "total"),
    [
        ([[2], [5]], 7),
        ([[176], [256]], 432),
        ([[0], [0]], 0),
        ([[176, 288], [256, 256]], 432),
        ([[176], [None]], None),
        ([[176], [None, 256]], None),
        ([[176], []], None),
    ],
)
def test_the_total_is_the_sum_of_first_reports_in_any_order(reports, total):
    for order in itertools.permutations(reports):
        usage = sum_usage([delivery(*prompt).usage for prompt in order], 0)
        assert (usage.prompt_tokens, usage.cached_tokens) == (600, total)


@pytest.mark.parametrize(
    ("reports", "delivered", "expected"),
    [
        ([], 0, PromptUsage(300, 64, 48, "b")),
        ([], 3, PromptUsage(300, None, 16, "a")),
        ([32], 0, PromptUsage(300, 32, 16, "a")),
        ([32], 3, PromptUsage(300, 32, 16, "a")),
    ],
)
def test_a_second_attempt_counts_only_if_the_first_gave_nothing(reports, delivered, expected):
    prompt = delivery(*reports)
    prompt.take(Update(0, deltas=(Delta(0, (7,) * delivered, ""),)))
    prompt.begin(Offer(SECOND, 48, 48, None))
    prompt.report(Count(64))
    assert prompt.usage == expected
