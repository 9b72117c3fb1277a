"""What every kind of worker must do, seen through the worker protocol and the index."""

import asyncio
import json
from collections import defaultdict
from contextlib import asynccontextmanager
from functools import partial

import aiohttp
import pytest

from tests.support.chat import write_chat_model
from tests.support.cluster import prompt
from tests.support.models import write_adapter, write_checkpoint, write_simulated_adapter
from tests.support.other_servers import add_other
from tests.support.vllm import add_vllm
from tests.support.waiting import until
from warmroute_index.hashing import chain, index_keys, packed_encoding
from warmroute_index.store import IndexStore, Query
from warmroute_proto.link.jobs import Load, Sample, Sampling
from warmroute_proto.token_ids import pack_ids
from warmroute_router.dispatch.link import open_link
from warmroute_router.request import Prompt


@pytest.fixture(scope="module", params=["simulated", "torch", "vllm", "sglang"])
def kind(request):
    """Those that run token ids."""
    return request.param


@pytest.fixture(scope="module")
def torch_engine(tmp_path_factory):
    return {"simulated": False, "device": "cpu", "model": write_checkpoint(tmp_path_factory.mktemp("llama"))}


@pytest.fixture
def engine(request, kind):
    return request.getfixturevalue("torch_engine") if kind == "torch" else {}


@pytest.fixture
def add_worker(cluster, kind):
    """A bridge's server is the simulated engine behind that kind's interfaces."""
    if kind == "sglang":
        return partial(add_other, cluster, kind)
    return partial(add_vllm, cluster) if kind == "vllm" else cluster.add_worker


@pytest.fixture
async def worker(add_worker, engine):
    return await add_worker("w", **engine)


class Job:
    def __init__(self, link, token_ids, max_tokens, samples, sampling):
        adapter, score_from = sampling.pop("adapter", ""), sampling.pop("score_from", None)
        settings = Sampling(max_tokens, **sampling)
        is_seeded = "seed" in sampling
        self.prompt = Prompt(pack_ids(token_ids), settings, adapter=adapter, score_from=score_from, is_seeded=is_seeded)
        self.counts, self.error = [], None
        self.token_ids, self.finish_reasons = defaultdict(list), {}
        self.prompt_scores, self.scores = [], []
        self._samples = len(samples)
        self.ended = asyncio.Event()
        self.id = link.submit(self.prompt, samples, self)

    def on_update(self, update):
        self.counts += [update.count.cached_tokens] if update.count else []
        self.error = update.error
        self.prompt_scores += update.prompt_scores
        for delta in update.deltas:
            self.token_ids[delta.sample] += delta.token_ids
            self.scores += delta.scores
            if delta.finish_reason:
                self.finish_reasons[delta.sample] = delta.finish_reason
        if self.error or len(self.finish_reasons) == self._samples:
            self.ended.set()


class Peer:
    def __init__(self, link):
        self.link, self.report = link, link.first_report

    def submit(self, token_ids, max_tokens=4, samples=None, **sampling):
        return Job(self.link, token_ids, max_tokens, samples or (Sample(0),), sampling)

    async def run(self, *arguments, **options):
        job = self.submit(*arguments, **options)
        await job.ended.wait()
        return job


@asynccontextmanager
async def connect(worker):
    async with open_link(worker.member.address) as link:
        peer = Peer(link)
        pump = asyncio.create_task(link.pump(lambda report: setattr(peer, "report", report)))
        yield peer
        pump.cancel()


async def test_a_repeat_is_counted_once_and_gives_the_same_tokens(worker):
    async with connect(worker) as peer:
        assert peer.link.member == worker.member
        cold, warm = [await peer.run(prompt(0, 65), samples=(Sample(0), Sample(1))) for _ in range(2)]
    assert (cold.counts, warm.counts) == ([0], [64])
    assert cold.token_ids == warm.token_ids
    assert [len(token_ids) for token_ids in cold.token_ids.values()] == [4, 4]
    assert cold.finish_reasons == {0: "length", 1: "length"}


async def test_a_job_ends_only_once_its_blocks_are_in_the_index(worker, cluster, monkeypatch):
    write = IndexStore.write

    async def slow_write(*arguments):
        await asyncio.sleep(0.1)
        await write(*arguments)

    monkeypatch.setattr(IndexStore, "write", slow_write)
    store = IndexStore(cluster.redis.url, "test")
    async with connect(worker) as peer:
        job = await peer.run(prompt(0, 70), 1)
        keys = index_keys(chain(job.prompt.token_ids, packed_encoding(), worker.member.layout.hash_unit_tokens))
        assert (await store.lookup([Query(keys)]))[0].matched_units == {peer.report.worker_id: 4}
    await store.close()


async def test_a_seeded_sample_resumes_from_its_delivered_tokens(worker):
    async with connect(worker) as peer:
        whole = (await peer.run(prompt(0, 20), 12, (Sample(3),), temperature=1.0, seed=5)).token_ids[3]
        rest = await peer.run(prompt(0, 20), 12, (Sample(3, pack_ids(whole[:7])),), temperature=1.0, seed=5)
    assert rest.token_ids == {3: whole[7:]}


async def test_a_refusal_is_typed_and_the_stream_goes_on(worker):
    async with connect(worker) as peer:
        assert (await peer.run([10**6])).error.status == 400
        assert (await peer.run([5])).error is None


@pytest.mark.parametrize("ending", ["cancel", "broken stream"])
async def test_other_routers_see_load_come_and_go(worker, ending):
    async with connect(worker) as observer:
        async with connect(worker) as peer:
            job = peer.submit(prompt(0, 100), 10**6)
            await until(lambda: observer.report.others == Load(1, 0, 100))
            worker.gate.close()
            assert peer.report.others == Load()
            await until(lambda: worker.gate.is_blocking)
            if ending == "cancel":
                peer.link.forget(job.id, cancel=True)
                worker.gate.open()
                await until(lambda: worker.is_idle)
        worker.gate.open()
        await until(lambda: observer.report.others == Load() and observer.report.gauges.pinned_tokens == 0)
    assert worker.gate.steps < 1500, "the job ran to the end of the context"


async def test_routers_learn_the_new_id_after_a_flush(worker, cluster):
    async with connect(worker) as peer:
        cluster.redis.client.flushall()
        await until(lambda: peer.report.worker_id != peer.link.first_report.worker_id)


async def test_a_prompt_without_output_is_still_cached(worker):
    async with connect(worker) as peer:
        cold, warm = [await peer.run(prompt(0, 65), 0, (Sample(0), Sample(1))) for _ in range(2)]
    assert (cold.counts, warm.counts) == ([0], [64])
    assert (cold.token_ids, cold.finish_reasons) == ({0: [], 1: []}, {0: "length", 1: "length"})


async def test_a_worker_does_what_its_capabilities_say_and_refuses_the_rest(request, add_worker, kind):
    # A bridge can do what vLLM can, which takes more than a simulated engine behind it.
    worker = await add_worker("w", **({} if kind == "simulated" else request.getfixturevalue("torch_engine")))
    async with connect(worker) as peer:
        scored = await peer.run([5, 6, 7], logprobs=2, score_from=1)
        held = await peer.run([5], grammar="start: <[7]> <[9]>")
    if kind == "sglang":
        assert worker.member.capabilities == {"forward", "server_fields"}
        assert scored.error.status == held.error.status == 400
    elif worker.member.engine == "simulated":
        assert worker.member.capabilities - {"pull"} == frozenset()
        assert scored.error.status == held.error.status == 400
    else:
        assert worker.member.capabilities - {"forward", "server_fields", "pull"} == {"logprobs", "grammar"}
        assert [score.top[0][0] for score in scored.scores] == scored.token_ids[0]
        assert [len(score.top) for score in scored.prompt_scores] == [2, 2]
        assert (held.token_ids, held.finish_reasons) == ({0: [7, 9]}, {0: "stop"})


async def test_an_adapter_is_listed_and_has_its_own_tokens_and_cache(add_worker, engine, tmp_path):
    folder = write_adapter(tmp_path, engine["model"], strength=0.3) if engine else write_simulated_adapter(tmp_path)
    worker = await add_worker("w", adapters=(("a", folder),), **engine)
    async with connect(worker) as peer:
        assert [adapter.name for adapter in peer.link.member.adapters] == ["a"]
        base, cold, warm, unknown = [await peer.run(prompt(0, 20), adapter=name) for name in ("", "a", "a", "b")]
    assert (base.counts, cold.counts, warm.counts) == ([0], [0], [16])
    assert base.token_ids != cold.token_ids == warm.token_ids
    assert unknown.error.status == 400


@pytest.mark.parametrize("relays", [False, True], ids=["direct", "relayed"])
@pytest.mark.parametrize("server", ["vllm", "sglang", "openai"])
async def test_chats_on_servers_return_to_their_cache_and_leave_no_load(cluster, tmp_path, server, relays):
    cluster.model, _ = write_chat_model(tmp_path, max_position_embeddings=16384)
    add = partial(add_vllm, cluster) if server == "vllm" else partial(add_other, cluster, server)
    for name in "ab":
        assert (await add(name, bridge={"relays": relays})).member.engine == server
    router = await cluster.add_router()
    url = f"{router.running.http_url}/v1/chat/completions"
    used = defaultdict(list)
    for turn in range(1, 4):
        for topic in range(3):
            said = [{"role": role, "content": f"{topic} ferries. " * 30} for role in ("user", "assistant") * turn]
            async with aiohttp.request("POST", url, json={"messages": said[:-1], "max_tokens": 2}) as reply:
                used[topic] += (await reply.json())["usage"]["prompts"]
    for first, *later in used.values():
        assert {each["worker"] for each in later} == {first["worker"]}
        assert all(each["cached_tokens"] > 0 < each["predicted_cached_tokens"] for each in later)
        assert server == "openai" or all(each["cached_tokens"] == each["predicted_cached_tokens"] for each in later)
    endless = {"messages": said[:1], "stream": True, "ignore_eos": True}
    async with aiohttp.request("POST", url, json=endless) as reply:
        assert json.loads((await reply.content.readline()).removeprefix(b"data: "))["choices"]
    await cluster.until_idle()
