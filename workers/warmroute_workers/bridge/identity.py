"""What an outside server runs and can do: which model it belongs to, and whether it agrees with that one's others."""

import logging
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

from warmroute_host.settings import Role
from warmroute_index.members import ModelMarks, RenderingMarks
from warmroute_proto.errors import StartError
from warmroute_servers.backend import Backend, RankFacts, Server, ServerFacts
from warmroute_servers.questions import has_other_tokenizer
from warmroute_servers.upstream import ServerLostError
from warmroute_workers.bridge.commons import Commons
from warmroute_workers.bridge.models import SharedModel

logger = logging.getLogger(__name__)

_PROBED_DISCOVERIES = frozenset(2**power for power in range(32))
"""A server that gives no logprobs is asked ever more rarely. It may be busy, or never give any."""
_USUAL_CONTEXT_TOKENS = 2**17
"""For a server that does not say, until its model is known."""


class MovedError(Exception):
    """A server is of another kind or model than its bridge was started for, or that model's files must be read anew."""


class Identity:
    """Its coroutines raise MovedError, StartError, and what a `Backend` does."""

    model: SharedModel
    _facts: ServerFacts

    def __init__(
        self, commons: Commons, server: Server, backend: Backend, label: str, on_change: Callable[[StartError], None]
    ) -> None:
        """`on_change` hears that the server has other weights than before, under the same model."""
        self.marks = ModelMarks()
        self.rendering = RenderingMarks()
        self._commons = commons
        self._server = server
        self._backend = backend
        self._label = label
        self._on_change = on_change
        self._is_established = False
        self._notes: list[str] = []  # Of the last probe.
        self._discoveries = 0  # Since it came up.
        self._resumes_replies = False
        self._bar_to_resuming: str | None = None

    @property
    def stays(self) -> bool:
        return self._commons.models.stays(self.model, self._facts)

    @property
    def is_home(self) -> bool:
        return self._commons.models.is_home(self.model, self._facts)

    async def establish(self, stack: AsyncExitStack) -> ServerFacts:
        """The server is one of its model's until `stack` is closed."""
        facts = await self._backend.discover(_USUAL_CONTEXT_TOKENS)
        self._commons.models.hear_of(self._server.url, facts)
        self.model = await stack.enter_async_context(self._commons.models.enter(facts))
        stack.callback(self.model.marks.pop, self._label, None)
        facts = await self.discover(probing=True)
        self._is_established = True
        return facts

    async def discover(self, *, probing: bool) -> ServerFacts:
        """Ask again. Without `probing`, what only requests show is asked only while it is not known."""
        facts = await self._backend.discover(self.model.context_tokens)
        is_renamed = facts.model_label != self.marks.label
        self._facts = facts
        self._commons.models.hear_of(self._server.url, facts)
        if not self.is_home:
            raise MovedError(f"{self._label} now runs {facts.model_label}")
        if facts.is_asleep and (probing or is_renamed):
            raise ServerLostError("it is asleep")
        self._discoveries = 1 if probing else self._discoveries + 1
        tokenizer = self.model.vocabulary.tokenizer
        is_due_again = not self.marks.are_telling and self._discoveries in _PROBED_DISCOVERIES
        if probing or is_renamed or is_due_again:
            self._notes, marks = await self._backend.probe(facts, tokenizer, self.model.scored_prompt)
            if not self._is_established and len(self._commons.listed_urls) > 1:
                await self._commons.incumbents.give_way(self.model, marks)
            # A busy server may not answer in time, and then what it answered before stands.
            self._pool_as(marks if marks.are_telling or is_renamed else self.marks, facts)
            await self._commons.incumbents.record(self.model, marks)
        if self.marks.outputs:  # It generates nothing, so what it lacks for that is no news.
            return facts._replace(notes=[], ranks={rank: _without_cache(own) for rank, own in facts.ranks.items()})
        is_misled = has_other_tokenizer(self.marks, tokenizer)
        if is_misled and self._commons.models.discard_files(self.model, are_misleading=True):
            raise MovedError(f"{self._label} does not use the tokenizer of {self.model.source.model!r}")
        if probing or is_renamed or not self.rendering.digest:
            with suppress(ServerLostError):
                self.rendering = await self._backend.mark_rendering(facts.names[0], tokenizer)
        is_unknown = probing or is_renamed or not (self._resumes_replies or self._bar_to_resuming)
        if is_unknown and self._backend.traits.resumes_chats:
            with suppress(ServerLostError):
                self._bar_to_resuming = await self._backend.find_bar_to_resuming(facts)
                self._resumes_replies = not self._bar_to_resuming
        model_notes = self.model.notes if self._backend.traits.runs_token_ids else ()
        notes = [*model_notes, *facts.notes, *filter(None, [self._bar_to_resuming])]
        if self._server.role is Role.PREFILL and not self._backend.traits.read_handoff:
            notes.append("it is left unused, as only vLLM can be a prefill server")
        return facts._replace(notes=notes + self._notes, resumes_replies=self._resumes_replies)

    def _pool_as(self, marks: ModelMarks, facts: ServerFacts) -> None:
        """Take what the server runs now. Raises StartError or MovedError if the other servers run another model."""
        before, self.marks = self.marks, marks
        pooled = self.model.marks
        pooled.pop(self._label, None)
        if conflict := marks.find_conflict(pooled):
            if self._commons.models.turn_away(self.model, facts):
                raise MovedError(f"{self._label} is a model of its own: {conflict}")
            raise StartError(f"cannot use {self._label}: {conflict}")
        if marks.differs_from(before):  # Its running jobs are for the model that it had.
            change = f"{self._label} has changed its model, to {marks.label}"
            if self._commons.models.discard_files(self.model, are_misleading=False):
                raise MovedError(change)
            self._on_change(StartError(change))
        who, other = next(iter(pooled.items()), ("", marks))
        if marks.label not in (other.label, before.label):
            why = "their logprobs agree" if marks.logprobs and other.logprobs else "no logprobs tell them apart"
            logger.warning("%s runs %s, and %s runs %s; pooled, as %s", self._label, marks.label, who, other.label, why)
        pooled[self._label] = marks
        self.model.server_names.update(facts.names)


def _without_cache(rank: RankFacts) -> RankFacts:
    return rank._replace(prefix_caching=False, source=None)
