import random
from collections import Counter

import msgspec
import pytest

from tests.support.cluster import prompt
from tests.support.vllm import removed, stored
from warmroute_index.events import BlockStored
from warmroute_index.hashing import chain, packed_encoding
from warmroute_index.hit_rule import hit_tokens
from warmroute_index.layout import DraftMode
from warmroute_index.ledger import Ledger
from warmroute_proto.token_ids import pack_ids
from warmroute_servers.backend import CacheSettings
from warmroute_servers.vllm.events import decode_batch
from warmroute_workers.bridge.mirror.recent_prompts import RecentPrompts, SentPrompt
from warmroute_workers.bridge.mirror.translation import EventCounts, Translator

A, B = prompt(0, 200), prompt(1, 200)
WINDOW = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 33}
STATE = {"group_idx": 0, "kv_cache_spec_kind": "mamba"}
FULL = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}


class Cache:
    """Adds up what a translator says, and feeds it to a ledger as a publisher would."""

    def __init__(self, block_tokens=16, **settings):
        self.recent, self.counts, self.held = RecentPrompts(), EventCounts(), Counter()
        self.translator = Translator(CacheSettings(block_tokens, **settings), self.recent, self.counts)
        self.layout, self.ledger = self.translator.layout, Ledger(self.translator.layout)

    def take(self, *events, payload=None):
        changes = self.translator.translate(decode_batch(payload or msgspec.msgpack.encode([0.0, events])))
        if self.translator.layout != self.layout:
            self.layout, self.ledger, self.held = self.translator.layout, Ledger(self.translator.layout), Counter()
        for change in changes:
            self.ledger.record(change)
            is_store = isinstance(change, BlockStored)
            self.held[change.group, change.digests[-1] if is_store else change.digest] += 1 if is_store else -1
        self.ledger.settle()
        assert not -self.held, "something was removed that was not held"
        self.held = +self.held

    def send(self, token_ids):
        with self.recent.running(SentPrompt(pack_ids(token_ids))):
            pass

    def hit(self, token_ids, **extras):
        unit = self.layout.hash_unit_tokens
        digests = chain(pack_ids(token_ids), packed_encoding(**extras), unit, self.layout.lookahead_tokens)
        return hit_tokens(
            self.layout, len(token_ids), lambda group, end: (group, digests[end // unit - 1]) in self.held
        )


@pytest.mark.parametrize(
    "name", [lambda number: 2**64 - number, lambda number: bytes([number]) * 32], ids=["int", "bytes"]
)
def test_copies_are_counted_and_a_hole_ends_the_hit(name):
    cache, names = Cache(), [name(1), name(2), name(3)]
    cache.take(stored(names, A[:48]), stored(names[1:2], A[16:32], names[0]), removed(names[1]))
    assert cache.hit(A) == 48
    cache.take(removed(names[1]))
    assert cache.hit(A) == 16
    cache.take(stored(names[1:2], A[16:32], names[0]))
    assert cache.hit(A) == 48
    cache.take(removed(*names))
    assert not cache.held
    assert not any(cache.translator._entries.values())
    assert not any(map(cache.translator.claims, chain(pack_ids(A), packed_encoding(), 16)))


def test_an_adapter_and_a_salt_of_the_same_name_are_told_apart_and_pass_to_children():
    cache = Cache()
    cache.take(
        stored([1], A[:16], lora_name="x", extra_keys=[["x"]]),
        stored([2], A[:16], extra_keys=[["x"]]),
        stored([3], A[16:32], 2),
        stored([4, 5, 6], A[:48], lora_name="x", extra_keys=[["x", "x"], ["x"], ["x"]]),
    )
    extras = [{}, {"adapter": "x"}, {"cache_key": "x"}, {"adapter": "x", "cache_key": "x"}]
    assert [cache.hit(A, **extra) for extra in extras] == [0, 16, 32, 48]


def test_blocks_from_an_image_on_are_not_claimed():
    cache = Cache()
    cache.send(A)
    cache.take(stored([1, 2, 3], A[:48], extra_keys=[None, [["image", 3]], None]), stored([4], A[48:64], 3))
    assert (cache.hit(A), len(cache.held)) == (16, 1)


def test_events_show_a_lookahead_and_the_drop_has_to_be_configured():
    looking, dropping = Cache(), Cache(draft_mode=DraftMode.DROP)
    looking.take(stored([1, 2], A[:32], lookahead_token_ids=[A[16:17], A[32:33]]))
    dropping.take(stored([1, 2], A[:32]))
    assert [looking.hit(A), looking.hit([*A[:32], 5, 5]), dropping.hit(A)] == [32, 16, 16]


def test_unknown_tiers_are_counted_and_change_nothing():
    cache = Cache()
    cache.take(stored([1], A[:16]), removed(1, medium="TAPE"), stored([2], B[:64], block_size=64, medium="cpu"))
    cache.take({"type": "FromTheFuture"}, stored([3], A[16:32], 1, new_field=1))
    assert (cache.hit(A), cache.hit(B), cache.counts.ignored, cache.counts.malformed) == (32, 0, 2, 0)


def test_a_window_of_smaller_blocks_is_placed_through_full_attention():
    cache = Cache()
    # Full attention names the ends 32, 64, 96 and 128. The window keeps 16 to 32, and 96 to 128.
    cache.take(stored([10, 1, 11, 4], A[:128], **WINDOW), stored([1, 2, 3, 4], A[:128], block_size=32, **FULL))
    assert [cache.hit(A[:length]) for length in (33, 128, 200)] == [32, 32, 128]


def test_a_group_that_shows_up_late_keeps_what_the_others_hold():
    cache = Cache(48, hash_unit_tokens=16)
    cache.take(stored([1], A[:16], **FULL))
    cache.take(stored([1], A[:16], **STATE))
    assert [group.block_tokens for group in cache.layout.groups] == [48, 48]
    assert cache.hit(A) == 16


@pytest.mark.parametrize("group", [WINDOW, {**FULL, "group_idx": 0}], ids=["window", "full"])
def test_a_first_store_of_one_small_block_is_not_taken_for_a_partial_entry_for_good(group):
    cache = Cache(32, hash_unit_tokens=16)
    cache.take(stored([9], B[:16], **group))
    cache.take(stored([1, 2, 3, 4], A[:64], **group), stored([2, 4], A[:64], block_size=32, **FULL))
    assert (cache.counts.malformed, cache.hit(A)) == (0, 64)


def test_a_partial_entry_that_fits_two_prompts_goes_to_the_one_that_has_run_or_to_neither():
    cache = Cache(48, hash_unit_tokens=16)
    cache.send(A[:90])
    cache.send(B[:90])
    partial = [stored([3], A[64:80], 2, **group) for group in (STATE, FULL)]
    cache.take(*(stored([1], A[:48], block_size=48, **group) for group in (STATE, FULL)), *partial)
    assert (cache.hit(A), cache.hit(B)) == (80, 0)
    cache.take(removed(3, group_idx=0), removed(3, group_idx=1))
    cache.take(*(stored([4], B[:48], block_size=48, **group) for group in (STATE, FULL)), *partial)
    assert (cache.hit(A), cache.hit(B)) == (48, 48)


def test_a_prefix_older_than_the_events_is_claimed_once_a_prompt_extends_it_and_until_its_end_is_evicted():
    cache = Cache()
    cache.take(stored([5], A[64:80], 4))
    assert not cache.held
    cache.send(A)
    cache.take(stored([6], A[80:96], 5))
    assert cache.hit(A) == 96
    cache.take(removed(6, 5))
    assert not cache.held


@pytest.mark.parametrize(
    ("event", "hit_after"),
    [
        (stored([9], B[:15]), 32),
        (stored([9, 10], B[:16]), 32),
        (stored([9], [-1] * 16), 32),
        (stored([9], B[:7], block_size=7), 32),
        (stored([9], [], block_size=0), 32),
        (stored("9", B[:16]), 32),
        (stored([9], B[:16], group_idx=1, kv_cache_spec_kind="sliding_window"), 32),
        (removed(None), 0),
        ({"type": "BlockRemoved"}, 0),
        ({"block_hashes": [1]}, 0),
        (7, 0),
    ],
)
def test_a_malformed_event_is_counted_and_voids_only_what_it_may_have_removed(event, hit_after):
    cache = Cache()
    cache.take(stored([1, 2], A[:32]))
    cache.take(event, stored([3], B[:16]))
    assert (cache.counts.malformed, cache.hit(A), cache.hit(B)) == (1, hit_after, 16)


def test_no_corruption_of_a_batch_raises_or_unbalances_the_claims():
    events = [
        stored([2], A[:96], block_size=48, **STATE),
        stored([1, 2], A[:96], block_size=48, extra_keys=[["salt"], None], **FULL),
        stored([4], A[112:128], 3, **FULL),
        stored([8, 2], A[:96], **{**WINDOW, "group_idx": 2}),
        removed(1, group_idx=1),
    ]
    rng, malformed = random.Random(0), 0
    for _ in range(200):
        cache = Cache(48, hash_unit_tokens=rng.choice([16, None]))
        cache.send(A)
        for _ in range(8):
            event = dict(rng.choice(events))
            event[rng.choice([*event])] = rng.choice([None, 0, 1, 2, 16, 96, -1, "mamba", [], [1], [[1]], A[:48]])
            payload = bytearray(msgspec.msgpack.encode([0.0, [event, *rng.sample(events, 3)]]))
            if rng.random() < 0.3:
                payload[rng.randrange(len(payload))] = rng.randrange(256)
            cache.take(payload=bytes(payload))
        cache.take({"type": "AllBlocksCleared"})
        assert not cache.held
        malformed += cache.counts.malformed
    assert malformed > 500
