"""Streams of SGLang 1.0.1's real cache and publisher, played back over ZeroMQ through a mirror, Redis and a router."""

import base64
import json
import lzma
import random
from collections import Counter
from itertools import pairwise
from pathlib import Path

import msgspec
import pytest

from tests.support.models import write_description
from tests.support.other_servers import ScriptedSglang
from tests.support.vllm import add_bridge, until_current
from warmroute_index.events import BlockStored
from warmroute_index.hashing import chain, packed_encoding
from warmroute_index.hit_rule import hit_tokens
from warmroute_index.tiers import Tier
from warmroute_proto.token_ids import pack_ids
from warmroute_router.intake import prompts as intake
from warmroute_servers.backend import CacheSettings
from warmroute_servers.sglang.events import EventReader
from warmroute_workers.bridge.mirror.recent_prompts import RecentPrompts, SentPrompt
from warmroute_workers.bridge.mirror.translation import EventCounts, Translator

STREAMS = json.loads(lzma.decompress(Path(__file__).with_name("events-1.0.1.json.xz").read_bytes()))["scenarios"]


@pytest.mark.parametrize("way", ["whole", "lossy", "late"])
@pytest.mark.parametrize("stream", STREAMS, ids=lambda stream: stream["name"])
async def test_each_recorded_count_is_predicted_to_the_block(cluster, tmp_path, monkeypatch, stream, way):
    monkeypatch.setattr(intake, "cache_key", lambda _tenant, salt: salt)  # The recording has raw salts.
    cluster.model = write_description(tmp_path, vocab_size=49152)
    server = await ScriptedSglang(stream["page_size"]).start()
    await add_bridge(cluster, "w", server)
    await server.until_subscribed()
    router = await cluster.add_router()
    predicted, recorded = {}, {}
    for step in stream["steps"]:
        if step["kind"] == "events":
            number = server.next_number
            copies = {"whole": (1,), "lossy": (0, 2, 0, 0, 3, 1), "late": (0, 1)}[way]
            await server.publish(base64.b64decode(step["frames"][-1]), copies=copies[number % len(copies)])
            if way == "late" and number % 2:
                await server.send(server.buffer[-2])
        elif step["kind"] == "request" and not step["extra_key"]:
            await until_current(cluster)
            explanation = await router.client.explain([step["prompt"]], cache_salt=step["cache_salt"] or "")
            predicted[step["label"]] = explanation.prompts[0].workers[0].predicted_cached_tokens
            recorded[step["label"]] = step["cached_tokens"] // 16 * 16
    assert predicted == recorded
    assert max(recorded.values()) == 32
    assert router.workers["w"].vllm.malformed_events == 0


class Tree:
    """SGLang's rule, as the recordings show it, beside a mirror of its events."""

    def __init__(self, page, pairs):
        self.page, self.pairs, self.block = page, pairs, -(-16 // page) * page
        self.pages, self.claims, self.recent = {}, Counter(), RecentPrompts()
        settings = CacheSettings(self.block, tiers=frozenset([Tier.HOST]), page_tokens=page)
        self.counts = EventCounts()
        self.translator = Translator(settings._replace(looks_ahead_by_pairs=True), self.recent, self.counts)

    def keys(self, token_ids, salt):
        ends = range(self.page, len(token_ids) - self.pairs + 1, self.page)
        return [(salt, *token_ids[: end + self.pairs]) for end in ends]

    def hit(self, token_ids, salt):
        held = [any((medium, key) in self.pages for medium in MEDIA) for key in self.keys(token_ids[:-1], salt)]
        return [*held, False].index(False) * self.page

    def store(self, token_ids, salt, medium="GPU", *, is_heard=True):
        keys = self.keys(token_ids, salt)
        old = sum((medium, key) in self.pages for key in keys)
        self.pages |= {(medium, key): keys[at - 1] if at else None for at, key in enumerate(keys)}
        units = [*pairwise(token_ids)] if self.pairs else token_ids
        if old < len(keys) and is_heard:
            names = {
                "block_hashes": [*map(hash, keys[old:])],
                "parent_block_hash": hash(keys[old - 1]) if old else None,
            }
            tokens = {"token_ids": units[old * self.page : len(keys) * self.page], "block_size": self.page}
            self.tell({"type": "BlockStored", **names, **tokens, "medium": medium, "cache_salt": salt or None})

    def evict(self, draw, medium):
        parents = {parent for (where, _), parent in self.pages.items() if where == medium}
        if leaves := [key for where, key in self.pages if where == medium and key not in parents]:
            leaf = draw.choice(leaves)
            del self.pages[medium, leaf]
            self.tell({"type": "BlockRemoved", "block_hashes": [hash(leaf)], "medium": medium})

    def tell(self, event):
        for change in self.translator.translate(EventReader().decode_batch(msgspec.msgpack.encode([0.0, [event]]))):
            is_store = isinstance(change, BlockStored)
            self.claims[change.digests[-1] if is_store else change.digest] += 1 if is_store else -1
        assert not -self.claims

    def predict(self, token_ids, salt):
        layout = self.translator.layout
        digests = chain(pack_ids(token_ids), packed_encoding(cache_key=salt), self.block, layout.lookahead_tokens)
        return hit_tokens(layout, len(token_ids), lambda _, end: self.claims[digests[end // self.block - 1]] > 0)


MEDIA = ("GPU", "CPU_PINNED")


@pytest.mark.parametrize("pairs", [False, True], ids=["plain", "eagle"])
@pytest.mark.parametrize("page", [1, 2, 3, 4, 5, 7, 8, 12, 15, 16, 17, 24, 32, 64, 128])
def test_any_page_size_is_predicted_to_the_block_with_salts_and_host_memory(page, pairs):
    draw, tree = random.Random(page), Tree(page, pairs)
    prompts, hits = [[]], 0
    for _ in range(120):
        start = draw.choice(prompts[-8:])
        more = draw.choice([0, 1, tree.block + 1, draw.randrange(3 * tree.block)])
        token_ids = start[: draw.choice([len(start), draw.randrange(len(start) + 1)])] + draw.choices([5, 6, 7], k=more)
        token_ids, salt = token_ids[: 6 * tree.block + 1] or [5], draw.choice(["", "", "tenant"])
        hit = tree.hit(token_ids, salt)
        assert tree.predict(token_ids, salt) == hit // tree.block * tree.block
        hits += hit >= tree.block
        prompts.append(token_ids)
        for medium in MEDIA[: draw.choice([1, 2])]:
            tree.store(token_ids, salt, medium)
        for _ in range(draw.randrange(tree.block // page * 2)):
            tree.evict(draw, draw.choice(MEDIA))
    assert hits > 20
    assert tree.counts.malformed == 0


@pytest.mark.parametrize("shared", [7, 32, 41])
def test_a_prefix_that_is_older_than_the_events_is_learnt_from_the_next_prompt(shared):
    tree, system = Tree(1, pairs=False), list(range(100, 100 + shared))
    tree.store(system, "tenant", is_heard=False)
    for task in (range(200, 250), range(300, 350)):
        token_ids = [*system, *task]
        with tree.recent.running(SentPrompt(pack_ids(token_ids), cache_key="tenant")):
            tree.store(token_ids, "tenant")
        assert tree.predict([*token_ids, 5], "tenant") == len(token_ids) // 16 * 16
    while tree.pages:
        tree.evict(random.Random(0), "GPU")
    assert not +tree.claims
