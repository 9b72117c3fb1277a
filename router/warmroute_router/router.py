"""The one request path, which every front end calls. Start here to follow a request."""

import itertools
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from msgspec import Struct

from warmroute_host.checkpoint import Checkpoint
from warmroute_index.members import Member
from warmroute_index.store import IndexStore
from warmroute_proto.errors import UnavailableError
from warmroute_proto.replies import Explanation, Status
from warmroute_router.admission import Admission, Place
from warmroute_router.config import RouterConfig
from warmroute_router.dispatch.fleet import Fleet
from warmroute_router.dispatch.lookup import look_up
from warmroute_router.dispatch.prompt_keys import Chains, PromptHasher
from warmroute_router.dispatch.runs import Dispatcher, RequestRun
from warmroute_router.intake.forwarded import Call, PreparedCall, prepare_call
from warmroute_router.intake.prompts import Intake, adapter_names, check_request_tokens
from warmroute_router.loop_budget import spare_the_loop
from warmroute_router.models.explain import explain_prompt
from warmroute_router.models.status import describe_worker
from warmroute_router.observing.observer import Observer
from warmroute_router.observing.records import outcome_of_error
from warmroute_router.observing.trace import Trace
from warmroute_router.output.relay import Relay
from warmroute_router.output.reply import Reply
from warmroute_router.output.usage import sum_totals
from warmroute_router.placement.placer import POLICIES, Placement
from warmroute_router.placement.tickets import Match, Ticket
from warmroute_router.placement.worker_state import WorkerState
from warmroute_router.request import Prompt, Request
from warmroute_router.tenants import Tenant

_RECHECK_CALLS = 7
"""One forwarded request in this many is rendered even if its server's ids have differed, to see if they still do."""


class Running(Struct, frozen=True):
    """Leaving the block, for whatever reason, stops the request on its workers."""

    run: RequestRun
    reply: Reply
    place: Place

    def __enter__(self) -> Reply:
        try:
            self.run.start()
        except BaseException:
            self.__exit__()
            raise
        return self.reply

    def __exit__(self, *_: object) -> None:
        self.place.leave()
        self.run.close()


class Router:
    def __init__(self, config: RouterConfig, checkpoint: Checkpoint, store: IndexStore, observer: Observer) -> None:
        self.observer = observer
        self._config = config
        self._hasher, self._store = PromptHasher(), store
        self.served_names = config.served_names
        self._intake = Intake(checkpoint, config.served_names)
        self.token_bytes = self._intake.tokenizer.token_bytes
        self._placement = Placement(POLICIES[config.policy])
        self.fleet = Fleet(store, self._placement, config.cluster, self._intake.tokenizer.digest, config.cluster_secret)
        self._dispatcher = Dispatcher(self._placement, self.fleet)
        self.admission = Admission(config.max_waiting_requests)
        self.is_draining = False
        self._forwarded_calls = itertools.count()

    @property
    def is_ready(self) -> bool:
        return bool(self._placement.workers) and not self.is_draining

    @property
    def workers(self) -> list[WorkerState]:
        return list(self._placement.workers)

    def start_draining(self) -> None:
        self.is_draining = True
        self.fleet.announce_change()

    @property
    def forwards(self) -> bool:
        """Whether the workers are vLLM servers, or were when there last were any."""
        return self.fleet.newest_member is not None and self.fleet.newest_member.forwards

    @property
    def context_tokens(self) -> int:
        return self._intake.context_on(self.fleet.members)

    def name_of(self, request: Request) -> str:
        return request.model or self.served_names[0]

    async def generate(self, request: Request, trace: Trace, *, streamed: bool) -> Running:
        """For a `with` block, with no wait between. Raises ServingError."""
        trace.model = self.name_of(request)
        place = self.admission.place()
        try:
            prompts, matches, _ = await self._prepare(request)
            place.hold(sum([len(prompt.token_ids) for prompt in prompts]))
            reply = Reply(prompts, self._intake.tokenizer, streamed=streamed, on_started=place.leave)
            return Running(RequestRun(self._dispatcher, prompts, matches, reply, trace), reply, place)
        except BaseException:
            place.leave()
            raise

    @asynccontextmanager
    async def forward(self, call: Call, trace: Trace) -> AsyncIterator[tuple[Relay, bool]]:
        """Like `generate`, for a request that goes whole to a vLLM server. The flag tells if it asks for a stream."""
        if not (members := self.fleet.members):
            raise UnavailableError(self.fleet.describe_lack_of_workers())
        rechecks_ids = not next(self._forwarded_calls) % _RECHECK_CALLS

        def compute() -> tuple[PreparedCall, list[Chains]]:
            prepared = prepare_call(call, self._intake, members, rechecks_ids=rechecks_ids)
            return prepared, self._hash_for(members, [prepared.prompt])

        with self.admission.place() as place:
            place.hold(len(call.body))
            prepared, chains = await spare_the_loop(compute)
            assert prepared.prompt.forward is not None
            trace.model = prepared.prompt.forward.model or self.served_names[0]
            matches, _ = await self._look_up([prepared.prompt], chains)
            relay = Relay(hides_usage=prepared.hides_usage, on_started=place.leave, on_output=trace.note_output)
            run = RequestRun(self._dispatcher, [prepared.prompt], matches, relay, trace)
            try:
                run.start()
                yield relay, prepared.is_streamed
            finally:
                run.close_forwarded(relay, by_messages=prepared.is_placed_by_messages)
                if relay.server_error:
                    trace.end(outcome_of_error(relay.server_error))

    async def explain(self, request: Request) -> Explanation:
        with self.admission.place():
            prompts, matches, index_answered = await self._prepare(request)
        tickets = [Ticket(prompt, match) for prompt, match in zip(prompts, matches, strict=True)]
        previews, explanations = self._placement.preview(tickets, time.monotonic()), []
        for ticket in tickets:
            offers, chosen = previews[ticket]
            if chosen is None:
                raise UnavailableError(self.fleet.describe_lack_of_workers())
            tokenizer = self._intake.tokenizer
            explanations.append(explain_prompt(ticket.prompt, offers, chosen, tokenizer, index_answered=index_answered))
        return Explanation(self._config.policy, explanations)

    async def tokenize(self, request: Request) -> list[list[int]]:
        self._intake.find_adapter(request.model, self.fleet.members)

        def compute() -> list[list[int]]:
            prompts, total_tokens = [], 0
            for number, content in enumerate(request.prompts):
                prompts.append(
                    list(self._intake.tokenize(number, content, add_special_tokens=request.add_special_tokens))
                )
                check_request_tokens(total_tokens := total_tokens + len(prompts[-1]))
            return prompts

        with self.admission.place():
            return await spare_the_loop(compute)

    async def detokenize(self, token_ids: Sequence[int], model: str) -> str:
        self._intake.find_adapter(model, self.fleet.members)
        return await spare_the_loop(lambda: self._intake.detokenize(token_ids))

    def status(self, tenant: Tenant | None = None) -> Status:
        """The totals are a tenant's own, or else everyone's."""
        totals = self._dispatcher.totals
        return Status(
            cluster=self._config.cluster,
            models=self._intake.model_names(self.fleet.members),
            policy=self._config.policy,
            index_reachable=self.fleet.index_reachable,
            workers=[describe_worker(worker) for worker in self._placement.workers],
            totals=sum_totals([totals[tenant.name]] if tenant else totals.values()),
            adapters=adapter_names(self.fleet.members),
            waiting_prompts=self._placement.waiting_prompts,
        )

    async def _prepare(self, request: Request) -> tuple[list[Prompt], list[Match], bool]:
        """Check, tokenize, hash and look up. The flag tells whether the index answered."""
        members = self.fleet.members

        def compute() -> tuple[list[Prompt], list[Chains]]:
            prompts = self._intake.prepare(request, members)
            return prompts, self._hash_for(members, prompts)

        prompts, chains = await spare_the_loop(compute)
        return prompts, *await self._look_up(prompts, chains)

    async def _look_up(self, prompts: list[Prompt], chains: list[Chains]) -> tuple[list[Match], bool]:
        matches, metrics = None, self.observer.metrics
        if self.fleet.index_reachable:
            began_at = time.monotonic()
            matches = await look_up(self._store, prompts, chains)
            metrics.lookups.add(time.monotonic() - began_at)
        metrics.failed_lookups += matches is None
        return matches or [Match(prompt_chains) for prompt_chains in chains], matches is not None

    def _hash_for(self, members: list[Member], prompts: list[Prompt]) -> list[Chains]:
        kinds = {kind for member in members if (kind := member.chain_kinds.get(prompts[0].adapter))}
        return [self._hasher.hash(prompt, kinds) for prompt in prompts]
