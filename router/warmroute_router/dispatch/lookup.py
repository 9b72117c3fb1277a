"""Asks the index about a request's prompts, all at once."""

import logging
from collections.abc import Mapping

from warmroute_index.errors import IndexStoreError
from warmroute_index.store import Answer, IndexStore, Query
from warmroute_router.dispatch.prompt_keys import Chains
from warmroute_router.placement.tickets import Match
from warmroute_router.request import Prompt

logger = logging.getLogger(__name__)

_LOOKUP_SECONDS = 1.0
_NO_UNITS: Mapping[bytes, int] = {}
"""Shared, since a request may have thousands of prompts."""


async def look_up(store: IndexStore, prompts: list[Prompt], chains: list[Chains]) -> list[Match] | None:
    """None if the index fails or is late, which must cost time only."""
    numbers: dict[Query, int] = {}  # Equal prompts are asked about once.
    asked = [
        [
            numbers.setdefault(Query.for_prompt(kind.layout, keys, prompt.reusable_tokens), len(numbers))
            for kind, keys in own.items()
            if keys
        ]
        for prompt, own in zip(prompts, chains, strict=True)
    ]
    try:
        answers = await store.lookup(list(numbers), _LOOKUP_SECONDS) if numbers else []
        return [_match(own_chains, own, answers) for own_chains, own in zip(chains, asked, strict=True)]
    except IndexStoreError as error:
        logger.debug("a lookup failed: %r", error)
    except Exception:
        logger.exception("a lookup failed")
    return None


def _match(chains: Chains, numbers: list[int], answers: list[Answer]) -> Match:
    """A worker has one chain of keys for a prompt, so the answers that name it agree."""
    matched_units: dict[bytes, int] = {}
    resume_units: dict[bytes, int] = {}
    for number in numbers:
        matched_units.update(answers[number].matched_units.items())
        resume_units.update(answers[number].resume_units.items())
    return Match(chains, matched_units or _NO_UNITS, resume_units or _NO_UNITS)
