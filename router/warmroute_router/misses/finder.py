"""Names the reason why a prompt that has ended was not cached. There is no I/O here.

Rules:

- A prompt is compared only with its own tenant's earlier ones, and with what the index said when it came.
- Tokens are *lost* if the tenant had sent them before, and they ran again. Of two causes, that which lost more stands.
- A prompt that lost none has no reason if it went on from an earlier one, or was mostly cached. Otherwise it is new,
  unless another router may have seen it, or this one may have forgotten it.
"""

from collections import Counter
from typing import NamedTuple
from weakref import ref

from warmroute_index.hashing import KEY_BYTES
from warmroute_index.hit_rule import chain_hit_tokens
from warmroute_proto.replies import PromptUsage
from warmroute_router.misses.memory import Earlier, Memory, TenantMemory
from warmroute_router.misses.samples import KEPT_SAMPLES, samples_of
from warmroute_router.observing.misses import Miss, MissReason
from warmroute_router.observing.trace import Trace
from warmroute_router.placement.offers import Offer
from warmroute_router.placement.placer import Placer
from warmroute_router.placement.sent_chains import common_units
from warmroute_router.placement.tickets import Ticket
from warmroute_router.placement.worker_state import WorkerState

MOST_COMPARED_PROMPTS = 128
"""Of one request. Thousands would hold up other streams."""

_LEAST_FOUND_SAMPLES = 2
_FIRST_TURN_MESSAGES = 2
_NEW = Miss(MissReason.NEW)
_UNKNOWN = Miss(MissReason.UNKNOWN)


class Served(NamedTuple):
    """A prompt's last attempt."""

    ticket: Ticket
    offer: Offer


class MissFinder:
    def __init__(self, placer: Placer, *, has_siblings: bool) -> None:
        """`has_siblings` if other processes share the router's ports."""
        self.memory = Memory()
        self._placer = placer
        self._has_siblings = has_siblings

    def find(self, served: list[Served], trace: Trace) -> list[Miss | None]:
        """For each prompt of the trace's usage. `served` has the first of them, or none if they are not known."""
        tenant = self.memory.of(trace.tenant.name if trace.tenant else "")
        prompts = trace.usage.prompts
        misses = [self._judge(each, used, tenant, trace) for each, used in zip(served, prompts, strict=False)]
        return misses + [None if _is_mostly_cached(used) else _UNKNOWN for used in prompts[len(misses) :]]

    def _judge(self, served: Served, used: PromptUsage, tenant: TenantMemory, trace: Trace) -> Miss | None:
        worker = served.offer.worker
        if served.ticket.prompt.is_pooling:
            return None
        if not worker.member.prefix_caching or served.ticket.prompt.skips_cache:
            return _UNKNOWN
        case = _Case(served, used, tenant, trace, self._placer.workers)
        if not case.chain:
            return _NEW
        miss = case.find_loss() or case.explain_rest(is_alone=not (self._has_siblings or worker.has_other_routers))
        has_run = used.cached_tokens is not None or trace.usage.completion_tokens
        if has_run and (entry := case.as_earlier()):
            self.memory.add(tenant, entry, case.closest if case.goes_on else None)
        return miss


class _Case:
    """One prompt, beside the closest earlier one."""

    def __init__(
        self, served: Served, used: PromptUsage, tenant: TenantMemory, trace: Trace, workers: list[WorkerState]
    ) -> None:
        self._ticket, self._offer = served
        self._prompt = self._ticket.prompt
        self._worker = self._offer.worker
        self._used = used
        self._tenant = tenant
        self._trace = trace
        self._workers = workers
        self._layout = self._worker.member.layout
        self._cached_tokens = self._count_cached()
        self.chain = self._ticket.chain_on(self._worker.member)
        self.closest, self._shared_units = tenant.find_closest(self.chain)
        self.goes_on = self.closest is not None and len(self.closest.chain) // KEY_BYTES - self._shared_units <= 1
        """Whether it has all of the closest. The last unit may differ, as a chat's generation prompt does."""
        self._samples: list[int] | None = None

    def find_loss(self) -> Miss | None:
        miss = self._find_lost_hit()
        changed = None if self.goes_on else self._find_change()
        return changed if changed and (not miss or changed.lost_tokens > miss.lost_tokens) else miss

    def explain_rest(self, *, is_alone: bool) -> Miss | None:
        """For a prompt that lost nothing that this router knows of."""
        if self._used.cached_tokens is None and self._cached_tokens:
            return _UNKNOWN
        if self._cached_tokens and (self.goes_on or 2 * self._cached_tokens >= self._prompt.tokens):
            return None
        if not self._ticket.match.is_answered:
            return Miss(MissReason.INDEX_DOWN)
        parts = self._prompt.parts
        is_first_turn = parts is not None and len(parts.messages) <= _FIRST_TURN_MESSAGES
        may_be_forgotten = parts is not None and self._tenant.has_forgotten
        return _NEW if is_first_turn or (is_alone and not may_be_forgotten) else _UNKNOWN

    def as_earlier(self) -> Earlier | None:
        """None if an earlier one has all of it, and more."""
        prompt = self._prompt
        closest = self.closest
        if closest and self._shared_units * KEY_BYTES == len(self.chain) < len(closest.chain):
            return None
        if self._samples is None and closest and self.goes_on and prompt.tokens < 2 * closest.sampled_tokens:
            samples, sampled_tokens = closest.samples, closest.sampled_tokens
        else:
            samples = self._scoped(samples_of(prompt.token_ids).kept) if self._samples is None else self._samples
            sampled_tokens = prompt.tokens
        ended_at = self._trace.started_at + self._trace.seconds
        return Earlier(self.chain, prompt.tokens, prompt.parts, ref(self._worker), ended_at, samples, sampled_tokens)

    def _count_cached(self) -> int:
        """In the tokens that the prompt was placed by. The prediction stands in where the count cannot be used."""
        cached_tokens = self._used.cached_tokens
        predicted_tokens = self._offer.predicted_tokens
        if cached_tokens is None:
            return predicted_tokens
        if not self._trace.is_placed_by_messages:
            return cached_tokens
        scaled_tokens = cached_tokens * self._prompt.tokens // max(1, self._used.prompt_tokens)
        return predicted_tokens if 2 * scaled_tokens >= predicted_tokens else scaled_tokens

    def _hit_of(self, units: int) -> int:
        return chain_hit_tokens(self._layout, self._prompt.reusable_tokens, units * self._layout.hash_unit_tokens)

    def _falls_short_of(self, tokens: int) -> bool:
        """A hit may end one block early, as it does on a server that drafts."""
        return tokens - self._cached_tokens > (self._layout.hash_unit_tokens if self._cached_tokens else 0)

    def _miss(self, reason: MissReason, hit_tokens: int) -> Miss:
        lost_tokens = max(0, hit_tokens - self._cached_tokens)
        seconds = self._worker.prefill_seconds(hit_tokens) - self._worker.prefill_seconds(hit_tokens - lost_tokens)
        return Miss(reason, lost_tokens * self._used.prompt_tokens // self._prompt.tokens, seconds)

    def _find_lost_hit(self) -> Miss | None:
        """Of tokens that start both this prompt and an earlier one."""
        most_units = max([self._shared_units, *self._ticket.match.units.values()])
        if not self._falls_short_of(max(most_units * self._layout.hash_unit_tokens, self._offer.predicted_tokens)):
            return None
        holder, held_tokens = self._find_better_holder()
        hit_tokens = max(held_tokens, self._hit_of(self._shared_units), self._offer.predicted_tokens)
        if not self._falls_short_of(hit_tokens):
            return None
        reason = self._blame(holder)
        return self._miss(reason, hit_tokens) if reason else None

    def _find_better_holder(self) -> tuple[WorkerState | None, int]:
        """Another worker for which the index had promised a longer hit, and that hit."""
        match = self._ticket.match
        holder = None
        most_tokens = 0
        for worker in self._workers:
            layout = worker.member.layout
            units = (match.units if layout.is_plain else match.resume_units).get(worker.holder_id, 0)
            tokens = chain_hit_tokens(layout, self._prompt.reusable_tokens, units * layout.hash_unit_tokens)
            if worker is not self._worker and tokens > most_tokens:
                holder = worker
                most_tokens = tokens
        is_better = most_tokens > self._offer.predicted_tokens or self._offer.peer  # A pull may have failed.
        return (holder, most_tokens) if is_better and self._falls_short_of(most_tokens) else (None, 0)

    def _blame(self, holder: WorkerState | None) -> MissReason | None:
        """None if no worker could have had the hit."""
        if self._ticket.prompt.is_moved or (holder and holder.health.is_ailing):
            return MissReason.WORKER_LOST
        if holder:
            return MissReason.BUSY
        if self.closest is None or self._falls_short_of(self._offer.predicted_tokens):
            return MissReason.EVICTED
        last = self.closest.worker()
        if last is None or last not in self._workers or (last is not self._worker and last.health.is_ailing):
            return MissReason.WORKER_LOST
        if not self._ticket.match.is_answered and last is not self._worker:
            return MissReason.INDEX_DOWN
        if self.closest.ended_at > self._trace.started_at:  # The two ran side by side.
            return None if last is self._worker else MissReason.BUSY
        if last is not self._worker and last.history.is_needed:  # The index does not know what it holds.
            return MissReason.UNKNOWN
        is_matched = self._offer.matched_tokens >= self._hit_of(self._shared_units)
        if is_matched and not self._layout.is_plain and not self.goes_on:  # No state was ever kept where they part.
            return None
        return MissReason.EVICTED

    def _find_change(self) -> Miss | None:
        """Whether it left an earlier prompt whose later text, or whose conversation, it has."""
        shared_tokens = self._shared_units * self._layout.hash_unit_tokens
        if self._shared_units * KEY_BYTES == len(self.chain):
            return None
        samples = samples_of(self._prompt.token_ids)
        self._samples = self._scoped(samples.kept)
        later = self._scoped([sample for at, sample in samples.searched if at >= shared_tokens])
        found = list(filter(None, map(self._tenant.by_sample.get, set(later))))
        if len(found) >= _LEAST_FOUND_SAMPLES or (found and 2 * shared_tokens >= found[0].tokens):
            ((before, _),) = Counter(found).most_common(1)
            alike_tokens = sum([earlier.tokens for earlier in found]) // KEPT_SAMPLES
            end_tokens = min(shared_tokens + alike_tokens, before.tokens)
        elif self.closest and self._rewrites_history_of(self.closest):
            before = self.closest
            end_tokens = 0
        else:
            return None
        units = common_units(before.chain, self.chain)
        block = units * self._layout.hash_unit_tokens // self._layout.scheduler_block_tokens
        miss = self._miss(MissReason.CHANGED, self._hit_of(end_tokens // self._layout.hash_unit_tokens))
        if end_tokens and not miss.lost_tokens:  # It hit all the same, on blocks that another router had sent.
            return None
        parts = self._prompt.parts
        message = parts.name_first_change(before.parts) if parts and before.parts else None
        return miss._replace(block=None if self._trace.is_placed_by_messages else block, message=message)

    def _rewrites_history_of(self, earlier: Earlier) -> bool:
        parts = self._prompt.parts
        if parts is None or earlier.parts is None or parts.head != earlier.parts.head:
            return False
        same = parts.count_same_messages(earlier.parts)
        return _FIRST_TURN_MESSAGES <= same < min(len(parts.messages), len(earlier.parts.messages)) - 1

    def _scoped(self, samples: list[int]) -> list[int]:
        """Under another salt, adapter or kind of cache, the same text is new."""
        scope = hash((self._prompt.cache_key, self._prompt.adapter, self._layout, self._trace.is_placed_by_messages))
        return [sample ^ scope for sample in samples]


def _is_mostly_cached(used: PromptUsage) -> bool:
    return 2 * (used.cached_tokens or 0) >= used.prompt_tokens
