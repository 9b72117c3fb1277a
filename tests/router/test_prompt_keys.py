"""Remembered stretches and shared lookups must give what the plain ways do."""

import asyncio
import random

from warmroute_index.hashing import chain, index_keys, packed_encoding
from warmroute_index.layout import CacheGroup, DraftMode, GroupKind, Layout
from warmroute_index.store import Answer
from warmroute_proto.jobs import Sampling
from warmroute_proto.token_ids import pack_ids
from warmroute_router import prompt_keys
from warmroute_router.matching import Matcher
from warmroute_router.prompt_keys import PromptHasher
from warmroute_router.request import Prompt
from warmroute_router.tickets import ChainKind


def layout(block_tokens, mode=DraftMode.NONE):
    return Layout((CacheGroup(GroupKind.FULL, block_tokens),), block_tokens, mode)


def test_remembered_keys_equal_fresh_ones(monkeypatch):
    monkeypatch.setattr(prompt_keys, "STRETCH_TOKENS", 6)
    monkeypatch.setattr(prompt_keys, "MAX_BYTES", 100_000)
    rng, hasher, ids = random.Random(0), PromptHasher(), []
    for _ in range(3000):
        ids = ids[: rng.randint(0, len(ids))] + rng.choices([0, 0, 0, 1], k=rng.randint(0, 20))
        own = layout(rng.choice([2, 3, 4, 7]), rng.choice(list(DraftMode)))
        kind, key = ChainKind(own, rng.choice(["", "a"])), rng.choice(["", "a"])
        encoding = packed_encoding(adapter=kind.adapter_digest, cache_key=key)
        fresh = index_keys(chain(pack_ids(ids), encoding, own.hash_unit_tokens, own.lookahead_tokens))
        assert hasher.hash(Prompt(pack_ids(ids), Sampling(1), cache_key=key), [kind]) == {kind: fresh}


async def test_requests_that_come_together_share_a_lookup_and_get_their_own_answers():
    class Store:
        calls = 0

        async def lookup(self, queries):
            self.calls += 1
            return [Answer({b"w": len(query.keys) // 8}, {}) for query in queries]

    store = Store()
    matcher, kind = Matcher(store), ChainKind(layout(4))
    prompts = [Prompt(pack_ids([1] * tokens), Sampling(1)) for tokens in (4, 12, 8, 4)]
    calls = [asyncio.create_task(matcher.look_up([p], [PromptHasher().hash(p, [kind])])) for p in prompts]
    await asyncio.sleep(0)
    calls.pop().cancel()
    assert [match.units[b"w"] for (match,) in await asyncio.gather(*calls)] == [1, 3, 2]
    assert store.calls == 1


async def test_a_lookup_that_breaks_leaves_no_later_request_waiting():
    class Store:
        later = None

        async def lookup(self, queries):
            if self.later:
                return [Answer({b"w": 1}, {})]
            self.later = asyncio.create_task(matcher.look_up([prompt], [chains]))
            await asyncio.sleep(0)
            raise ValueError("not an answer")

    store, prompt = Store(), Prompt(pack_ids([1] * 4), Sampling(1))
    matcher, chains = Matcher(store), PromptHasher().hash(prompt, [ChainKind(layout(4))])
    assert await matcher.look_up([prompt], [chains]) is None
    assert (await asyncio.wait_for(store.later, 5))[0].units == {b"w": 1}
