"""Remembered stretches and joint lookups must give what the plain ways do."""

import random

from warmroute_index import known_chains
from warmroute_index.hashing import chain, index_keys, packed_encoding
from warmroute_index.layout import CacheGroup, DraftMode, GroupKind, Layout
from warmroute_index.members import ChainKind
from warmroute_index.store import Answer
from warmroute_proto.link.jobs import Sampling
from warmroute_proto.token_ids import pack_ids
from warmroute_router.dispatch import prompt_keys
from warmroute_router.dispatch.lookup import look_up
from warmroute_router.dispatch.prompt_keys import PromptHasher
from warmroute_router.request import Prompt


def layout(block_tokens, mode=DraftMode.NONE):
    return Layout((CacheGroup(GroupKind.FULL, block_tokens),), block_tokens, mode)


def test_remembered_keys_equal_fresh_ones(monkeypatch):
    monkeypatch.setattr(known_chains, "STRETCH_TOKENS", 6)
    monkeypatch.setattr(known_chains, "_ENDING_BYTES", 4)
    monkeypatch.setattr(prompt_keys, "MAX_BYTES", 100_000)
    rng, hasher, ids = random.Random(0), PromptHasher(), []
    for _ in range(3000):
        ids = ids[: rng.randint(0, len(ids))] + rng.choices([0, 0, 0, 1], k=rng.randint(0, 20))
        own = layout(rng.choice([2, 3, 4, 7]), rng.choice(list(DraftMode)))
        kind, key = ChainKind(own, rng.choice(["", "a"])), rng.choice(["", "a"])
        encoding = packed_encoding(adapter=kind.adapter_digest, cache_key=key)
        fresh = index_keys(chain(pack_ids(ids), encoding, own.hash_unit_tokens, own.lookahead_tokens))
        assert hasher.hash(Prompt(pack_ids(ids), Sampling(1), cache_key=key), [kind]) == {kind: fresh}


async def test_equal_prompts_are_asked_about_once_and_each_gets_its_own_answer():
    class Store:
        async def lookup(self, queries, seconds):
            assert len(queries) == 3
            return [Answer({b"w": len(query.keys) // 8}, {}) for query in queries]

    prompts = [Prompt(pack_ids([1] * tokens), Sampling(1)) for tokens in (4, 12, 3, 8, 4)]
    matches = await look_up(Store(), prompts, [PromptHasher().hash(p, [ChainKind(layout(4))]) for p in prompts])
    assert [match.units.get(b"w") for match in matches] == [1, 3, None, 2, 1]


async def test_an_answer_that_cannot_be_read_counts_as_none():
    class Store:
        async def lookup(self, queries, seconds):
            return []

    prompt = Prompt(pack_ids([1] * 4), Sampling(1))
    assert await look_up(Store(), [prompt], [PromptHasher().hash(prompt, [ChainKind(layout(4))])]) is None
