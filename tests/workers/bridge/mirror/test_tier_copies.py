import random
from collections import Counter

import msgspec
import pytest

from tests.support.cluster import prompt
from tests.support.vllm import removed, stored
from warmroute_index.events import BlockStored
from warmroute_index.hashing import chain, packed_encoding
from warmroute_index.hit_rule import hit_tokens
from warmroute_index.tiers import Tier
from warmroute_proto.token_ids import pack_ids
from warmroute_servers.backend import CacheSettings
from warmroute_servers.vllm.events import decode_batch
from warmroute_workers.bridge.mirror import tier_copies
from warmroute_workers.bridge.mirror.recent_prompts import RecentPrompts, SentPrompt
from warmroute_workers.bridge.mirror.translation import EventCounts, Translator

A, B = prompt(0, 200), prompt(1, 200)


class Cache:
    """Adds up what a translator says, and starts over where the index would."""

    def __init__(self):
        self.recent, self.counts, self.held = RecentPrompts(), EventCounts(), Counter()
        self.translator = Translator(CacheSettings(16), self.recent, self.counts)

    def take(self, *events):
        translator = self.translator
        before = translator.layout, translator.tiers
        changes = translator.translate(decode_batch(msgspec.msgpack.encode([0.0, events])))
        if (translator.layout, translator.tiers) != before:
            self.held.clear()
        for change in changes:
            is_store = isinstance(change, BlockStored)
            key = change.tier, change.group, change.digests[-1] if is_store else change.digest
            self.held[key] += 1 if is_store else -1
            assert self.held[key] >= 0, "something was removed that was not held"
        self.held = +self.held

    def send(self, token_ids, salt=""):
        with self.recent.running(SentPrompt(pack_ids(token_ids), cache_key=salt)):
            pass

    def hit(self, token_ids, *tiers, salt=""):
        digests = chain(pack_ids(token_ids), packed_encoding(cache_key=salt), 16)

        def holds(group, end):
            return any((tier, group, digests[end // 16 - 1]) in self.held for tier in tiers or Tier)

        return hit_tokens(self.translator.layout, len(token_ids), holds)


def copied(*names, medium="CPU", **fields):
    """As vLLM tells it by default."""
    return [stored([name], [], block_size=0, medium=medium, **fields) for name in names]


def test_a_salted_prompt_hits_in_every_tier_though_their_events_have_no_salt():
    cache = Cache()
    cache.take(stored([1, 2], A[:32], extra_keys=[["tenant"], None]))
    described = {"medium": "STORAGE", "kv_cache_spec_kind": "full_attention"}
    cache.take(*copied(2, 1), stored([2], A[16:32], 1, **described), stored([1], A[:16], **described))
    cache.take(removed(2, 1))
    assert [cache.hit(A, tier, salt="tenant") for tier in Tier] == [0, 32, 32]
    assert cache.hit(A) == 0
    cache.take(removed(1, medium="CPU"))
    assert [cache.hit(A, tier, salt="tenant") for tier in Tier] == [0, 0, 32]


def test_a_copy_counts_whether_it_is_announced_before_its_block_or_after_that_has_gone():
    cache = Cache()
    cache.take(*copied(1, 2, 3), removed(3, medium="CPU"))
    assert not cache.held
    cache.take(stored([1, 2, 3], A[:48]), stored([4, 5], B[:32]))
    cache.take(removed(5, 4))
    cache.take(*copied(4, 5))
    assert (cache.hit(A, Tier.HOST), cache.hit(B, Tier.HOST)) == (32, 32)


def test_a_window_that_only_host_memory_keeps_is_located_through_full_attention():
    cache = Cache()
    window = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 17}
    cache.take(stored([1, 2, 3, 4], A[:64], group_idx=1), stored([4], A[:64], **window))
    cache.take(*copied(1, 2, 3, 4, group_idx=1), *copied(2, group_idx=0))
    assert (cache.hit(A[:50], Tier.DEVICE), cache.hit(A[:50]), cache.hit(A, Tier.HOST)) == (0, 32, 32)


@pytest.mark.parametrize("doubt", [{"type": "AllBlocksCleared"}, {"type": "BlockRemoved", "medium": "CPU"}])
def test_a_reset_or_an_unreadable_removal_ends_every_claim(doubt):
    cache = Cache()
    cache.take(stored([1], A[:16]), *copied(1, 2), *copied(1, medium="STORAGE"))
    cache.take(doubt)
    assert not cache.held
    cache.take(stored([1, 2], A[:32]))
    assert cache.hit(A, Tier.HOST, Tier.DISK) == 0


def test_a_disk_forgets_the_tails_of_old_prompts_first_and_no_prompt_in_use(monkeypatch):
    monkeypatch.setattr(tier_copies, "MAX_DISK_BLOCKS", 6)
    cache, third = Cache(), prompt(2, 200)
    cache.take(stored([1, 2], A[:32]), stored([3, 4, 5], B[:48]), *copied(1, 2, 3, 4, 5, medium="STORAGE"))
    cache.take(removed(5), removed(4), removed(3))
    cache.take(stored([6, 7], third[:32]), *copied(6, 7, medium="STORAGE"))
    assert [cache.hit(each, Tier.DISK) for each in (A, B, third)] == [32, 32, 32]
    assert cache.translator.used_tokens(Tier.DISK) == 96


def test_lmcaches_chunks_are_claimed_only_under_a_salt_that_is_certain():
    cache = Cache()
    chunk = {"block_size": 64, "medium": "CPU"}
    for salt, token_ids, first in (("x", A, 10), ("x", B, 20), ("y", B, 30)):
        cache.send(token_ids, salt)
        cache.take(stored([*range(first, first + 8)], token_ids[:128], extra_keys=[[salt], *[None] * 7]))
    cache.take(stored([901], A[:64], **chunk), stored([902], A[64:128], 901, **chunk), stored([903], B[:64], **chunk))
    cache.take(stored([904], A[128:192], 902, **chunk))  # Which nobody was seen to compute.
    assert [cache.hit(A, Tier.HOST, salt=salt) for salt in ("x", "y", "")] == [128, 0, 0]
    assert [cache.hit(B, Tier.HOST, salt=salt) for salt in ("x", "y", "")] == [0, 0, 0]
    assert cache.translator.used_tokens(Tier.HOST) == 128
    cache.take(stored([902], A[64:128], 901, **chunk), removed(902, medium="CPU"))
    assert cache.hit(A, Tier.HOST, salt="x") == 64


@pytest.mark.parametrize("fields", [{"medium": "cpu"}, {"locality": "REMOTE"}, {"ownership": "kvcr"}])
def test_mooncakes_pool_and_other_owners_copies_are_not_claimed(fields):
    cache = Cache()
    cache.take(stored([1], A[:16]), *copied(1, **fields))
    assert (cache.hit(A, Tier.HOST), cache.counts.ignored, cache.translator.tiers) == (0, 1, frozenset())


@pytest.mark.parametrize("seed", range(20))
def test_claims_follow_any_order_of_copies_loads_and_evictions(seed):
    draw, cache = random.Random(seed), Cache()
    prompts = [prompt(number, 65) for number in range(4)]
    truth = {"GPU": set(), "CPU": set(), "STORAGE": set()}

    def copy(names, medium):
        new = [name for name in names if name not in truth[medium]]
        truth[medium].update(new)
        cache.take(*copied(*draw.sample(new, len(new)), medium=medium))

    for _ in range(60):
        number = draw.randrange(4)
        names = [4 * number + at for at in range(4)]
        medium = draw.choice(["GPU", "CPU"])
        if draw.random() < 0.5:
            gone = [name for name in names[draw.randrange(4) :] if name in truth[medium]]
            truth[medium].difference_update(gone)
            cache.take(removed(*gone, medium=medium))
            continue
        if medium == "CPU":
            copy(names, "CPU")
        held = len(truth["GPU"].intersection(names))
        cache.take(stored(names[held:], prompts[number][16 * held : 64], names[held - 1] if held else None))
        truth["GPU"].update(names)
        copy(names[: draw.randrange(5)], draw.choice(["CPU", "STORAGE"]))
    digests = [digest for each in prompts for digest in chain(pack_ids(each), packed_encoding(), 16)]
    media = dict(zip(truth, Tier, strict=True))
    assert cache.held == {(media[medium], 0, digests[name]): 1 for medium in truth for name in truth[medium]}
