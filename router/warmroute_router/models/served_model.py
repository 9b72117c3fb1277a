"""One model, with all that is its own: intake, index, placer, fleet and dispatcher. A request's stages meet here."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from warmroute_host.checkpoint import Checkpoint
from warmroute_index.members import Member
from warmroute_index.store import IndexStore
from warmroute_proto.errors import InvalidRequestError, UnavailableError
from warmroute_proto.replies import Explanation
from warmroute_proto.token_ids import count_ids
from warmroute_router.admission import Permit
from warmroute_router.config import RouterConfig
from warmroute_router.dispatch.asking import Asker
from warmroute_router.dispatch.dispatcher import Dispatcher
from warmroute_router.dispatch.fleet import Fleet, Surroundings
from warmroute_router.dispatch.lookup import look_up
from warmroute_router.dispatch.prompt_keys import Chains, PromptHasher
from warmroute_router.dispatch.runs import RequestRun
from warmroute_router.intake.forwarded import ForwardedRequest
from warmroute_router.intake.prompts import Intake, adapter_names
from warmroute_router.intake.server_fields import take_server_fields
from warmroute_router.loop_budget import SMALL_CHARACTERS, is_small, may_need_grammar, spare_the_loop
from warmroute_router.misses.finder import MissFinder
from warmroute_router.models.borrowing import refuse_what_needs_a_tokenizer, with_text_tokenized
from warmroute_router.models.explain import explain_prompt
from warmroute_router.models.forwarding import Forwarding
from warmroute_router.observing.trace import Trace
from warmroute_router.output.interface import Accounts
from warmroute_router.output.relay import Relay
from warmroute_router.output.reply import Reply
from warmroute_router.placement.placer import Placer
from warmroute_router.placement.policies import POLICIES
from warmroute_router.placement.previews import Steps, take_turn
from warmroute_router.placement.tickets import Match, Standard, Ticket
from warmroute_router.placement.worker_state import WorkerState
from warmroute_router.request import ONLY_WHOLE_REQUESTS, PackedIds, Prompt, Request

_INLINE_CHOICES = 512
_LOOKUP_PROMPTS = 256
_LOOKUP_TOKENS = 2**18


class ServedModel:
    def __init__(
        self, config: RouterConfig, checkpoint: Checkpoint, around: Surroundings, totals: defaultdict[str, Counter[str]]
    ) -> None:
        """`totals` are by the tenant's name."""
        self.name = config.served_names[0]
        self.cluster = config.cluster
        self._config = config
        self._store = around.store
        self._metrics = around.metrics
        self._intake = Intake(checkpoint, config.served_names, lambda: self.fleet.known_members, around.load_tokenizer)
        self.tokenizer = self._intake.tokenizer
        self._hasher = PromptHasher()
        self._placer = Placer(POLICIES[config.policy], pulls=config.pulls)
        self._dispatcher = Dispatcher(self._placer, MissFinder(self._placer, has_siblings=config.processes > 1))
        self.fleet = Fleet(config, around, self._placer, self.tokenizer, self._dispatcher.assign_soon)
        self.totals = totals
        self._asker = Asker(self.fleet, str(checkpoint.config.get("model_type")))
        self.forwarding = Forwarding(self._intake, self.fleet, self._asker, self._hash_for)

    @property
    def names(self) -> list[str]:
        """All that a request may call it, adapters included."""
        members = self.fleet.known_members
        return [*self._intake.model_names(members), *adapter_names(members)]

    @property
    def base_names(self) -> list[str]:
        return self._intake.model_names(self.fleet.members)

    @property
    def waiting_prompts(self) -> int:
        return self._placer.waiting_prompts

    @property
    def backlog_seconds(self) -> float:
        return self._placer.backlog_seconds(time.monotonic())

    @property
    def workers(self) -> list[WorkerState]:
        return self._placer.workers

    @property
    def is_present(self) -> bool:
        """Whether it has workers, be they down."""
        return bool(self.workers) or self.fleet.is_listed

    @property
    def is_idle(self) -> bool:
        return not self.waiting_prompts and not any(worker.own_load.sequences for worker in self.workers)

    @property
    def has_outside_servers(self) -> bool:
        return any(member.forwards for member in self.fleet.known_members)

    @property
    def has_own_workers(self) -> bool:
        return not all(member.forwards for member in self.fleet.members)

    @property
    def takes_only_whole_requests(self) -> bool:
        members = self.fleet.known_members
        return bool(members) and not any(member.runs_token_ids for member in members)

    @property
    def takes_server_fields(self) -> bool:
        return take_server_fields(self.fleet.known_members)

    @property
    def context_tokens(self) -> int:
        return self._intake.context_on(self.fleet.members)

    async def start(self) -> None:
        """Raises IndexStoreError."""
        await self.fleet.start()

    async def aclose(self) -> None:
        await self.fleet.stop()

    async def generate(self, request: Request, permit: Permit, trace: Trace) -> RequestRun[Reply]:
        prompts, chains = await self._prepare(request)
        matches, _ = await self._look_up(prompts, chains)
        permit.hold(sum([len(prompt.token_ids) for prompt in prompts]))
        accounts = Accounts(permit, trace, self.totals[request.tenant.name])
        may_be_refused = self.has_outside_servers

        def set_up() -> RequestRun[Reply]:
            reply = Reply(
                prompts, self.tokenizer, accounts, is_streamed=request.is_streamed, may_be_refused=may_be_refused
            )
            return RequestRun(self._dispatcher, self.fleet, matches, reply, accounts)

        if len(prompts) * prompts[0].samples <= _INLINE_CHOICES:
            return set_up()
        return await spare_the_loop(set_up, is_small=False)

    async def forward(self, request: ForwardedRequest, permit: Permit, trace: Trace) -> RequestRun[Relay]:
        permit.hold(len(request.body))
        if request.api.is_pooling:
            forwarded = await self.forwarding.prepare_pooling(request)
            matches = [Match()]
        else:
            forwarded, chains, trial, _ = await self.forwarding.prepare(request)
            matches, _ = await self._look_up([forwarded.prompt], chains)
            trace.is_placed_by_messages = forwarded.is_placed_by_messages
            trace.judge_ids = trial.judge
        accounts = Accounts(permit, trace, self.totals[request.tenant.name])
        return RequestRun(self._dispatcher, self.fleet, matches, Relay(forwarded, self.tokenizer, accounts), accounts)

    async def is_for_own_workers(self, request: ForwardedRequest) -> bool:
        """Among both kinds, whether one of ours would be chosen for a chat. It cannot be forwarded there."""
        forwarded, chains, _, failure = await self.forwarding.prepare(request)
        if failure or forwarded.is_placed_by_messages:
            return False
        prompt = replace(forwarded.prompt, forward=None)
        (match,), _ = await self._look_up([prompt], chains)
        ticket = Ticket(prompt, match, standard=self._best_standard())
        _, chosen = self._placer.preview([ticket], time.monotonic())[ticket]
        return chosen is not None and not chosen.worker.member.forwards

    async def explain(self, request: Request | ForwardedRequest) -> Explanation:
        estimate = None
        if isinstance(request, ForwardedRequest):
            prepared = await self.forwarding.prepare(request)
            prepared.raise_if_refused()
            prompts, chains = [prepared.forwarded.prompt], prepared.chains
            if prepared.forwarded.is_placed_by_messages:
                estimate = str(prepared.failure or "its token ids are not known")
        else:
            prompts, chains = await self._prepare(request)
        matches, answered = await self._look_up(prompts, chains)
        standard = self._best_standard()
        tickets = [Ticket(prompt, match, standard=standard) for prompt, match in zip(prompts, matches, strict=True)]
        rehearsal = self._placer.rehearsal(time.monotonic())
        explanations = []

        def explain_each() -> Steps:
            yield from rehearsal.steps(tickets)
            for ticket in tickets:
                offers, chosen = rehearsal.previews.pop(ticket)
                if chosen is None:
                    raise UnavailableError(self.fleet.describe_lack_of_workers())
                prefill = rehearsal.prefill_offers.get(ticket)
                explanation = explain_prompt(ticket.prompt, offers, chosen, prefill, self.tokenizer, answered, estimate)
                explanations.append(explanation)
                yield len(offers)

        steps = explain_each()
        while not take_turn(steps):  # noqa: ASYNC110
            await asyncio.sleep(0)
        return Explanation(self._config.policy, explanations)

    async def tokenize(self, request: Request) -> list[bytes]:
        request = await self._with_servers_ids(request)
        return await spare_the_loop(lambda: self._intake.tokenize(request), is_small=is_small(request))

    async def detokenize(self, token_ids: Sequence[int] | PackedIds) -> str:
        count = count_ids(token_ids.token_ids) if isinstance(token_ids, PackedIds) else len(token_ids)
        return await spare_the_loop(lambda: self._intake.detokenize(token_ids), is_small=count <= SMALL_CHARACTERS)

    async def _prepare(self, request: Request) -> tuple[list[Prompt], list[Chains]]:
        """Check, render, tokenize and hash."""
        request = await self._with_servers_ids(request)
        members = self.fleet.members

        def compute() -> tuple[list[Prompt], list[Chains]]:
            prompts = self._intake.prepare(request, members)
            return prompts, self._hash_for(members, prompts)

        if is_small(request):
            return compute()
        return await spare_the_loop(compute, is_small=False, has_grammar=may_need_grammar(request))

    async def _with_servers_ids(self, request: Request) -> Request:
        """Text that only a server can tokenize is replaced by its ids."""
        if self.tokenizer.is_missing:
            if self.takes_only_whole_requests:
                raise InvalidRequestError(ONLY_WHOLE_REQUESTS)
            refuse_what_needs_a_tokenizer(request)
        elif not request.suffix:
            return request
        return await with_text_tokenized(request, self._asker)

    def _hash_for(self, members: list[Member], prompts: list[Prompt]) -> list[Chains]:
        kinds = {kind for member in members if (kind := member.chain_kinds.get(prompts[0].adapter))}
        return [self._hasher.hash(prompt, kinds) for prompt in prompts]

    def _best_standard(self) -> Standard:
        """That some worker meets now."""
        met = (standard for standard in Standard for worker in self.workers if worker.meets(standard))
        return max(met, default=Standard.WELL)

    async def _look_up(self, prompts: list[Prompt], chains: list[Chains]) -> tuple[list[Match], bool]:
        """The flag tells whether the index answered."""
        if self.fleet.index_reachable:
            began_at = time.monotonic()
            matches = await (look_up if len(prompts) == 1 else _look_up_in_parts)(self._store, prompts, chains)
            self._metrics.lookups.add(time.monotonic() - began_at)
            if matches is not None:
                if self.fleet.is_index_refilling:  # What was sent where then counts beside its answer.
                    matches = [replace(match, is_answered=False) for match in matches]
                return matches, True
        self._metrics.failed_lookups += 1
        return [Match(prompt_chains, is_answered=False) for prompt_chains in chains], False


async def _look_up_in_parts(store: IndexStore, prompts: list[Prompt], chains: list[Chains]) -> list[Match] | None:
    """One long lookup would hold up both this process and Redis."""
    size = min(max(_LOOKUP_TOKENS // max([prompt.tokens for prompt in prompts]), 1), _LOOKUP_PROMPTS)
    matches: list[Match] = []
    for start in range(0, len(prompts), size):
        found = await look_up(store, prompts[start : start + size], chains[start : start + size])
        if found is None:
            return None
        matches += found
        await asyncio.sleep(0)  # Prompts without a whole block need no answer, and so no wait.
    return matches
