import itertools

import pytest

from warmroute_proto.link.jobs import Count
from warmroute_proto.replies import PromptUsage
from warmroute_router.output.usage import PromptTally, sum_usage


def tally(*reports):
    tally = PromptTally(300)
    tally.begin_attempt("w", 16)
    for cached_tokens in reports:
        tally.report(Count(cached_tokens))
    return tally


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
        usage = sum_usage(tally(*prompt) for prompt in order)
        assert (usage.prompt_tokens, usage.cached_tokens) == (600, total)


@pytest.mark.parametrize(
    ("reports", "delivered", "expected"),
    [
        ([], 0, PromptUsage(300, 64, 48, "second")),
        ([], 3, PromptUsage(300, None, 16, "w")),
        ([32], 0, PromptUsage(300, 32, 16, "w")),
        ([32], 3, PromptUsage(300, 32, 16, "w")),
    ],
)
def test_a_second_attempt_counts_only_if_the_first_gave_nothing(reports, delivered, expected):
    prompt = tally(*reports)
    prompt.completion_tokens = delivered
    prompt.begin_attempt("second", 48)
    prompt.report(Count(64))
    assert prompt.usage == expected
