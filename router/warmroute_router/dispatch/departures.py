"""The workers that a router has stopped using, and why, so that none just vanishes from the status."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from warmroute_index.members import Member
from warmroute_router.placement.worker_state import WorkerState

_KEPT_SECONDS = 3600.0
_MOST_KEPT = 256


class Cause(NamedTuple):
    reason: str
    is_planned: bool = False


DRAINED = Cause("it was told to stop, or taken off the list", is_planned=True)
REPLACED = Cause("it is now reached in another way", is_planned=True)


@dataclass(frozen=True)
class Departure:
    member: Member
    cause: Cause
    time: float = field(default_factory=time.time)


class Departures:
    def __init__(self) -> None:
        self.draining: dict[str, WorkerState] = {}
        """By address. They get no new job, but still run some of this router's."""
        self._gone: dict[str, Departure] = {}  # By name, the oldest first.

    def note_arrival(self, member: Member) -> None:
        self._gone.pop(member.name, None)

    def note_draining(self, worker: WorkerState) -> None:
        self.draining[worker.member.address] = worker

    def note_end_of_link(self, address: str) -> None:
        if worker := self.draining.pop(address, None):
            self.note_gone(worker.member, DRAINED)

    def note_gone(self, member: Member, cause: Cause) -> None:
        self._gone.pop(member.name, None)
        self._gone[member.name] = Departure(member, cause)
        if len(self._gone) > _MOST_KEPT:
            del self._gone[next(iter(self._gone))]

    def recent(self) -> list[Departure]:
        """The newest first."""
        return [each for each in reversed(self._gone.values()) if time.time() - each.time < _KEPT_SECONDS]
