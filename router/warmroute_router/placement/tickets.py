"""What placement knows of a prompt."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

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


class Ticket(Struct, frozen=True, eq=False):
    """One attempt to run a prompt."""

    prompt: Prompt
    match: Match
    delivered_tokens: int = 0
    """The most that any of its samples got from earlier attempts."""

    def chain_on(self, member: Member) -> bytes:
        kind = member.chain_kinds.get(self.prompt.adapter)
        return self.match.chains.get(kind, b"") if kind else b""


def in_own_order(tickets: Iterable[Ticket], worker_ids: list[bytes]) -> list[Ticket]:
    """The order in which one request's prompts are placed, whatever the caller's.

    Warm ones go before cold ones load their workers. Their holders take turns, so that none looks the busiest.
    """
    holders = {
        ticket: max(((ticket.match.units.get(id_, 0), at) for at, id_ in enumerate(worker_ids)), default=(0, 0))
        for ticket in tickets
    }
    seen: Counter[int] = Counter()
    rounds: dict[Ticket, float] = {}
    for ticket in sorted(holders, key=lambda t: (-holders[t][0], -t.prompt.tokens, t.prompt.token_ids)):
        units, holder = holders[ticket]
        seen[holder] += 1
        rounds[ticket] = seen[holder] if units else math.inf
    return sorted(rounds, key=rounds.__getitem__)
