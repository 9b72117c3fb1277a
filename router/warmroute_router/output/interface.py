"""What dispatch needs of an output. The output knows what the caller has been given, so it decides about failover."""

from collections import Counter
from typing import Protocol

from msgspec import Struct

from warmroute_proto.errors import ServingError
from warmroute_proto.link.jobs import Update
from warmroute_proto.replies import Usage
from warmroute_router.admission import Permit
from warmroute_router.observing.trace import Trace
from warmroute_router.output.delivery import CannotResume, Remainder
from warmroute_router.placement.offers import Offer
from warmroute_servers.usage import ServerUsage


class Accounts(Struct, frozen=True):
    """Where an output enters what its request waits for and uses."""

    permit: Permit
    trace: Trace
    totals: Counter[str]
    """The tenant's, by the fields of `Totals`."""


class Output(Protocol):
    """Takes the workers' updates for one request. No method waits, so a slow caller holds up no worker."""

    def begin(self, prompt_index: int, offer: Offer) -> None:
        """The prompt's remainder is being sent to a worker."""

    def note_prefill(self, usage: ServerUsage) -> None:
        """For the attempt just begun, another server has computed the prompt, and reported this."""

    def correct_offer(self, offer: Offer) -> None:
        """A forwarded request turns out to run on another rank than it was sent to."""

    def take(self, prompt_index: int, update: Update) -> bool:
        """Returns whether the prompt has finished. Raises ServingError; after an UnavailableError it may be moved."""

    def pass_on(self, piece: bytes) -> bool:
        """Take a piece of a forwarded reply the short way. If this returns False, it must come as an update."""

    def remainder(self, prompt_index: int) -> Remainder | CannotResume:
        """What a worker would have to run, if the prompt were sent now. This changes nothing."""

    def end(self, error: ServingError | None) -> None:
        """Every prompt has finished, or the request has failed."""

    def close(self) -> Usage:
        """Settle the accounts, whether or not the request has ended. Call it once."""
