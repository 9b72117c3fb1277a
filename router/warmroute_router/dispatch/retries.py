"""Which refusals are worth trying elsewhere, and how many.

Retries that do not help are paid from a budget, which new prompts fill. So they add at most a tenth to an overload.
"""

from warmroute_proto.errors import UpstreamError
from warmroute_proto.link.jobs import Update

_OWN_STATUSES = frozenset((401, 429, 500, 502, 503, 504))
"""Those that say something of the server, and not of the request. A 401 is about our key."""
_RETRIES_PER_PROMPT = 0.1
_MOST_SAVED_RETRIES = 256.0


def find_refusal(update: Update) -> int | None:
    """The status, if the update is a refusal that another server might not give."""
    if isinstance(update.error, UpstreamError):
        return update.error.status if update.error.status in _OWN_STATUSES else None
    return update.relayed.status if update.relayed and update.relayed.status in _OWN_STATUSES else None


class RetryBudget:
    def __init__(self) -> None:
        self._retries = _MOST_SAVED_RETRIES

    def note_prompt(self) -> None:
        self.give_back(_RETRIES_PER_PROMPT)

    def take(self) -> bool:
        if self._retries < 1:
            return False
        self._retries -= 1
        return True

    def give_back(self, retries: float) -> None:
        self._retries = min(self._retries + retries, _MOST_SAVED_RETRIES)
