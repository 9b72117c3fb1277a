"""How the router treats adapters and scoring. The engine's tests check their numbers."""

import asyncio

import openai
import pytest

from tests.support.cluster import GREEDY, prompt
from tests.support.models import write_checkpoint, write_simulated_adapter
from tests.support.waiting import until
from warmroute import RequestError


async def served(client, model, **options):
    (usage,) = (await client.generate(prompt(0, 40), model=model, max_tokens=1, **options)).usage.prompts
    assert usage.cached_tokens == usage.predicted_cached_tokens
    return usage.worker, usage.cached_tokens


async def test_an_adapter_runs_only_where_it_is_loaded_and_has_its_own_cache(cluster, tmp_path):
    x, y = (write_simulated_adapter(tmp_path / name, seed) for seed, name in enumerate("xy"))
    await cluster.add_worker("tuned", adapters=(("org/x", x), ("y", y)))
    client = await cluster.start(1)
    for cached_tokens in (0, 32):
        assert [await served(client, model) for model in ("org/x", "y")] == [("tuned", cached_tokens)] * 2
    assert (await served(client, "toy"))[1] == (await served(client, "y", cache_salt="y"))[1] == 0
    _, without = (await client.explain(prompt(0, 40), model="y")).prompts[0].workers
    assert (without.price, without.reason) == (None, "this worker has no adapter named 'y'")

    async with openai.AsyncOpenAI(base_url=cluster.routers[0].running.http_url + "/v1", api_key="unused") as http:
        cards = [(card.id, card.parent) async for card in http.models.list()]
        assert cards == [("toy", None), ("alias", None), ("org/x", "toy"), ("y", "toy")]
        assert (await http.models.retrieve("org/x")).id == "org/x"
        with pytest.raises(openai.NotFoundError):
            await http.models.retrieve("z")

    await cluster.workers.pop("tuned").stop()
    await until(lambda: len(cluster.routers[0].workers) == 1)
    with pytest.raises(RequestError, match="NOT_FOUND: model: 'y'"):
        await served(client, "y")


async def test_two_versions_under_one_name_are_each_predicted_by_their_own_digest(cluster, tmp_path):
    for seed, name in enumerate(("old", "new")):
        await cluster.add_worker(name, adapters=(("x", write_simulated_adapter(tmp_path / name, seed)),))
    client = (await cluster.add_router(policy="round-robin")).client
    assert [await served(client, "x") for _ in range(4)] == [("new", 0), ("old", 0), ("new", 32), ("old", 32)]


async def test_scoring_goes_on_where_a_lost_worker_left_it(cluster, tmp_path):
    cluster.model = write_checkpoint(tmp_path)
    client = await cluster.start(2, simulated=False, device="cpu", cache_tokens=4096)
    options = {"echo": True, "logprobs": 1, "max_tokens": 2, "n": 2, **GREEDY}
    first = cluster.workers["worker-0"]
    run = first.core.runner.run
    first.core.runner.run = lambda chunks: (run(chunks), first.gate.close())[0]  # One chunk of three gets through.
    call = asyncio.ensure_future(client.generate(prompt(0, 1200), **options))
    await until(lambda: cluster.routers[0].running.router.status().totals.prompts)
    stopping = asyncio.ensure_future(first.stack.aclose())
    moved = await call
    first.gate.open()
    await stopping

    undisturbed = await client.generate(prompt(0, 1200), **options)
    assert (moved.usage.prompts[0].worker, undisturbed.usage.prompts[0].worker) == ("worker-0", "worker-1")
    for ours, expected in zip(moved.choices, undisturbed.choices, strict=True):
        assert len(ours.logprobs) == 1202
        assert [e.logprob for e in ours.logprobs] == pytest.approx([e.logprob for e in expected.logprobs], abs=1e-4)
