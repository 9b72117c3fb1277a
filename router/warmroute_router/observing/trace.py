"""One request, as it runs. Front ends open a trace, and the request path fills it in."""

import logging
import math
import random
import re
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap, zip_longest

from warmroute_host.logs import timestamp
from warmroute_proto.errors import InvalidRequestError
from warmroute_proto.replies import Usage
from warmroute_router.observing.metrics import Metrics
from warmroute_router.observing.misses import Miss
from warmroute_router.observing.records import Outcome, PromptRecord, UsageRecord
from warmroute_router.quotas.budgets import Reserved
from warmroute_router.tenants import Tenant

logger = logging.getLogger(__name__)

ID_HEADER = "x-request-id"

_ID_NAMES = frozenset((ID_HEADER, ID_HEADER.encode()))
_VALID_ID = re.compile(r"[ -~]{1,256}")
_MAX_MODEL_CHARACTERS = 256
_IDS = random.Random()
"""Ids give its state away, so it must not be the generator of sampling seeds."""
_NO_USAGE = Usage(0, 0, 0, 0, [])


def new_id() -> str:
    """Unique, but no secret, so it needs no call to the system."""
    return _IDS.randbytes(16).hex()


def as_text(header: str | bytes) -> str:
    return header if isinstance(header, str) else header.decode("latin-1")


class Trace:
    def __init__(self, metrics: Metrics, route: str, headers: Iterable[tuple[str | bytes, str | bytes]]) -> None:
        """`headers` are HTTP's or gRPC's, with names in lower case."""
        given = ""
        for name, value in headers:
            if name in _ID_NAMES:
                given = as_text(value)
                break
        self._has_bad_id = bool(given) and not _VALID_ID.fullmatch(given)
        self.id = given if given and not self._has_bad_id else new_id()
        self.tenant: Tenant | None = None
        """None until the caller has been admitted."""
        self.model: str | None = None
        self.is_recorded = False
        """Whether the request generates. Only then is it closed, and counted against limits."""
        self.served_as = ""
        """The model's first name, once it is known to be served. Unlike `model`, it is never a caller's text."""
        self.reservation: Reserved | None = None
        self.outcome: Outcome | None = None
        self.usage = _NO_USAGE
        """Of the prompts that a worker had started on."""
        self.is_estimate = False
        self.is_placed_by_messages = False
        self.were_ids_stored: bool | None = None
        """See `Update.were_ids_stored`."""
        self.judge_ids: Callable[[int, bool | None], None] | None = None
        """Gets the server's count of a forwarded prompt, and `were_ids_stored`, if one server ran it to its end."""
        self.find_misses: Callable[[Trace], list[Miss | None]] | None = None
        """It is called once the caller has its reply."""
        self.misses: Sequence[Miss | None] = ()
        """For each prompt of `usage`."""
        self.saved_seconds = 0.0
        self.wait_seconds: float | None = None
        """Until its first prompt was sent to a worker."""
        self._metrics, self.route = metrics, route
        self.started_at = time.monotonic()
        self.ended_at = self.seconds = 0.0
        self.first_token_seconds: float | None = None
        self._output_at: dict[int, float] = {}
        self.failovers = 0

    def check_id(self) -> None:
        if self._has_bad_id:
            raise InvalidRequestError("must be at most 256 printable ASCII characters", field=ID_HEADER)

    def end(self, outcome: Outcome) -> None:
        """The first word stands, since the innermost layer knows best."""
        self.outcome = self.outcome or outcome

    def note_placed(self) -> None:
        if self.wait_seconds is None:
            self.wait_seconds = time.monotonic() - self.started_at

    def note_output(self, prompt_index: int = 0) -> None:
        """This is the one call here that is made for every token."""
        now = time.monotonic()
        if (before := self._output_at.get(prompt_index)) is not None:
            self._metrics.between_tokens.add(now - before)
        elif not self._output_at:
            self.first_token_seconds = round(now - self.started_at, 6)
            self._metrics.first_token.add(self.first_token_seconds)
        self._output_at[prompt_index] = now

    def silent_seconds(self, prompt_index: int) -> float:
        """Endless if the prompt has had no output."""
        return time.monotonic() - self._output_at.get(prompt_index, -math.inf)

    def note_failover(self) -> None:
        self.failovers += 1
        self._metrics.failovers += 1

    def close(self) -> None:
        """Stop the clock, and count the request."""
        self.ended_at, self.seconds = time.time(), time.monotonic() - self.started_at
        self.model = self.model and self.model[:_MAX_MODEL_CHARACTERS]
        self._output_at.clear()
        if self.reservation:
            self.reservation.settle(self.usage.total_tokens)
            self.reservation = None
        outcome, metrics = self.outcome or Outcome.CANCELLED, self._metrics
        metrics.requests[outcome] += 1
        if not self.usage.prompts and outcome in metrics.refusals:
            metrics.refusals[outcome] += 1
        metrics.completion_tokens += self.usage.completion_tokens
        metrics.saved_seconds += self.saved_seconds
        judge_ids, self.judge_ids = self.judge_ids, None  # A trace may be kept for long, and its request must not be.
        if judge_ids and self.usage.prompts and not self.is_estimate and not self.failovers:
            judge_ids(self.usage.prompt_tokens, self.were_ids_stored)
        find_misses, self.find_misses = self.find_misses, None
        try:
            self.misses = find_misses(self) if find_misses else ()
        except Exception:  # The request must still be billed.
            logger.exception("the reason for a miss could not be found")

    def to_record(self) -> UsageRecord:
        return UsageRecord(
            time=timestamp(self.ended_at),
            id=self.id,
            route=self.route,
            key_name=self.tenant.name or None if self.tenant else None,
            model=self.model,
            outcome=self.outcome or Outcome.CANCELLED,
            prompt_tokens=self.usage.prompt_tokens,
            cached_tokens=self.usage.cached_tokens,
            completion_tokens=self.usage.completion_tokens,
            is_estimate=self.is_estimate,
            seconds=round(self.seconds, 6),
            first_token_seconds=self.first_token_seconds,
            failovers=self.failovers,
            prompts=list(starmap(PromptRecord.of, zip_longest(self.usage.prompts, self.misses))),
            placed_by_messages=self.is_placed_by_messages,
        )
