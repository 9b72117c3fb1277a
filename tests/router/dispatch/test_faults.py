"""A live cluster that loses its index or a worker."""

import asyncio

import grpc
import pytest

from tests.support.cluster import GREEDY, collect, prompt
from tests.support.models import byte_tokenizer, write_description
from tests.support.waiting import until
from warmroute import RequestError
from warmroute_proto.errors import StartError


async def predicted(client, token_ids):
    return max(match.predicted_cached_tokens for match in (await client.explain(token_ids)).prompts[0].workers)


async def test_warm_prefixes_match_again_after_a_flush_without_traffic(cluster):
    client = await cluster.start(2)
    await client.generate(prompt(0, 100), max_tokens=1)
    cluster.redis.client.flushall()
    assert await predicted(client, prompt(0, 100)) == 0
    assert await until(lambda: predicted(client, prompt(0, 100))) == 96


@pytest.mark.parametrize("fault", ["kill", "pause"])
async def test_output_and_usage_stay_right_without_redis(cluster, fault):
    client = await cluster.start(1)
    before = await client.generate(prompt(0, 100), max_tokens=8, **GREEDY)
    getattr(cluster.redis, fault)()
    after = await client.generate(prompt(0, 100), max_tokens=8, **GREEDY)
    assert after.choices == before.choices
    assert (after.usage.cached_tokens, after.usage.prompts[0].predicted_cached_tokens) == (96, 0)
    await client.generate(prompt(1, 100), max_tokens=1)
    assert "did not answer" in (await client.explain(prompt(0, 100))).prompts[0].workers[0].reason

    cluster.redis.start() if fault == "kill" else cluster.redis.resume()
    assert await until(lambda: predicted(client, prompt(1, 100))) == 96


async def test_a_worker_that_restarts_at_its_address_matches_nothing_old(cluster, monkeypatch):
    client = await cluster.start(1)
    await client.generate(prompt(0, 100), max_tokens=1)
    old = cluster.workers["worker-0"]
    with monkeypatch.context() as patch:  # As after a crash, the index is not told.
        patch.setattr("warmroute_index.store.IndexStore.leave", lambda *_: asyncio.sleep(0))
        await old.stop()
    await until(lambda: not cluster.routers[0].workers)
    await cluster.add_worker("worker-0", port=int(old.member.address.rpartition(":")[2]))
    for expected in (0, 96):
        (usage,) = (await client.generate(prompt(0, 100), max_tokens=1)).usage.prompts
        assert (usage.cached_tokens, usage.predicted_cached_tokens) == (expected, expected)


async def test_a_prompt_that_loses_its_worker_goes_on_without_a_gap_or_a_repeat(cluster):
    client = await cluster.start(2)
    options = {"max_tokens": 1500, "n": 2, "seed": 9, "ignore_eos": True, "stop": " w1 never"}
    undisturbed, _ = await collect(client.stream(prompt(0, 100), **options))

    async def losing_the_worker():
        async for chunk in client.stream(prompt(0, 100), **options):
            if "worker-0" in cluster.workers:
                await cluster.workers.pop("worker-0").stop()
            yield chunk

    choices, usage = await collect(losing_the_worker())
    assert cluster.workers["worker-1"].gate.steps > 0
    assert choices == undisturbed
    assert (usage.cached_tokens, usage.completion_tokens, usage.prompts[0].worker) == (96, 3000, "worker-0")
    await cluster.until_idle()


@pytest.mark.parametrize(("workers", "message"), [(1, "no other can take it"), (4, "3 workers were lost")])
async def test_retries_are_bounded(cluster, workers, message):
    client = await cluster.start(workers)
    call = asyncio.ensure_future(client.generate(prompt(0, 100), max_tokens=10**6, **GREEDY))
    for _ in range(min(workers, 3)):
        busy = await until(lambda: [name for name, worker in cluster.workers.items() if not worker.is_idle])
        await cluster.workers.pop(busy[0]).stop()
    with pytest.raises(RequestError, match=f"UNAVAILABLE: prompts.0.: .*{message}"):
        await call
    await cluster.until_idle()


async def test_two_models_on_one_redis_see_only_their_own_workers(cluster, tmp_path):
    other_model = write_description(tmp_path, max_position_embeddings=512)
    await cluster.start(1)
    with pytest.raises(StartError, match=r"this worker's model is simulated-\w+ .* has simulated-\w+"):
        await cluster.add_worker("intruder", model=other_model)
    await cluster.add_worker("other", model=other_model, cluster="second")
    await cluster.add_router(model=other_model, cluster="second")
    assert [list(router.workers) for router in cluster.routers] == [["worker-0"], ["other"]]


async def test_a_router_with_another_tokenizer_uses_no_worker_and_says_why(cluster, tmp_path):
    await cluster.add_worker("w")
    router = await cluster.add_router(model=write_description(tmp_path, tokenizer=byte_tokenizer()))
    with pytest.raises(RequestError, match=r"'w': its tokenizer is \w+, and this router's is \w+") as caught:
        await router.client.generate("hello")
    assert caught.value.code() is grpc.StatusCode.UNAVAILABLE
