"""Makes a forwarded request ready to place: checks it, finds its token ids, and hashes them."""

from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

from warmroute_index.members import Member
from warmroute_proto.errors import ServingError, UnavailableError
from warmroute_router.dispatch.asking import Asker
from warmroute_router.dispatch.fleet import Fleet
from warmroute_router.dispatch.prompt_keys import Chains
from warmroute_router.intake.findings import Trial
from warmroute_router.intake.forwarded import Draft, ForwardedRequest, prepare_forwarded
from warmroute_router.intake.pooling import prepare_pooling
from warmroute_router.intake.prompts import Intake
from warmroute_router.intake.rendering import ServerIds
from warmroute_router.loop_budget import LoopTries, spare_the_loop
from warmroute_router.request import ForwardedPrompt, Prompt

Hash = Callable[[list[Member], list[Prompt]], list[Chains]]


class Prepared(NamedTuple):
    forwarded: ForwardedPrompt
    chains: list[Chains]
    trial: Trial
    failure: ServingError | None
    """Why servers that were asked for the ids did not give them, or would refuse them."""

    def raise_if_refused(self) -> None:
        """For a caller who does not run the request, and so would not hear that the server refuses it."""
        if self.failure and self.failure.status == HTTPStatus.BAD_REQUEST:
            raise self.failure


class FoundIds(NamedTuple):
    token_ids: bytes
    is_exact: bool


class Forwarding:
    """Each method raises ServingError."""

    def __init__(self, intake: Intake, fleet: Fleet, asker: Asker, hash_for: Hash) -> None:
        self._intake = intake
        self._fleet = fleet
        self._asker = asker
        self._hash_for = hash_for
        self._tries = LoopTries()

    async def prepare(self, request: ForwardedRequest) -> Prepared:
        """A request whose ids are known here takes one turn on a thread at most."""
        members = self._members()

        def begin() -> Draft | Prepared:
            draft = prepare_forwarded(request, self._intake, members)
            return draft if draft.rendering.needs_asking else settle(draft, None)

        def settle(draft: Draft, answer: ServerIds | ServingError | None) -> Prepared:
            if isinstance(answer, ServerIds):
                draft.rendering.take(answer)
            forwarded = draft.settle()
            failure = answer if isinstance(answer, ServingError) else draft.find_excess()
            return Prepared(forwarded, self._hash_for(members, [forwarded.prompt]), draft.rendering.trial, failure)

        if not request.is_small and request.may_be_brief:
            begun = await self._tries.run(begin)
        else:
            begun = await spare_the_loop(begin, is_small=request.is_small)
        if isinstance(begun, Prepared):
            return begun
        answer = await self._asker.ask(request.api.path, begun.by_outline.prompt)
        return await spare_the_loop(lambda: settle(begun, answer), is_small=request.is_small)

    async def prepare_pooling(self, request: ForwardedRequest) -> ForwardedPrompt:
        prepare = partial(prepare_pooling, request, self._intake, self._members())
        return await spare_the_loop(prepare, is_small=request.is_small)

    async def find_ids(self, request: ForwardedRequest) -> FoundIds:
        """Also those of a request with media, which place nothing, and of a chat that is too long to run."""
        members = self._members()
        draft = await spare_the_loop(
            lambda: prepare_forwarded(request, self._intake, members), is_small=request.is_small
        )
        rendering = draft.rendering
        if not rendering.is_exact:
            answer = await self._asker.ask(request.api.path, draft.by_outline.prompt, takes_refusal=False)
            if isinstance(answer, ServingError):
                if answer.status == HTTPStatus.BAD_REQUEST or not rendering.token_ids:
                    raise answer
            elif not rendering.needs_asking:
                return FoundIds(*answer)
            else:
                await spare_the_loop(lambda: rendering.take(answer), is_small=request.is_small)
        return FoundIds(rendering.token_ids, rendering.is_exact)

    def _members(self) -> list[Member]:
        members = [member for member in self._fleet.members if member.forwards]
        if not members:
            raise UnavailableError(self._fleet.describe_lack_of_workers())
        return members
