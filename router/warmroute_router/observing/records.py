"""What is kept of a request once it is over. It holds no text of the prompt or the reply."""

from dataclasses import dataclass, fields
from enum import StrEnum
from operator import attrgetter
from typing import Self

from warmroute_proto.replies import PastPrompt, PastRequest, PromptUsage
from warmroute_router.observing.misses import ADVICE, CAUSES, Miss, MissReason


class Outcome(StrEnum):
    OK = "ok"
    CANCELLED = "cancelled"
    INVALID = "invalid"
    UNAUTHENTICATED = "unauthenticated"
    OVERLOADED = "overloaded"
    LIMITED = "limited"
    UNAVAILABLE = "unavailable"
    ERROR = "error"


REFUSALS = (Outcome.INVALID, Outcome.UNAUTHENTICATED, Outcome.OVERLOADED, Outcome.LIMITED, Outcome.UNAVAILABLE)


_USAGE_OF = attrgetter(*(field.name for field in fields(PromptUsage)))


@dataclass(frozen=True, slots=True, kw_only=True)
class PromptRecord(PromptUsage):
    miss_reason: MissReason | None = None
    lost_tokens: int = 0
    changed_block: int | None = None
    changed_message: str | None = None

    @classmethod
    def of(cls, used: PromptUsage, miss: Miss | None) -> Self:
        if miss is None:
            return cls(*_USAGE_OF(used))
        return cls(
            *_USAGE_OF(used),
            miss_reason=miss.reason,
            lost_tokens=miss.lost_tokens,
            changed_block=miss.block,
            changed_message=miss.message,
        )

    def explain(self) -> PastPrompt:
        return PastPrompt(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            worker=self.worker,
            miss_reason=self.miss_reason and self.miss_reason.value,
            lost_tokens=self.lost_tokens,
            changed_block=self.changed_block,
            changed_message=self.changed_message,
            reason=self._in_words(),
        )

    def _in_words(self) -> str:
        if self.miss_reason is None:
            return "Only what was new had to run."
        words = CAUSES[self.miss_reason]
        if self.changed_message:
            words += f" in {self.changed_message}"
        if self.changed_block is not None:
            words += f", from block {self.changed_block} on"
        if self.lost_tokens:
            words += f". {'About ' * (self.miss_reason is MissReason.CHANGED)}{self.lost_tokens:,} tokens ran again"
        return f"{words}. {ADVICE[self.miss_reason]}"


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
    prompts: list[PromptRecord]
    placed_by_messages: bool = False

    def explain(self) -> PastRequest:
        prompts = [prompt.explain() for prompt in self.prompts]
        return PastRequest(self.id, self.time, self.key_name, self.model, self.outcome.value, prompts)
