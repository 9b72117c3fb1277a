"""Whether a worker that passes its health check also does its work.

    well -- it fails, hangs, sleeps or crawls --> out -- that is over --> on trial -- enough answers or time --> well
                                                   ^------- one fault ------'

On trial it may have one unanswered prompt, and twice as many after each answer. A worker that fails is out for a rest,
which each failed trial doubles.
"""

import math
from enum import Enum

_STRIKES = 3
_FIRST_REST_SECONDS = 4.0
_LONGEST_REST_SECONDS = 16.0
_PASSED_PROMPTS = 16
_TRIAL_SECONDS = 16.0


class Cause(Enum):
    FAILING = "failing"
    HUNG = "hung"
    ASLEEP = "asleep"
    SLOW = "slow"


class Health:
    def __init__(self) -> None:
        self.allowed_prompts: float = math.inf
        """How many may wait for their first token there."""
        self.cause: Cause | None = None
        """None while it is well."""
        self.reason = ""
        self.failed_at = -math.inf
        """When it last failed a prompt, whether or not that was held against it."""
        self._strikes = 0
        self._rest_seconds = _FIRST_REST_SECONDS
        self._out_until = -math.inf

    @property
    def is_out(self) -> bool:
        return not self.allowed_prompts

    @property
    def is_stalled(self) -> bool:
        """Whether a prompt would wait there in vain."""
        return self.is_out and self.cause in (Cause.HUNG, Cause.ASLEEP)

    @property
    def is_asleep(self) -> bool:
        return self.is_out and self.cause is Cause.ASLEEP

    @property
    def is_ailing(self) -> bool:
        """The end of a rest is no sign of a cure."""
        return self.is_out or (self.cause is Cause.FAILING and self.allowed_prompts == 1)

    def note_answer(self) -> None:
        self._strikes = 0
        self.allowed_prompts *= 2

    def note_fault(self) -> bool:
        """Returns whether it has earned a rest."""
        self._strikes += 1
        return not self.is_out and (self.cause is not None or self._strikes >= _STRIKES)

    def rest(self, reason: str, now: float) -> None:
        self.keep_out(Cause.FAILING, reason, now + self._rest_seconds)
        self._rest_seconds = min(2 * self._rest_seconds, _LONGEST_REST_SECONDS)

    def keep_out(self, cause: Cause, reason: str, until: float) -> None:
        self.allowed_prompts = 0
        self.cause = cause
        self.reason = reason
        self._out_until = until

    def mend(self, now: float) -> bool:
        """Go on to the next state, if it is time. Returns whether the worker may now have more prompts."""
        if self.cause is None or now < self._out_until:
            return False
        if self.is_out:
            self.allowed_prompts = 1
            return True
        if self.allowed_prompts < _PASSED_PROMPTS and now < self._out_until + _TRIAL_SECONDS:
            return False
        self.allowed_prompts = math.inf
        self.cause = None
        self.reason = ""
        self._strikes = 0
        self._rest_seconds = _FIRST_REST_SECONDS
        return True
