"""Asks the index about a request's prompts, all at once."""

import asyncio
import logging
from typing import NamedTuple

from warmroute_index.errors import IndexStoreError
from warmroute_index.store import Answer, IndexStore, Query
from warmroute_router.prompt_keys import Chains
from warmroute_router.request import Prompt
from warmroute_router.tickets import Match

logger = logging.getLogger(__name__)

_LOOKUP_SECONDS = 1.0


class _Question(NamedTuple):
    queries: list[Query]
    deadline: float
    answers: asyncio.Future[dict[Query, Answer] | None]


class Matcher:
    """One call to Redis is under way at a time. The requests that come meanwhile share the next."""

    def __init__(self, store: IndexStore) -> None:
        self._store = store
        self._questions: list[_Question] = []
        self._asking: asyncio.Task[None] | None = None

    async def look_up(self, prompts: list[Prompt], chains: list[Chains]) -> list[Match] | None:
        """None if the index fails or is late, which must cost time only."""
        queries = [
            [Query.for_prompt(kind.layout, keys, prompt.reusable_tokens) for kind, keys in own.items() if keys]
            for prompt, own in zip(prompts, chains, strict=True)
        ]
        asked = [query for own in queries for query in own]
        if (answers := await self._ask(asked) if asked else {}) is None:
            return None
        return [
            _match(own_chains, [answers[query] for query in own])
            for own_chains, own in zip(chains, queries, strict=True)
        ]

    def _ask(self, queries: list[Query]) -> asyncio.Future[dict[Query, Answer] | None]:
        loop = asyncio.get_running_loop()
        self._questions.append(_Question(queries, loop.time() + _LOOKUP_SECONDS, loop.create_future()))
        if self._asking is None or self._asking.done():
            self._asking = loop.create_task(self._ask_in_turns())
        return self._questions[-1].answers

    async def _ask_in_turns(self) -> None:
        while self._questions:
            questions, self._questions, answers = self._questions, [], None
            asked = list({query: None for question in questions for query in question.queries})
            try:
                async with asyncio.timeout_at(questions[0].deadline):
                    answers = dict(zip(asked, await self._store.lookup(asked), strict=True))
            except (IndexStoreError, TimeoutError) as error:
                logger.debug("a lookup failed: %r", error)
            except Exception:  # The requests that came meanwhile have no one else to ask for them.
                logger.exception("a lookup failed")
            finally:
                for question in questions:
                    if not question.answers.done():
                        question.answers.set_result(answers)


def _match(chains: Chains, answers: list[Answer]) -> Match:
    """A worker has one chain of keys for a prompt, so the answers that name it agree."""
    matched_units: dict[bytes, int] = {}
    resume_units: dict[bytes, int] = {}
    for answer in answers:
        matched_units.update(answer.matched_units.items())
        resume_units.update(answer.resume_units.items())
    return Match(chains, matched_units, resume_units)
