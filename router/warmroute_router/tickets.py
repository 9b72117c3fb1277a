"""What placement knows of a prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from warmroute_index.layout import Layout
from warmroute_index.members import Member
from warmroute_router.request import Prompt


class ChainKind(NamedTuple):
    """All that workers may differ in when they hash one prompt."""

    layout: Layout
    adapter_digest: str = ""


def chain_kind(member: Member, adapter: str) -> ChainKind | None:
    """None if the worker can hold no block of a prompt for this adapter."""
    digest = member.adapter_digest(adapter)
    return ChainKind(member.layout, digest) if member.prefix_caching and digest is not None else None


@dataclass(frozen=True)
class Match:
    """What the index said about one prompt."""

    chains: Mapping[ChainKind, bytes] = field(default_factory=dict)
    """The prompt's index keys, end to end."""
    units: Mapping[bytes, int] = field(default_factory=dict)
    """By worker id, how many of those keys the worker's full attention holds."""
    resume_units: Mapping[bytes, int] = field(default_factory=dict)
    """By worker id, the hit on a hybrid layout, which also needs a window or a state."""


@dataclass(frozen=True, eq=False)
class Ticket:
    """One attempt to run a prompt."""

    prompt: Prompt
    match: Match
    delivered_tokens: int = 0
    """The most that any of its samples got from earlier attempts."""

    def chain_on(self, member: Member) -> bytes:
        kind = chain_kind(member, self.prompt.adapter)
        return self.match.chains.get(kind, b"") if kind else b""
