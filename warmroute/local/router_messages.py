"""What the parent of router processes asks each. Its first question is `Start`."""

from dataclasses import dataclass

from warmroute_host.checkpoint import Checkpoint
from warmroute_index.members import Member
from warmroute_router.config import RouterConfig
from warmroute_router.observing.figures import Wanted


@dataclass(frozen=True)
class Start:
    """Answered once the router serves, with the number of its workers, or else with a StartError."""

    config: RouterConfig
    checkpoint: Checkpoint | None
    log_format: str


@dataclass(frozen=True)
class Reconfigure:
    config: RouterConfig


@dataclass(frozen=True)
class AwaitLinks:
    """Answered once the router can use these workers, or else with a StartError."""

    members: list[Member]


@dataclass(frozen=True)
class TellFigures:
    """Answered with Figures. A process asks its parent the same, and gets those of all."""

    wanted: Wanted | None
