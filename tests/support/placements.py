"""A `Placer` driven by hand, with workers named by one letter."""

from tests.index.blocks import member
from warmroute_index.layout import Layout
from warmroute_index.members import ChainKind
from warmroute_proto.link.jobs import Gauges, Load, Report, Sampling, Speeds
from warmroute_proto.token_ids import pack_ids
from warmroute_router.dispatch.prompt_keys import PromptHasher
from warmroute_router.placement.placer import Placer
from warmroute_router.placement.policies import POLICIES
from warmroute_router.placement.tickets import Match, Ticket
from warmroute_router.request import Prompt

KIND = ChainKind(Layout.full_attention(16))
SPEEDS = Speeds(step_seconds=0.01, prefill_token_seconds=1e-3, prefill_pair_seconds=0, decode_context_seconds=2e-6)


def placement_of(names, policy="warm", **changes):
    """Each worker prefills 1,000 tokens a second."""
    placement = Placer(POLICIES[policy])
    for name in names:
        settings = {"cache_tokens": 10**6, "context_tokens": 10**6, **changes}
        placement.add_worker(member(name, **settings), Report(name.encode(), Load(), Gauges(speeds=SPEEDS)))
    return placement


def ticket(token_ids, max_tokens=16, *, priority=0, stake=None, kind=KIND, **held_blocks):
    request = Prompt(pack_ids(token_ids), Sampling(max_tokens), priority=priority, stake=stake)
    units = {name.encode(): blocks for name, blocks in held_blocks.items()}
    return Ticket(request, Match(PromptHasher().hash(request, [kind]), units))


def assign(placement, now, *requests):
    """Each ticket arrives as a request of its own. Returns the worker and prediction of those sent at `now`."""
    for request in requests:
        placement.arrive([request])
    return {a.ticket: a.offer and (a.offer.worker.member.name, a.offer.predicted_tokens) for a in placement.assign(now)}


def drain(placement, now):
    """Let time pass until nothing waits, while no worker answers."""
    sent = {}
    while now is not None:
        sent |= assign(placement, now)
        now = placement.wake_at
    return sent


def place(placement, *tickets, now=0):
    """The tickets arrive as one request."""
    placement.arrive(tickets)
    sent = drain(placement, now)
    return [sent[ticket] for ticket in tickets]
