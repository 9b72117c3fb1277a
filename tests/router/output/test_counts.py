"""Cached tokens and their prediction, through a live cluster of simulated workers."""

import asyncio
import itertools
import random
from dataclasses import replace

import pytest
from msgspec import structs

from tests.support.cluster import GREEDY, call, prompt
from tests.support.models import toy_tokenizer
from tests.support.waiting import until
from warmroute_index.store import IndexStore
from warmroute_proto.link.jobs import Count

BOTH_WAYS = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


def counts(usage):
    return [(prompt.cached_tokens, prompt.predicted_cached_tokens) for prompt in usage.prompts]


async def count(client, prompts, **options):
    return counts((await client.generate(prompts, **{"max_tokens": 1, **GREEDY, **options})).usage)


async def test_a_shared_system_prompt_and_a_repeat(cluster):
    client = await cluster.start(2)
    system = list(range(1000))
    a, b = system + [7] * 200, system + [9] * 200
    assert [await count(client, ids) for ids in (a, b, a)] == [[(0, 0)], [(992, 992)], [(1184, 1184)]]


async def test_two_prompts_on_two_workers_give_the_sum_however_they_are_sent(cluster):
    client = await cluster.start(2)
    texts = {176: "a" * 180, 256: "b" * 260}
    for text in texts.values():
        await count(client, text)
    outputs = set()
    for order, streamed, n, as_ids in itertools.product([(176, 256), (256, 176)], [False, True], [1, 2], [False, True]):
        prompts = [toy_tokenizer().encode(texts[hit]).ids if as_ids else texts[hit] for hit in order]
        choices, usage = await call(client, prompts, streamed=streamed, n=n, max_tokens=5, seed=3, ignore_eos=True)
        assert (usage.cached_tokens, usage.prompt_tokens, usage.completion_tokens) == (432, 440, 10 * n)
        assert usage.total_tokens == 440 + 10 * n
        assert counts(usage) == [(hit, hit) for hit in order]
        assert usage.prompts[0].worker != usage.prompts[1].worker
        outputs |= {(order[index // n], index % n, tuple(ids), text) for index, (ids, text, _) in enumerate(choices)}
    assert len(outputs) == 4, "a sample's tokens depend on nothing but its prompt, its number and the seed"


@BOTH_WAYS
@pytest.mark.parametrize(("prefix_caching", "cached_tokens"), [(True, 80), (False, 0)])
async def test_prompts_of_42_and_52_tokens(cluster, streamed, prefix_caching, cached_tokens):
    client = await cluster.start(2, prefix_caching=prefix_caching)
    for expected in (0, cached_tokens):
        _, usage = await call(client, [prompt(0, 42), prompt(1, 52)], streamed=streamed, max_tokens=8, **GREEDY)
        assert (usage.prompt_tokens, usage.cached_tokens) == (94, expected)
        assert sum(p.predicted_cached_tokens for p in usage.prompts) == expected


@BOTH_WAYS
async def test_an_unknown_count_leaves_the_total_out_although_numbers_follow(cluster, streamed):
    def unknown_then_numbers(core):
        take_progress = core.take_progress

        def rewritten():
            progress = take_progress()
            outgoing = [
                item._replace(update=structs.replace(item.update, count=Count(None if item.update.count else 256)))
                for item in progress.outgoing
            ]
            return replace(progress, outgoing=outgoing)

        core.take_progress = rewritten

    await cluster.add_worker("vague", adjust=unknown_then_numbers)
    client = await cluster.start(1)
    _, usage = await call(client, [prompt(0, 180), prompt(1, 260)], streamed=streamed, max_tokens=5, **GREEDY)
    assert usage.cached_tokens is None
    assert {p.worker: p.cached_tokens for p in usage.prompts} == {"vague": None, "worker-0": 0}


async def test_a_prompt_counts_once_whatever_n_is(cluster):
    client = await cluster.start(2)
    for cached_tokens in (0, 64):
        generation = await client.generate(prompt(0, 65), n=4, max_tokens=2, **GREEDY)
        assert [choice.index for choice in generation.choices] == [0, 1, 2, 3]
        assert (generation.usage.prompt_tokens, counts(generation.usage)) == (65, [(cached_tokens, cached_tokens)])


async def test_cold_prompts_that_share_a_prefix_total_the_same_in_any_order(cluster):
    client = await cluster.start(2)
    totals = set()
    for label, order in enumerate(itertools.permutations([320, 480, 500])):
        reported = await count(client, [prompt(label, tokens) for tokens in order])
        assert all(cached == predicted for cached, predicted in reported)
        totals.add(sum(cached for cached, _ in reported))
    assert totals in ({304 + 464}, {464})  # On one worker, or with the shortest on the other.


@pytest.mark.parametrize("routers", [1, 2])
async def test_every_turn_of_a_conversation_is_predicted_exactly(cluster, routers):
    await cluster.start(3)
    clients = [cluster.routers[0].client] + [(await cluster.add_router()).client for _ in range(routers - 1)]
    rng = random.Random(0)
    for conversation in range(3):
        history, computed_tokens = prompt(conversation, 40), 0
        for turn in range(20):
            generation = await clients[turn % routers].generate(history, max_tokens=rng.randint(1, 40), **GREEDY)
            assert counts(generation.usage) == [(computed_tokens // 16 * 16,) * 2]
            history = history + generation.choices[0].token_ids
            computed_tokens = len(history) - 1
            history += rng.choices(range(2000), k=rng.randint(0, 30))


async def test_predictions_stay_exact_while_caches_evict(cluster):
    client = await cluster.start(2, cache_tokens=512)
    rng, partial_hits = random.Random(0), 0
    for _ in range(150):
        tokens = rng.randint(1, 300)
        ((cached, predicted),) = await count(client, prompt(rng.randrange(6), tokens))
        assert cached == predicted
        partial_hits += 0 < cached < tokens - 16
    assert partial_hits > 10


async def test_workers_with_different_block_sizes_are_predicted_in_one_lookup(cluster, monkeypatch):
    await cluster.add_worker("wide", block_tokens=48)
    client = await cluster.start(1)
    prompts = [prompt(0, 90), prompt(1, 90)]
    await count(client, prompts)
    calls, lookup = [], IndexStore.lookup
    monkeypatch.setattr(IndexStore, "lookup", lambda *arguments: calls.append(arguments) or lookup(*arguments))
    assert sorted(await count(client, prompts)) == [(48, 48), (80, 80)]
    assert len(calls) == 1


async def test_salts_keep_caches_apart_in_the_index_and_the_engine(cluster):
    client = await cluster.start(1)
    reported = [await count(client, prompt(0, 40), cache_salt=salt) for salt in ("", "x", "y", "x", "")]
    assert reported == [[(0, 0)]] * 3 + [[(32, 32)]] * 2


async def test_a_wrong_index_changes_the_prediction_and_not_the_count(cluster):
    def announce_but_never_hit(core):
        core.cache.hit_tokens = lambda _: 0

    client = await cluster.start(1, adjust=announce_but_never_hit)
    assert [await count(client, prompt(0, 1060)) for _ in range(2)] == [[(0, 0)], [(0, 1056)]]
    totals = (await client.status()).totals
    assert (totals.mispredictions, totals.cached_tokens, totals.predicted_cached_tokens) == (1, 0, 1056)


async def test_preemption_leaves_the_count_as_it_was(cluster):
    client = await cluster.start(1, cache_tokens=192)
    worker = cluster.workers["worker-0"]
    await count(client, prompt(0, 33))
    worker.gate.close()
    older = asyncio.ensure_future(count(client, prompt(1, 40), max_tokens=60))
    await until(lambda: worker.gate.is_blocking)
    victim = asyncio.ensure_future(count(client, prompt(0, 100), max_tokens=40))
    await worker.until_commands_wait()
    worker.gate.open()
    assert (await older, await victim) == ([(0, 0)], [(32, 32)])
    assert cluster.routers[0].workers["worker-0"].preemptions > 0
