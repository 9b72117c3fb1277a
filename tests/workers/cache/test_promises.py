"""The scheduler's promise to a runner that runs ahead, on plain integers."""

import random

import pytest

from tests.support.engines import Driver, make_core
from tests.workers.cache.integer_runner import IntegerRunner, continuation
from warmroute_index.layout import CacheGroup, GroupKind, Layout

WINDOWED = Layout((CacheGroup(GroupKind.FULL, 4), CacheGroup(GroupKind.SLIDING_WINDOW, 4, 6)), 4)


class AheadRunner(IntegerRunner):
    """Holds each step to the promise of the one before, and writes the promised slots at once, as a GPU does."""

    def __init__(self, layout):
        super().__init__(layout)
        self.promised = {}
        self.kept_promises = 0
        self.tables = {}

    def run(self, chunks):
        if any(chunk.sequence in self.promised for chunk in chunks):
            assert [(self.promised.get(c.sequence), c.tokens) for c in chunks] == [(c.start, 1) for c in chunks]
            self.kept_promises += 1
        for chunk in chunks:
            self._follow_tables(chunk.sequence)
        outputs = super().run(chunks)
        self.promised = {chunk.sequence: chunk.end for chunk in chunks if chunk.is_followed}
        for sequence, position in self.promised.items():
            for group, table in zip(self.layout.groups, sequence.block_tables, strict=True):
                self._set(table[position // group.block_tokens], position % group.block_tokens, "not yet known")
        return outputs

    def _follow_tables(self, sequence):
        """A copy that takes only the blocks from `unchanged_blocks` on must equal the tables."""
        unchanged, copies = sequence.unchanged_blocks, self.tables.get(sequence, [[]] * len(self.layout.groups))
        pairs = zip(copies, sequence.block_tables, strict=True)
        self.tables[sequence] = [copy[:unchanged] + table[unchanged:] for copy, table in pairs]
        sequence.unchanged_blocks = len(sequence.block_tables[0])
        for copy, table in zip(self.tables[sequence], sequence.block_tables, strict=True):
            assert all(block in ((), copied) for copied, block in zip(copy, table, strict=True))


def engine(layout=None, **settings):
    runner = AheadRunner(layout or Layout.full_attention(4))
    return Driver(make_core(runner, layout=runner.layout, runs_ahead=True, **settings)), runner


@pytest.mark.parametrize("layout", [None, WINDOWED], ids=["full", "windowed"])
def test_random_traffic_keeps_every_promise_and_gives_the_same_tokens(layout):
    kept_promises = preemptions = 0
    for seed in range(15):
        rng = random.Random(seed)
        driver, runner = engine(
            layout, blocks=rng.randint(12, 20) * (2 if layout else 1), step_tokens=rng.choice([3, 8, 64])
        )
        expected = {}
        for job_id in range(40):
            prompt = [300] * rng.randint(0, 12) + rng.choices([300, 301], k=rng.randint(1, 4))
            tokens, stops = continuation(prompt, rng.randint(1, 26)), rng.choice([(), (), (302,)])
            driver.submit(prompt, len(tokens), n=2, stop_token_ids=stops)
            end = next((at + 1 for at, token in enumerate(tokens) if token in stops), len(tokens))
            expected[job_id] = dict.fromkeys(range(2), tokens[:end])
            for _ in range(rng.randint(0, 12)):
                driver.step()
            if rng.random() < 0.2:
                driver.core.cancel(0, cancelled := rng.choice(list(expected)))
                del expected[cancelled]
        driver.finish()
        assert {job_id: driver.results[job_id].samples for job_id in expected} == expected
        kept_promises += runner.kept_promises
        preemptions += driver.core.scheduler.preemptions
    assert min(kept_promises / 100, preemptions) > 10


def test_an_arrival_waits_for_the_promised_step_and_no_longer():
    driver, runner = engine()
    driver.submit([5] * 3, 20)
    for _ in range(3):
        driver.step()
    driver.submit([6] * 9)
    for _ in range(2):
        driver.step()
    assert runner.steps == [[3], [1], [1], [1], [1, 9]]


def test_a_queue_that_cannot_move_does_not_stop_the_promises():
    driver, runner = engine(step_tokens=2)
    for token in (5, 6, 7):
        driver.submit([token], 60)
    for _ in range(50):
        driver.step()
    assert runner.kept_promises >= 40


@pytest.mark.parametrize("sampling", [{"frequency_penalty": 0.1}, {"repetition_penalty": 1.1}], ids=str)
def test_nothing_is_promised_while_a_draw_depends_on_the_token_before(sampling):
    driver, runner = engine()
    driver.submit([5] * 3, 9)
    driver.run([6] * 3, 9, **sampling)
    assert not runner.kept_promises
