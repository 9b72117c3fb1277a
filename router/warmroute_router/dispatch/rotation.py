"""Decides whether a prompt that a server has refused may be tried elsewhere, and takes failing servers out of use.

Rules:

- A fault counts against a server only once another has answered the same prompt. So neither a bad request nor an error
  that all servers share takes any of them out.
- Retries that do not help are paid from a budget, which new prompts fill. So they add at most a tenth to an overload.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping

from warmroute_proto.errors import UpstreamError
from warmroute_proto.link.jobs import Update
from warmroute_router.observing.metrics import Metrics
from warmroute_router.placement.worker_state import WorkerState

logger = logging.getLogger(__name__)

_OWN_STATUSES = frozenset((401, 429, 500, 502, 503, 504))
"""Those that say something of the server, and not of the request. A 401 is about our key."""
_RETRIES_PER_PROMPT = 0.1
_MOST_SAVED_RETRIES = 256.0


def find_refusal(update: Update) -> int | None:
    """The status, if the update is a refusal that another server might not give."""
    if isinstance(update.error, UpstreamError):
        return update.error.status if update.error.status in _OWN_STATUSES else None
    return update.relayed.status if update.relayed and update.relayed.status in _OWN_STATUSES else None


class Rotation:
    def __init__(self, metrics: Metrics, on_opening: Callable[[], None]) -> None:
        self._metrics = metrics
        self._on_opening = on_opening
        self._retries = _MOST_SAVED_RETRIES

    def note_prompt(self) -> None:
        self._save(_RETRIES_PER_PROMPT)

    def take_retry(self) -> bool:
        if self._retries < 1:
            return False
        self._retries -= 1
        return True

    def note_answer(self, worker: WorkerState, faults: Mapping[WorkerState, str], retries: int) -> None:
        """A prompt has been answered, after these faults and retries."""
        if worker.health.note_answer():
            logger.warning("worker %r is well again", worker.member.name)
        self._save(retries)
        for other, fault in faults.items():
            if other is not worker and (seconds := other.health.note_fault(fault)):
                logger.warning("worker %r gets no work for %g s: %s", other.member.name, seconds, fault)
                self._metrics.ejections += 1
                asyncio.get_running_loop().call_later(seconds, self._end_rest, other)

    def _save(self, retries: float) -> None:
        self._retries = min(self._retries + retries, _MOST_SAVED_RETRIES)

    def _end_rest(self, worker: WorkerState) -> None:
        worker.health.end_rest()
        self._on_opening()
