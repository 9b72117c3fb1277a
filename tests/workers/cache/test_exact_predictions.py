"""Random layouts, traffic and evictions, from the block manager through the publisher and Redis to placement."""

import random
from collections import Counter

from msgspec.structs import replace

from tests.index.blocks import member
from tests.index.oracle import brute_force_hit, random_layout
from tests.support.engines import Driver, make_core
from tests.workers.cache.integer_runner import IntegerRunner, continuation
from warmroute_index.events import BlockRemoved, BlockStored
from warmroute_index.hashing import packed_encoding
from warmroute_index.layout import GroupKind
from warmroute_index.members import ChainKind
from warmroute_index.publisher import Publisher
from warmroute_index.store import IndexStore
from warmroute_index.tiers import Tier, TierSpace
from warmroute_proto.link.jobs import Gauges, Load, Report, Sampling
from warmroute_proto.token_ids import pack_ids
from warmroute_router.dispatch.lookup import look_up
from warmroute_router.dispatch.prompt_keys import PromptHasher
from warmroute_router.placement.placer import Placer
from warmroute_router.placement.policies import POLICIES
from warmroute_router.placement.tickets import Ticket
from warmroute_router.request import Prompt
from warmroute_workers.cache.budget import Budget
from warmroute_workers.cache.sequence import Sequence

LAYOUTS = 60


class RandomWorker:
    def __init__(self, rng, layout, longest_tokens):
        self.rng, self.layout, self.longest_tokens = rng, layout, longest_tokens
        block_pages = tuple(rng.randint(1, 3) for _ in layout.groups)
        budget = Budget.for_tokens(layout, block_pages, longest_tokens * rng.choice([1, 1, 5]) + 36)
        settings = {"step_tokens": rng.choice([7, 16, 200]), "draft_tokens": rng.choice([0, 3])}
        self.driver = Driver(make_core(IntegerRunner(layout, rng), layout=layout, budget=budget, **settings))
        self.texts = [[300] * longest_tokens]
        self.expected = {}
        self.entries = set()

    def variation(self):
        """A repeat, a part or an extension of an earlier prompt or answer."""
        rng, text = self.rng, self.rng.choice(self.texts[-8:])
        shared = text if rng.random() < 0.6 else text[: rng.randint(1, len(text))]
        return (shared + rng.choices([300, 301], k=rng.choice([0, 0, 1, 2, 9])))[: self.longest_tokens]

    def churn(self):
        """Returns the cache's events."""
        rng, driver = self.rng, self.driver
        for _ in range(rng.randint(1, 4)):
            prompt, max_tokens, n = self.variation(), rng.randint(1, 12), rng.choice([1, 1, 2])
            self.expected[len(driver.results)] = dict.fromkeys(range(n), continuation(prompt, max_tokens))
            self.texts += [prompt, prompt + continuation(prompt, max_tokens)]
            driver.submit(prompt, max_tokens, n=n, generation_prompt_at=rng.randint(0, len(prompt)))
        for _ in range(rng.randint(1, 25)):
            driver.step()
        if rng.random() < 0.2:
            driver.core.cancel(0, cancelled := rng.choice(list(self.expected)))
            del self.expected[cancelled]
        pool = driver.core.cache.pool
        for block in rng.sample(list(pool._idle), min(len(pool._idle), rng.choice([0, 0, 1, 3]))):
            pool.evict(block)
        events, driver.events = driver.events + driver.core.cache.take_events(), []
        for event in events:
            entry = event.group, event.digests[-1] if isinstance(event, BlockStored) else event.digest
            assert (entry not in self.entries) == isinstance(event, BlockStored)
            self.entries ^= {entry}
        return events

    def hits(self, token_ids, score_from, in_tiers=frozenset()):
        """The engine's hit, the oracle's, and the least of the groups' own best. Only the first is without tiers."""
        sequence = Sequence(token_ids, len(token_ids), packed_encoding(), Sampling(1), score_from=score_from)
        hit, layout, tokens = self.driver.core.cache.hit_tokens(sequence), self.layout, sequence.hit_rule_tokens
        ends = {digest: (at + 1) * layout.hash_unit_tokens for at, digest in enumerate(sequence.digests)}
        hashed_tokens, groups = tokens - layout.lookahead_tokens, range(len(layout.groups))
        entries = self.entries | in_tiers
        held = [{e for d, e in ends.items() if (g, d) in entries and e <= hashed_tokens} for g in groups]
        own_best = [brute_force_hit(layout, held, tokens, [group]) for group in groups]
        return hit, brute_force_hit(layout, held, tokens), min(own_best)

    def finish(self):
        self.driver.finish()
        assert {job_id: self.driver.results[job_id].samples for job_id in self.expected} == self.expected


async def predict(store, publisher, layout, prompts, tiers=()):
    placement = Placer(POLICIES["warm"])
    placement.add_worker(member("w", layout=layout, tiers=tiers), Report(publisher.worker_id, Load(), Gauges()))
    matches = await look_up(store, prompts, [PromptHasher().hash(prompt, [ChainKind(layout)]) for prompt in prompts])
    tickets = [Ticket(*pair) for pair in zip(prompts, matches, strict=True)]
    return [placement.preview([ticket], 0)[ticket][0][0].predicted_tokens for ticket in tickets]


async def test_the_prediction_equals_the_engines_hit_and_the_oracles(redis_server):
    seen, store = Counter(), IndexStore(redis_server.url, "test")
    for seed in range(LAYOUTS):
        rng = random.Random(seed)
        layout = random_layout(rng)
        # Most models have full attention, and no engine of ours runs recurrent layers alone.
        wanted = {GroupKind.FULL} if seed % 4 else {GroupKind.FULL, GroupKind.SLIDING_WINDOW}
        while wanted.isdisjoint(group.kind for group in layout.groups):
            layout = random_layout(rng)
        # Some prompts span several stretches of markers.
        worker = RandomWorker(rng, layout, longest_tokens=300 if seed % 15 == 0 else 48)
        publisher = Publisher(store, member("w", layout=layout))
        await publisher.start()
        for _ in range(8):
            publisher.record(worker.churn())
            await publisher.settled()
            probes = [(ids := worker.variation(), rng.choice([None, None, rng.randint(1, len(ids))])) for _ in range(8)]
            prompts = [Prompt(pack_ids(ids), Sampling(1), score_from=score_from) for ids, score_from in probes]
            for probe, predicted in zip(probes, await predict(store, publisher, layout, prompts), strict=True):
                hit, oracle, least_of_groups = worker.hits(*probe)
                assert predicted == hit == oracle, (seed, layout)
                seen.update(
                    hit=hit > 0,
                    inside_a_block=hit % layout.scheduler_block_tokens > 0,
                    past_a_stretch=hit > 64 * layout.hash_unit_tokens,
                    without_full_attention=hit > 0 and all(g.kind is not GroupKind.FULL for g in layout.groups),
                    minimum_is_wrong=least_of_groups != hit,
                )
        worker.finish()
        seen["preemptions"] += worker.driver.core.scheduler.preemptions

        pool = worker.driver.core.cache.pool
        for block in list(pool._idle):
            pool.evict(block)
        publisher.record(worker.driver.events + worker.driver.core.cache.take_events())
        await publisher.settled()
        assert (pool.used_pages, redis_server.client.hkeys(store.keys[0])) == (0, [b"epoch"])
        await publisher.stop()
    await store.close()
    assert min(seen.values()) >= 5, seen


async def test_the_prediction_is_the_oracles_hit_of_all_tiers_together(redis_server):
    """Each entry that the device stores may be copied to the other tiers, which drop entries as they like."""
    seen, store = Counter(), IndexStore(redis_server.url, "test")
    tiers = (TierSpace(Tier.HOST), TierSpace(Tier.DISK))
    for seed in range(LAYOUTS // 2):
        rng = random.Random(seed)
        while (layout := random_layout(rng)).chain_group is None:
            pass
        worker = RandomWorker(rng, layout, longest_tokens=48)
        publisher = Publisher(store, member("w", layout=layout, tiers=tiers))
        await publisher.start()
        copies = {}
        for _ in range(8):
            events = worker.churn()
            for entry in [event for event in events if isinstance(event, BlockStored)]:
                name = entry.digests[-1], entry.group, rng.choice([Tier.HOST, Tier.DISK])
                if name not in copies:
                    copies[name] = None
                    events.append(replace(entry, tier=name[2]))
            for name in rng.sample(list(copies), len(copies) // 20):
                del copies[name]
                events.append(BlockRemoved(*name))
            publisher.record(events)
            await publisher.settled()
            probes = [worker.variation() for _ in range(8)]
            prompts = [Prompt(pack_ids(ids), Sampling(1)) for ids in probes]
            for ids, predicted in zip(probes, await predict(store, publisher, layout, prompts, tiers), strict=True):
                on_device, in_all, _ = worker.hits(ids, None, {(group, digest) for digest, group, _ in copies})
                assert predicted == in_all, (seed, layout)
                if in_all > on_device:
                    seen[layout.draft_mode, layout.is_plain] += 1
        await publisher.stop()
    await store.close()
    assert len(seen) >= 5, seen
