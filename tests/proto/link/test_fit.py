import pytest

from warmroute_proto.link.fit import Fit, fit_of


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "context", "cache", "delivered", "expected"),
    [
        (10, 5, 100, 15, 0, Fit.WHOLE),
        (10, 5, 100, 14, 0, Fit.SHORT),
        (10, 5, 100, 11, 0, Fit.SHORT),
        (10, 5, 100, 10, 0, Fit.NONE),
        (10, 0, 100, 10, 0, Fit.WHOLE),
        (10, 5, 10, 100, 0, Fit.NONE),
        (10, 5, 15, 15, 0, Fit.TO_CONTEXT),
        (10, 10**6, 100, 100, 0, Fit.TO_CONTEXT),
        (10, 10**6, 100, 99, 0, Fit.SHORT),
        (10, 5, 100, 14, 3, Fit.SHORT),
        (10, 5, 100, 14, 4, Fit.NONE),
    ],
)
def test_a_job_needs_room_for_one_more_token(prompt, max_tokens, context, cache, delivered, expected):
    assert fit_of(prompt, max_tokens, context, cache, delivered) is expected
