"""Loads from host memory, a slow store and a peer, on a runner that fails on reading the KV of another prefix."""

import random
from collections import Counter, deque

from tests.index.oracle import brute_force_hit, random_layout
from tests.support.cluster import prompt
from tests.support.engines import Driver, fail_next_step, make_core
from tests.workers.cache.integer_runner import IntegerRunner, continuation
from warmroute_index.events import BlockStored
from warmroute_index.hashing import chain, packed_encoding
from warmroute_index.layout import GroupKind, Layout
from warmroute_index.tiers import Tier
from warmroute_proto.link.jobs import Pull
from warmroute_proto.token_ids import pack_ids
from warmroute_workers.cache.budget import Budget
from warmroute_workers.cache.loader import Loader
from warmroute_workers.cache.stores import HostStore
from warmroute_workers.cache.tiers import Tiers

LAYOUTS = 40
PLAIN = Layout.full_attention(16)


class Line:
    """Transfers that move only when the test says so."""

    def __init__(self):
        self.open = deque()
        self.asked_entries = 0

    def add(self, transfer, payloads):
        self.open.append((transfer, deque(payloads)))
        self.asked_entries += len(payloads)

    def move(self, entries=10**6):
        for _ in range(len(self.open)):
            transfer, payloads = self.open.popleft()
            transfer.deliver([payloads.popleft() for _ in range(min(entries, len(payloads)))], is_last=not payloads)
            if payloads:
                self.open.append((transfer, payloads))

    def cut(self):
        while self.open:
            self.open.pop()[0].deliver([], is_last=True)


class SlowStore(HostStore):
    tier = Tier.DISK

    def __init__(self, line, *sizes):
        super().__init__(*sizes)
        self._line = line

    def read(self, names, transfer):
        self._line.add(transfer, [self.payloads[name] for name in names])


class Engine(Driver):
    """The sizes of its stores are in pages."""

    def __init__(self, layout=PLAIN, budget=None, *, host=0, disk=0, landing_tokens=4096, rng=None, **settings):
        self.line = Line()
        self.layout = layout
        self.entries = set()
        runner = IntegerRunner(layout, rng)

        def make_loader(cache):
            sizes = tuple(pages * runner.page_bytes for pages in cache.block_pages)
            host_store = HostStore(host * runner.page_bytes, sizes) if host else None
            disk_store = SlowStore(self.line, disk * runner.page_bytes, sizes) if disk else None
            return Loader(cache, Tiers(cache, runner, host_store, disk_store), landing_tokens)

        budget = budget or Budget(32, (1,))
        super().__init__(make_core(runner, layout=layout, budget=budget, make_loader=make_loader, **settings))
        self.core.loader.peers = self

    def pull(self, peer, entries, transfer):
        """A test gives the peer itself in place of its address."""
        peer.core.loader.tiers.export(entries, lambda payloads: self.line.add(transfer, payloads))
        peer.line.move()

    def settle(self):
        while not self.core.is_idle:
            self.line.move()
            self.step()
        self.finish()

    def ask(self, token_ids, **options):
        result = self.submit(token_ids, 2, **options)
        self.settle()
        assert result.token_ids == continuation(token_ids, 2)
        return result.cached_tokens, result.loaded_tokens

    def evict_all(self):
        pool = self.core.cache.pool
        for block in list(pool._idle):
            pool.evict(block)

    def announced_hit(self, token_ids, *others):
        """By the oracle, from the events of this engine and of others."""
        held = {(group, digest) for engine in (self, *others) for _, group, digest in engine.announced()}
        layout = self.layout
        digests = chain(pack_ids(token_ids), packed_encoding(), layout.hash_unit_tokens, layout.lookahead_tokens)
        ends = {digest: (at + 1) * layout.hash_unit_tokens for at, digest in enumerate(digests)}
        by_group = [{end for d, end in ends.items() if (group, d) in held} for group in range(len(layout.groups))]
        return brute_force_hit(layout, by_group, len(token_ids))

    def announced(self):
        for event in self.events + self.core.take_progress().events:
            is_store = isinstance(event, BlockStored)
            entry = event.tier, event.group, event.digests[-1] if is_store else event.digest
            assert (entry not in self.entries) == is_store
            self.entries ^= {entry}
        self.events = []
        return self.entries


def random_engine(rng, layout, block_pages):
    budget = Budget.for_tokens(layout, block_pages, 48 * rng.choice([1, 1, 2]) + 36)
    host, disk = (rng.choice([0, 1, 1, 4]) * budget.total_pages // 2 for _ in range(2))
    settings = {"step_tokens": rng.choice([7, 200]), "draft_tokens": rng.choice([0, 3])}
    return Engine(layout, budget, host=host, disk=disk, landing_tokens=rng.choice([1, 999]), rng=rng, **settings)


def test_on_any_layout_the_hit_is_that_of_all_tiers_together_and_faults_cost_only_time():
    seen = Counter()
    for seed in range(LAYOUTS):
        rng = random.Random(seed)
        layout = random_layout(rng)
        # No engine of ours runs recurrent layers alone, and few random layouts let a hit end inside a block.
        while all(g.kind is GroupKind.RECURRENT for g in layout.groups) or not (seed % 4 or layout.partial_hits):
            layout = random_layout(rng)
        block_pages = tuple(rng.randint(1, 3) for _ in layout.groups)
        engines = [random_engine(rng, layout, block_pages) for _ in range(2)]
        texts = [[300 + number] * 30 for number in range(3)]

        def variation(rng=rng, texts=texts):
            text = rng.choice(texts[-12:])
            shared = text if rng.random() < 0.6 else text[: rng.randint(1, len(text))]
            texts.append((shared + rng.choices([300, 301], k=rng.choice([0, 1, 9, 20])))[:48])
            return texts[-1]

        for _ in range(6):
            engine, peer = rng.sample(engines, 2)
            jobs = []
            for _ in range(rng.randint(1, 6)):
                token_ids = variation()
                pull = rng.choice([None, Pull(peer, peer.announced_hit(token_ids)), Pull(peer, rng.randint(0, 99))])
                jobs.append((token_ids, engine.submit(token_ids, 8, n=rng.choice([1, 2]), pull=pull)))
                for _ in range(rng.randint(0, 3)):
                    engine.step()
                    seen["cut"] += bool(engine.line.open)
                    rng.choice([engine.line.cut, lambda e=engine: e.line.move(1), lambda: None])()
                if rng.random() < 0.15:
                    engine.core.cancel(0, len(engine.results) - 1)
                    jobs.pop()
            engine.settle()
            for token_ids, result in jobs:
                assert all(sample == continuation(token_ids, 8) for sample in result.samples.values()), seed
                assert result.ended

            for source in ("own", "peer"):
                if rng.random() < 0.5:
                    engine.evict_all()
                token_ids = variation()
                predicted = engine.announced_hit(token_ids)
                offered = peer.announced_hit(token_ids) if source == "peer" else 0
                both = engine.announced_hit(token_ids, peer)
                cached, loaded = engine.ask(token_ids, pull=Pull(peer, offered) if offered else None)
                assert max(predicted, offered) <= cached <= (both if offered > predicted else predicted), (seed, layout)
                kinds = [group.kind.value for group in layout.groups]
                inside = ["inside a block"] * bool(cached % layout.scheduler_block_tokens)
                for feature in (*kinds, *inside, layout.draft_mode.value) if loaded else ():
                    seen[source if offered > predicted else "own", feature] += 1
            assert all(store.used_bytes <= store.capacity_bytes for store in engine.core.loader.tiers.stores)
    assert len(seen) == 15
    assert min(seen.values()) >= 5, seen


def test_the_device_and_host_memory_add_up_and_a_cache_with_room_copies_nothing():
    engine = Engine(host=32)
    engine.ask(prompt(0, 16 * 30 + 1))
    assert engine.core.loader.tiers.host.used_bytes == 0

    for label in (1, 2, 3):
        engine.ask(prompt(label, 16 * 10 + 1))
    assert engine.ask(prompt(0, 16 * 30 + 1)) == (480, 464)


def test_a_store_that_overflows_keeps_the_start_of_a_prefix():
    for store in ("host", "disk"):
        engine = Engine(**{store: 12})
        engine.ask(prompt(0, 16 * 20 + 1))
        engine.evict_all()
        assert engine.ask(prompt(0, 16 * 20 + 1)) == (192, 192)


def test_others_pass_a_sequence_that_loads_and_those_with_its_prefix_wait_for_the_one_load():
    engine = Engine(disk=64)
    engine.ask(prompt(0, 161))
    engine.evict_all()
    loading = engine.submit(prompt(0, 161), n=3)
    follower = engine.submit(prompt(0, 100) + prompt(1, 5))
    other = engine.submit(prompt(2, 40), 5)
    for _ in range(6):
        engine.step()
    assert (other.ended, loading.counts, follower.counts) == (True, [], [])
    assert engine.core.awaits_loads

    engine.line.move(6)
    assert not engine.core.awaits_loads
    engine.step()
    assert (follower.cached_tokens, follower.loaded_tokens, loading.counts) == (96, 0, [])
    engine.settle()
    assert (loading.cached_tokens, loading.loaded_tokens, engine.line.asked_entries) == (160, 160, 10)


def test_later_prompts_cannot_take_the_room_of_one_that_loads():
    engine = Engine(disk=64)
    engine.ask(prompt(0, 33))
    engine.evict_all()
    loading = engine.submit(prompt(0, 16 * 24))
    later = engine.submit(prompt(1, 16 * 12), 100)
    engine.step()
    engine.line.move()
    engine.step()
    assert (loading.cached_tokens, later.counts) == (32, [])


def test_a_long_load_from_host_memory_lets_running_sequences_step():
    engine = Engine(host=64, landing_tokens=32)
    engine.ask(prompt(0, 161))
    engine.evict_all()
    running = engine.submit(prompt(1, 5), 50)
    loading = engine.submit(prompt(0, 161))
    while not loading.ended:
        engine.step()
    assert len(running.token_ids) >= 5


def test_a_pull_asks_only_for_what_no_tier_here_has_and_keeps_what_came_before_it_broke():
    peer, engine = Engine(), Engine(host=64)
    peer.ask(prompt(0, 161))
    engine.ask(prompt(0, 49))
    engine.evict_all()
    result = engine.submit(prompt(0, 161), 3, pull=Pull(peer, 160))
    engine.step()
    engine.line.move(4)
    engine.line.cut()
    engine.settle()
    assert (engine.line.asked_entries, result.cached_tokens, result.loaded_tokens) == (7, 112, 112)
    assert result.token_ids == continuation(prompt(0, 161), 3)
    totals = {gauges.source: gauges.loaded_tokens for gauges in engine.step().gauges.tiers}
    assert totals == {"host": 48, "peer": 64}


def test_a_salt_hits_its_own_blocks_only():
    engine = Engine(host=64)
    engine.ask(prompt(0, 65), cache_key="a")
    engine.evict_all()
    assert [engine.ask(prompt(0, 65), cache_key=key) for key in ("", "b", "a")] == [(0, 0), (0, 0), (64, 64)]


def test_a_step_that_fails_while_loads_hold_the_whole_cache_loses_only_its_own_jobs():
    engine = Engine(disk=64)
    engine.ask(prompt(0, 16 * 30 + 1))
    engine.evict_all()
    loading = engine.submit(prompt(0, 16 * 30 + 1))
    failing = engine.submit(prompt(1, 5))
    fail_next_step(engine.core)
    engine.settle()
    assert failing.error
    assert loading.cached_tokens == 480
