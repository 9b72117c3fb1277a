"""Hashes a request's prompts and asks the index about all of them at once."""

import asyncio
import logging
from collections.abc import Collection

from warmroute_index.errors import IndexStoreError
from warmroute_index.hashing import chain, index_keys, packed_encoding
from warmroute_index.store import IndexStore
from warmroute_router.placement import ChainKind, Match
from warmroute_router.request import Prompt

logger = logging.getLogger(__name__)

_LOOKUP_SECONDS = 1.0

Chains = dict[ChainKind, bytes]


def hash_prompt(prompt: Prompt, kinds: Collection[ChainKind]) -> Chains:
    chains = {}
    for kind in kinds:
        encoding, layout = packed_encoding(adapter=kind.adapter_digest, cache_key=prompt.cache_key), kind.layout
        chains[kind] = index_keys(chain(prompt.token_ids, encoding, layout.hash_unit_tokens, layout.lookahead_tokens))
    return chains


async def look_up(store: IndexStore, prompts: list[Chains]) -> list[Match] | None:
    """None if the index fails or is late, which must cost time only."""
    asked = list({keys: None for chains in prompts for keys in chains.values() if keys})
    try:
        async with asyncio.timeout(_LOOKUP_SECONDS):
            answers = dict(zip(asked, await store.lookup(asked) if asked else [], strict=True))
    except (IndexStoreError, TimeoutError) as error:
        logger.debug("a lookup failed: %r", error)
        return None
    # A worker has one kind of chain for a prompt, so it appears under one at most.
    return [
        Match(
            chains,
            {worker: units for keys in chains.values() if keys for worker, units in answers[keys].items()},
        )
        for chains in prompts
    ]
