"""What is kept of a request once it is over. It holds no text of the prompt or the reply."""

from dataclasses import dataclass
from enum import StrEnum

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
    placed_by_messages: bool = False
