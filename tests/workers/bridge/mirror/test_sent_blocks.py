import random

import pytest

from warmroute_index.events import BlockRemoved, BlockStored
from warmroute_index.layout import CacheGroup, GroupKind, Layout
from warmroute_proto.token_ids import pack_ids
from warmroute_workers.bridge.mirror.digests import Digests
from warmroute_workers.bridge.mirror.recent_prompts import SentPrompt
from warmroute_workers.bridge.mirror.sent_blocks import SentBlocks


def layout(unit_tokens):
    return Layout((CacheGroup(GroupKind.FULL, 2),), unit_tokens)


@pytest.mark.parametrize("unit_tokens", [1, 2])
def test_it_holds_and_evicts_as_a_plain_lru_cache_that_drops_tails_first(unit_tokens):
    rng, capacity, stride = random.Random(0), 20, 2 // unit_tokens
    sent = SentBlocks(layout(unit_tokens), 2 * capacity)
    prompts, oldest_first = [[]], []
    for _ in range(2000):
        earlier = rng.choice(prompts[-6:])
        prompts.append(earlier[: rng.randint(0, 60)] + rng.choices([0, 1], k=rng.randint(0, 12)))
        digests = SentPrompt(pack_ids(prompts[-1])).digests(sent.layout)
        used = digests[stride - 1 :: stride][:capacity]
        new = [digest for digest in used if digest not in oldest_first]
        oldest_first = [digest for digest in oldest_first if digest not in used] + used[::-1]
        events = sent.add(digests)
        assert [event.digests[-1] for event in events if isinstance(event, BlockStored)] == new
        assert [event.digest for event in events if not isinstance(event, BlockStored)] == oldest_first[:-capacity]
        del oldest_first[:-capacity]
    assert [event.digest for event in sent.clear()] == oldest_first
    assert sent.used_tokens == 0


def test_groups_with_blocks_of_different_sizes_come_and_go_together():
    groups = CacheGroup(GroupKind.FULL, 2), CacheGroup(GroupKind.RECURRENT, 4)
    sent = SentBlocks(Layout(groups, 2), 8)
    stores = sent.add(SentPrompt(pack_ids(range(11))).digests(sent.layout))
    assert [(store.group, store.end_tokens) for store in stores] == [(0, 2), (0, 4), (1, 4), (0, 6), (0, 8), (1, 8)]
    assert sent.clear() == [BlockRemoved(store.digests[-1], store.group) for store in stores[3:] + stores[:3]]


def test_a_later_turn_reads_few_of_the_digests_before_it(monkeypatch):
    sent, reads = SentBlocks(layout(2), 10_000), []
    sent.add(SentPrompt(pack_ids(range(4000))).digests(sent.layout))
    read = Digests.__getitem__
    monkeypatch.setattr(Digests, "__getitem__", lambda digests, at: reads.append(at) or read(digests, at))
    assert len(sent.add(SentPrompt(pack_ids(range(4002))).digests(sent.layout))) == 1
    assert len(reads) < 20
