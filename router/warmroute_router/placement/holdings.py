"""What one worker holds of one prompt, and in which tier.

    [ on the device | in host memory | on the disk | pulled from a peer | computed ]
                                                   ^ predicted_tokens

Blocks of prompts already sent to a worker count as held on its device, since the worker makes a prompt wait for them.
"""

from collections.abc import Mapping

from warmroute_index.hit_rule import chain_hit_tokens
from warmroute_index.members import Member
from warmroute_index.tiers import View, view_id
from warmroute_router.placement.loads import Source
from warmroute_router.placement.sent_chains import common_units
from warmroute_router.placement.tickets import Match, Ticket
from warmroute_router.placement.worker_state import WorkerState

_NOTHING_LOADED: Mapping[Source, int] = {}


class Holding:
    """What one worker holds of one prompt. The index is asked once, so what is sent later is added here."""

    def __init__(self, worker: WorkerState, ticket: Ticket) -> None:
        self.chain = ticket.chain_on(worker.member)
        self.pinned_tokens = 0
        """The start of the prompt that this router's prompts in flight have too."""
        self._layout = worker.member.layout
        self._prompt = ticket.prompt
        worker_id = worker.holder_id
        self._kept_units = self._indexed_units = ticket.match.units.get(worker_id, 0)
        self._resume_tokens = ticket.match.resume_units.get(worker_id, 0) * self._layout.hash_unit_tokens
        self._guessed_units = worker.history.guess_units(self.chain, is_blind=not ticket.match.is_answered)
        self._units = 0
        self.guessed_tokens = 0
        self.matched_tokens = self.predicted_tokens = self._resume_tokens
        self.future_hit_tokens = 0
        """The hit of a later prompt, once this one has run."""
        self._device_units = 0
        self._host_units: int | None = None
        if worker.member.tiers:
            self._split_by_tier(worker, ticket)

    def _split_by_tier(self, worker: WorkerState, ticket: Ticket) -> None:
        worker_id = worker.report.worker_id
        self._device_units = ticket.match.units.get(worker_id, 0)
        self._host_units = ticket.match.units.get(view_id(worker_id, View.HOST), 0)
        if chunk_units := worker.member.tiers[0].chunk_tokens // self._layout.hash_unit_tokens:
            whole_units = max(self._device_units, self._indexed_units // chunk_units * chunk_units)
            self._kept_units = self._indexed_units = whole_units
        if self._layout.is_plain and self._indexed_units > self._device_units:
            matched_tokens = self._indexed_units * self._layout.hash_unit_tokens
            self._resume_tokens = _loaded_hit_tokens(worker.member, ticket, matched_tokens)

    def refresh(self, worker: WorkerState) -> None:
        unit = self._layout.hash_unit_tokens
        sent_units = worker.sent_keys.shared_units(self.chain)
        self.pinned_tokens = sent_units * unit
        units = max(sent_units, self._kept_units)
        if units != self._units:
            self._units = units
            self.future_hit_tokens = chain_hit_tokens(self._layout, self._prompt.reusable_tokens, units * unit)
            # A prompt that is still being computed keeps a window or a state for one that waits for it.
            resumes = self._layout.is_plain or sent_units > self._indexed_units
            self.predicted_tokens = max(self._resume_tokens, self.future_hit_tokens * resumes)
            self.matched_tokens = max(units * unit, self.predicted_tokens)
            self.guessed_tokens = 0
        if self._guessed_units > units:
            hit_tokens = chain_hit_tokens(self._layout, self._prompt.reusable_tokens, self._guessed_units * unit)
            self.guessed_tokens += max(0, hit_tokens - self.predicted_tokens)
            self.predicted_tokens = max(hit_tokens, self.predicted_tokens)
            self.matched_tokens = max(self._guessed_units * unit, self.matched_tokens)

    def keep(self, computed_chain: bytes) -> None:
        """Note a prompt that has ended on the worker, and left its blocks there."""
        units = common_units(self.chain, computed_chain)
        self._kept_units = max(self._kept_units, units)
        self._device_units = max(self._device_units, units)

    def loaded_tokens(self) -> Mapping[Source, int]:
        """The parts of `predicted_tokens` that are not on the device."""
        if self._host_units is None:
            return _NOTHING_LOADED
        unit = self._layout.hash_unit_tokens
        device_tokens = max(self._device_units * unit, self._guessed_units * unit, self.pinned_tokens)
        host_tokens = min(max(self._host_units * unit, device_tokens), self.predicted_tokens)
        parts = {Source.HOST: host_tokens - device_tokens, Source.DISK: self.predicted_tokens - host_tokens}
        return {source: tokens for source, tokens in parts.items() if tokens > 0}


def may_hold(worker: WorkerState, match: Match) -> bool:
    """False only if the worker's `Holding` would be empty. This takes a fraction of the time."""
    if worker.member.tiers or worker.own_load.sequences or worker.history.is_needed or not match.is_answered:
        return True
    worker_id = worker.report.worker_id
    return worker_id in match.units or worker_id in match.resume_units


def offered_tokens(peer: WorkerState, ticket: Ticket) -> int:
    """The hit that a pull from this worker would give."""
    member = peer.member
    if member.offered_view is None:
        return 0
    holder = view_id(peer.report.worker_id, member.offered_view)
    unit = member.layout.hash_unit_tokens
    if not member.layout.is_plain:
        return ticket.match.resume_units.get(holder, 0) * unit
    units = ticket.match.units.get(holder)
    return _loaded_hit_tokens(member, ticket, units * unit) if units else 0


def _loaded_hit_tokens(member: Member, ticket: Ticket, matched_tokens: int) -> int:
    """On a plain layout, of a match that ends in a tier or on a peer."""
    prompt = ticket.prompt
    if member.loads_whole_prompts and matched_tokens == prompt.reusable_tokens == prompt.tokens:
        return matched_tokens
    return chain_hit_tokens(member.layout, prompt.reusable_tokens, matched_tokens)
