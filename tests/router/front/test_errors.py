import pytest

from warmroute_proto import errors
from warmroute_router.front.errors import meaning_of


@pytest.mark.parametrize(
    ("error", "status", "code", "outcome"),
    [
        (errors.PromptTooLongError("x"), 400, "INVALID_ARGUMENT", "invalid"),
        (errors.UnauthenticatedError("x"), 401, "UNAUTHENTICATED", "unauthenticated"),
        (errors.UnknownModelError("x"), 404, "NOT_FOUND", "invalid"),
        (errors.OverloadedError("x"), 429, "RESOURCE_EXHAUSTED", "overloaded"),
        (errors.SlowReaderError("x"), 429, "RESOURCE_EXHAUSTED", "cancelled"),
        (errors.EngineError("x"), 500, "INTERNAL", "error"),
        (errors.UnavailableError("x"), 503, "UNAVAILABLE", "unavailable"),
        (errors.UpstreamError("x", 422), 422, "INVALID_ARGUMENT", "invalid"),
        (errors.UpstreamError("x", 502), 502, "UNAVAILABLE", "error"),
        (errors.UpstreamError("x", 507), 507, "INTERNAL", "error"),
    ],
)
def test_an_error_means_the_same_on_both_front_ends_and_in_the_log(error, status, code, outcome):
    meaning = meaning_of(error)
    assert (error.status, meaning.grpc_code.name, meaning.outcome) == (status, code, outcome)


def test_a_server_that_refuses_its_key_does_not_ask_for_the_callers():
    meaning = meaning_of(errors.UpstreamError("x", 401))
    assert (meaning.grpc_code.name, meaning.headers) == ("INTERNAL", ())
