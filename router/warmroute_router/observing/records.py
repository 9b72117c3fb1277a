"""What is kept of a request once it is over. It holds no text of the prompt or the reply."""

from dataclasses import dataclass
from enum import StrEnum
from http import HTTPStatus

from warmroute_proto.errors import ServingError, SlowReaderError, UpstreamError
from warmroute_proto.replies import PromptUsage


class Outcome(StrEnum):
    OK = "ok"
    CANCELLED = "cancelled"
    INVALID = "invalid"
    UNAUTHENTICATED = "unauthenticated"
    OVERLOADED = "overloaded"
    UNAVAILABLE = "unavailable"
    ERROR = "error"


REFUSALS = (Outcome.INVALID, Outcome.UNAUTHENTICATED, Outcome.OVERLOADED, Outcome.UNAVAILABLE)

_BY_CODE = {
    "INVALID_ARGUMENT": Outcome.INVALID,
    "NOT_FOUND": Outcome.INVALID,
    "UNAUTHENTICATED": Outcome.UNAUTHENTICATED,
    "RESOURCE_EXHAUSTED": Outcome.OVERLOADED,
    "UNAVAILABLE": Outcome.UNAVAILABLE,
}
_BY_STATUS: dict[int, Outcome] = {
    HTTPStatus.OK: Outcome.OK,
    HTTPStatus.UNAUTHORIZED: Outcome.UNAUTHENTICATED,
    HTTPStatus.TOO_MANY_REQUESTS: Outcome.OVERLOADED,
    HTTPStatus.SERVICE_UNAVAILABLE: Outcome.UNAVAILABLE,
}


def outcome_of_error(error: BaseException) -> Outcome:
    if isinstance(error, SlowReaderError) or not isinstance(error, Exception):
        return Outcome.CANCELLED
    if isinstance(error, UpstreamError):
        return outcome_of_status(error.status)
    return _BY_CODE.get(error.code, Outcome.ERROR) if isinstance(error, ServingError) else Outcome.ERROR


def outcome_of_status(status: int) -> Outcome:
    return _BY_STATUS.get(status, Outcome.INVALID if 400 <= status < 500 else Outcome.ERROR)


@dataclass(frozen=True, slots=True)
class UsageRecord:
    """Users bill from these fields, which docs/operations.md defines. Add to them, and change none."""

    time: str
    id: str
    route: str
    key_name: str | None
    model: str | None
    outcome: Outcome
    prompt_tokens: int
    cached_tokens: int | None
    completion_tokens: int
    is_estimate: bool
    seconds: float
    first_token_seconds: float | None
    failovers: int
    prompts: list[PromptUsage]
