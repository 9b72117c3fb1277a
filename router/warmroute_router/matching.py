"""Hashes a request's prompts and asks the index about all of them at once."""

import asyncio
import logging
from collections.abc import Collection

from warmroute_index.errors import IndexStoreError
from warmroute_index.hashing import chain, index_keys, packed_encoding
from warmroute_index.store import IndexStore, Query
from warmroute_router.request import Prompt
from warmroute_router.tickets import ChainKind, Match

logger = logging.getLogger(__name__)

_LOOKUP_SECONDS = 1.0

Chains = dict[ChainKind, bytes]


def hash_prompt(prompt: Prompt, kinds: Collection[ChainKind]) -> Chains:
    chains = {}
    for kind in kinds:
        encoding, layout = packed_encoding(adapter=kind.adapter_digest, cache_key=prompt.cache_key), kind.layout
        chains[kind] = index_keys(chain(prompt.token_ids, encoding, layout.hash_unit_tokens, layout.lookahead_tokens))
    return chains


async def look_up(store: IndexStore, prompts: list[Prompt], chains: list[Chains]) -> list[Match] | None:
    """None if the index fails or is late, which must cost time only."""
    queries = [
        [Query.for_prompt(kind.layout, keys, prompt.reusable_tokens) for kind, keys in own.items() if keys]
        for prompt, own in zip(prompts, chains, strict=True)
    ]
    asked = list({query: None for own in queries for query in own})
    try:
        async with asyncio.timeout(_LOOKUP_SECONDS):
            answers = dict(zip(asked, await store.lookup(asked) if asked else [], strict=True))
    except (IndexStoreError, TimeoutError) as error:
        logger.debug("a lookup failed: %r", error)
        return None
    # A worker has one chain of keys for a prompt, so the answers that name it agree.
    return [
        Match(
            own_chains,
            {worker: units for query in own for worker, units in answers[query].matched_units.items()},
            {worker: units for query in own for worker, units in answers[query].resume_units.items()},
        )
        for own_chains, own in zip(chains, queries, strict=True)
    ]
