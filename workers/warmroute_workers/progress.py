"""What a worker's service gives to whatever runs its jobs, and what it gets back."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from warmroute_index.events import CacheEvent
from warmroute_proto.link.jobs import Command, Gauges, Load, Update


class Engine(Protocol):
    """What runs jobs. It answers through the service's `on_progress`. An *owner* stands for one router's link."""

    def send(self, owner: int, commands: list[Command]) -> None: ...

    def cancel_all(self, owner: int) -> None: ...


class Outgoing(NamedTuple):
    owner: int
    update: Update
    ends_job: bool


@dataclass(frozen=True)
class Progress:
    """What has happened since the last one, and the state now."""

    outgoing: list[Outgoing]
    events: list[CacheEvent]
    loads: dict[int, Load]
    """By owner."""
    gauges: Gauges
