"""Which windows, states and partial entries the engine keeps, on plain integers."""

import random

import pytest

from tests.support.engines import Driver, make_core
from tests.workers.cache.integer_runner import IntegerRunner, continuation
from warmroute_index.events import BlockStored
from warmroute_index.layout import CacheGroup, DraftMode, GroupKind, Layout
from warmroute_workers.cache.budget import Budget


def windowed(block=4, window=8, mode=DraftMode.NONE):
    groups = CacheGroup(GroupKind.FULL, block), CacheGroup(GroupKind.SLIDING_WINDOW, block, window)
    return Layout(groups, block, mode)


def recurrent(block=4, unit=None, mode=DraftMode.NONE, attention_block=None):
    groups = CacheGroup(GroupKind.FULL, attention_block or block), CacheGroup(GroupKind.RECURRENT, block)
    return Layout(groups, unit or block, mode)


def engine(layout, tokens=2048, **settings):
    runner = IntegerRunner(layout, random.Random(0))
    budget = Budget.for_tokens(layout, (1,) * len(layout.groups), tokens)
    return Driver(make_core(runner, layout=layout, budget=budget, context_tokens=8192, **settings))


def text(label, tokens):
    return [10 + label] * tokens


def stored_ends(driver, group):
    return sorted(e.end_tokens for e in driver.events if isinstance(e, BlockStored) and e.group == group)


@pytest.fixture(params=[windowed, recurrent, lambda mode: recurrent(16, 4, mode)], ids=["window", "state", "partial"])
def make_layout(request):
    return request.param


@pytest.fixture(params=DraftMode)
def driver(make_layout, request):
    return engine(make_layout(mode=request.param), draft_tokens=0 if request.param is DraftMode.NONE else 3)


def best_hit(driver, shared_tokens):
    """Every layout of the `driver` fixture hits in steps of 4."""
    mode = driver.core.cache.layout.draft_mode
    return (shared_tokens - (mode is DraftMode.LOOKAHEAD)) // 4 * 4 - 4 * (mode is DraftMode.DROP)


@pytest.mark.parametrize("tokens", [40, 41, 43])
def test_a_prompt_can_be_repeated_and_extended_after_a_long_answer(driver, tokens):
    driver.run(text(0, tokens), 50)
    assert driver.run(text(0, tokens) + text(1, 9)).cached_tokens == best_hit(driver, tokens)
    assert driver.run(text(0, tokens)).cached_tokens == min(best_hit(driver, tokens), (tokens - 1) // 4 * 4)


@pytest.mark.parametrize("max_tokens", [27, 28, 29, 30])
def test_the_next_turn_hits_the_answer(driver, max_tokens):
    turn = text(0, 21) + driver.run(text(0, 21), max_tokens).token_ids
    # The last token has no KV, but it is all that a lookahead hash needs of it.
    shared_tokens = len(turn) - (driver.core.cache.layout.draft_mode is not DraftMode.LOOKAHEAD)
    assert driver.run(turn + text(1, 9)).cached_tokens == best_hit(driver, shared_tokens)


def test_a_turn_that_rewrites_the_generation_prompt_hits_what_came_before(driver):
    driver.run(text(0, 37) + text(1, 13), 20, generation_prompt_at=37)
    assert driver.run(text(0, 37) + text(2, 30)).cached_tokens == best_hit(driver, 37)


@pytest.mark.parametrize("system_tokens", [10, 37, 48])
def test_a_shared_system_prompt_hits_by_its_third_use(driver, system_tokens):
    hits = [driver.run(text(0, system_tokens) + text(user, 40), 5).cached_tokens for user in (1, 2, 3)]
    assert hits == [0, 0, best_hit(driver, system_tokens)]


def test_prompts_that_arrive_together_compute_their_shared_prefix_once(driver):
    results = [driver.submit(text(0, 37) + text(user, 40), 5) for user in (1, 2, 3)]
    driver.finish()
    assert [result.cached_tokens for result in results] == [0, *[best_hit(driver, 37)] * 2]


@pytest.mark.parametrize("head_start_steps", [0, 1])
@pytest.mark.parametrize("mode", DraftMode)
def test_so_do_prompts_that_queue_behind_a_prefill_of_many_steps(make_layout, mode, head_start_steps):
    driver = engine(make_layout(mode=mode), step_tokens=16, draft_tokens=3)
    driver.submit(text(0, 70) + text(1, 60), 5)
    for _ in range(head_start_steps):
        driver.step()
    followers = {shared: driver.submit(text(0, shared) + text(2, 40), 5) for shared in (37, 70)}
    driver.finish()
    for shared, result in followers.items():
        assert result.cached_tokens == best_hit(driver, shared)
        assert result.token_ids == continuation(text(0, shared) + text(2, 40), 5)


def test_nothing_else_is_kept():
    windows, states = engine(windowed()), engine(recurrent())
    for driver in (windows, states):
        driver.run(text(0, 50), 40, generation_prompt_at=21)
    assert stored_ends(windows, 1) == [16, 20, 44, 48, 84, 88]
    assert stored_ends(states, 1) == [20, 48, 88]


@pytest.mark.parametrize(("mode", "hit"), [(DraftMode.NONE, 24), (DraftMode.DROP, 20), (DraftMode.LOOKAHEAD, 24)])
def test_the_drop_costs_one_block_once(mode, hit):
    driver = engine(windowed(mode=mode), draft_tokens=3)
    assert [driver.run(text(0, 26), 9).cached_tokens for _ in range(4)] == [0, hit, hit, hit]


@pytest.mark.parametrize("attention_block", [2, 8])
@pytest.mark.parametrize(("mode", "hit"), [(DraftMode.NONE, 22), (DraftMode.DROP, 20), (DraftMode.LOOKAHEAD, 22)])
def test_partial_hits_register_the_whole_tail(attention_block, mode, hit):
    driver = engine(recurrent(8, 2, mode, attention_block), draft_tokens=3)
    driver.run(text(0, 23), 1)
    assert (stored_ends(driver, 0)[-1], stored_ends(driver, 1)[-1]) == (22, hit)
    assert [driver.run(text(0, 23), 20).cached_tokens for _ in range(2)] == [hit, hit]


@pytest.mark.parametrize("tokens", [100, 1536, 1600, 3071])
def test_with_huge_blocks_a_prompt_loses_at_most_one_unit(tokens):
    driver = engine(recurrent(1536, 32), tokens=8 * 1536)
    driver.run(text(0, tokens), 3)
    for prompt in (text(0, tokens), text(0, tokens) + text(1, 500)):
        assert tokens - 32 <= driver.run(prompt).cached_tokens <= tokens


def test_a_partial_entry_follows_its_block_and_goes_with_it():
    driver = engine(recurrent(8, 2), tokens=64)
    answer = driver.run(text(0, 19), 8).token_ids
    # Its hit ends inside a block, so it works in a copy, which fills up to equal the original and is merged.
    assert driver.run(text(0, 19) + answer[:2], 6).cached_tokens == 18
    catalog = driver.core.cache.catalog
    assert len({catalog.pool.find((0, event.digests[-1])) for event in driver.events if event.group == 0}) == 4
    for label in (1, 2):
        driver.run(text(label, 63))
    result = driver.run(text(0, 19) + answer[:2], 6)
    assert (result.cached_tokens, result.token_ids) == (0, answer[2:])


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("layout", [windowed(), recurrent(), windowed(mode=DraftMode.DROP)])
def test_pinned_windows_and_states_stay_flat_as_a_sequence_grows(layout, prefix_caching):
    driver = engine(layout, step_tokens=16, prefix_caching=prefix_caching)
    result, pinned = driver.submit(text(0, 200), 200), []
    while driver.step().loads:
        (sequence,) = driver.core.scheduler._running
        pinned.append(driver.core.cache.pool.pinned_pages - len(sequence.block_tables[0]))
    assert max(pinned) <= 4
    assert result.token_ids == continuation(text(0, 200), 200)


def test_the_window_of_a_resume_position_is_as_recent_as_its_full_attention():
    driver = engine(windowed(), tokens=96)
    driver.submit(text(0, 21), 60)  # The prompt's window is let go early in this answer.
    for label in range(1, 9):
        for _ in range(7):
            driver.step()
        driver.submit(text(label, 5))
    driver.finish()
    driver.run(text(9, 30))
    assert driver.run(text(0, 21)).cached_tokens == 20


def test_a_window_without_full_attention_offers_every_block():
    driver = engine(Layout((CacheGroup(GroupKind.SLIDING_WINDOW, 4, 8),), 4))
    assert [driver.run(text(0, 37) + text(user, 40)).cached_tokens for user in (1, 2)] == [0, 36]
