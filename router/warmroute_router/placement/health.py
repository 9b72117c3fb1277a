"""Whether a server that passes its health check also does its work.

    well -- three faults in a row --> resting -- its rest ends --> on trial -- enough answers --> well
                                         ^----------- one fault -----'

On trial it may have one unanswered prompt, and twice as many after each answer. Each failed trial doubles the rest.
"""

import math

_STRIKES = 3
_FIRST_REST_SECONDS = 2.0
_LONGEST_REST_SECONDS = 16.0
_PASSED_PROMPTS = 16


class Health:
    def __init__(self) -> None:
        self.allowed_prompts: float = math.inf
        """How many may wait for their first token there."""
        self.fault = ""
        """The last one, unless it is well."""
        self._strikes = 0
        self._rest_seconds = _FIRST_REST_SECONDS

    def note_answer(self) -> bool:
        """Returns whether that has made it well again."""
        self._strikes = 0
        self.allowed_prompts *= 2
        if not _PASSED_PROMPTS <= self.allowed_prompts < math.inf:
            return False
        self.allowed_prompts = math.inf
        self.fault = ""
        self._rest_seconds = _FIRST_REST_SECONDS
        return True

    def note_fault(self, fault: str) -> float | None:
        """Returns for how many seconds it must now rest, if it must."""
        self._strikes += 1
        if not self.allowed_prompts or (not self.fault and self._strikes < _STRIKES):
            return None
        self.allowed_prompts = 0
        self.fault = fault
        seconds = self._rest_seconds
        self._rest_seconds = min(2 * seconds, _LONGEST_REST_SECONDS)
        return seconds

    def end_rest(self) -> None:
        self.allowed_prompts = 1
