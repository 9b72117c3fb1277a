"""What placement knows of a prompt."""

from collections.abc import Mapping
from enum import IntEnum

from msgspec import Struct

from warmroute_index.members import ChainKind, Member
from warmroute_router.request import Prompt


class Match(Struct, frozen=True):
    """What the index said about one prompt."""

    chains: Mapping[ChainKind, bytes] = {}
    """The prompt's index keys, end to end."""
    units: Mapping[bytes, int] = {}
    """By worker id, how many of those keys the worker's full attention holds."""
    resume_units: Mapping[bytes, int] = {}
    """By worker id, the hit on a hybrid layout, which also needs a window or a state."""
    is_answered: bool = True
    """False if the index could not be asked, or may still lack much."""


class Standard(IntEnum):
    """What a prompt asks of a worker's health. It asks less when no worker is left for it."""

    AWAKE = 0
    ANSWERING = 1
    UNTRIED = 2
    """It answers, and has not failed this prompt."""
    WELL = 3


class Ticket(Struct, frozen=True, eq=False):
    """One attempt to run a prompt."""

    prompt: Prompt
    match: Match
    delivered_tokens: int = 0
    """The most that any of its samples got from earlier attempts."""
    failed_at: tuple[str, ...] = ()
    """The addresses of the workers that have failed it."""
    standard: Standard = Standard.WELL
    may_pull: bool = True

    def chain_on(self, member: Member) -> bytes:
        kind = member.chain_kinds.get(self.prompt.adapter)
        return self.match.chains.get(kind, b"") if kind else b""
