"""Servers that hang, sleep, crawl or answer a poll late, while their health check passes."""

import asyncio
from dataclasses import replace

import pytest

from tests.support.cluster import GREEDY, QUICK, collect, prompt
from tests.support.observing import scrape
from tests.support.vllm import add_vllm
from tests.support.waiting import until
from warmroute import RequestError
from warmroute.lab.stand_in.ailments import Ailment
from warmroute_proto.link.jobs import Speeds
from warmroute_workers.cache.scheduler import StepLimits

HUNG = "it takes requests and does not answer them"


@pytest.fixture(autouse=True)
def quick_watch(monkeypatch):
    for name, seconds in {
        "warmroute_workers.bridge.bridge._POLL_SECONDS": 0.04,
        "warmroute_router.dispatch.servers._PROBE_SECONDS": 0.04,
        "warmroute_router.dispatch.rotation._REVIEW_SECONDS": 0.02,
        "warmroute_router.dispatch.runs._SILENT_SECONDS": 0.1,
        "warmroute_servers.watch._QUIET_SECONDS": 0.05,
        "warmroute_servers.watch._TRIAL_SECONDS": 0.3,
    }.items():
        monkeypatch.setattr(name, seconds)


async def start(cluster, *, speeds=QUICK, **bridge):
    for name in "ab":
        await add_vllm(cluster, name, speeds=speeds, bridge=bridge)
    return await cluster.add_router()


def ail(worker, **ailment):
    worker.server.running.condition.change(Ailment(**ailment))


async def served_by(router, label, tokens=20, max_tokens=1):
    (usage,) = (await router.client.generate(prompt(label, tokens), max_tokens=max_tokens, **GREEDY)).usage.prompts
    return usage.worker


@pytest.mark.parametrize("relays", [False, True])
@pytest.mark.parametrize(
    ("ailment", "shown"),
    [({"is_frozen": True}, ("ailing", HUNG, "hung")), ({"is_asleep": True}, ("asleep", "it is asleep", "asleep"))],
)
async def test_a_stream_leaves_a_stalled_server_which_returns_once_it_is_cured(cluster, ailment, shown, relays):
    router = await start(cluster, relays=relays)
    whole, _ = await collect(router.client.stream(prompt(0, 20), max_tokens=60, **GREEDY))
    name = await served_by(router, 0)
    sick = cluster.workers[name]
    sick.gate.close_after(10)
    moved = asyncio.create_task(collect(router.client.stream(prompt(0, 20), max_tokens=60, **GREEDY)))
    await until(lambda: sick.gate.is_blocking)
    ail(sick, **ailment)
    sick.gate.open()
    assert (await moved)[0] == whole

    state, reason, cause = shown
    assert (router.workers[name].state, router.workers[name].state_reason) == (state, reason)
    samples = await scrape(router)
    assert (samples["ejections_total", cause], samples["worker_serving", name]) == (1, 0)
    (explained,) = (await router.client.explain([prompt(0, 20)])).prompts
    assert f"this worker gets no work: {reason}" in [each.reason for each in explained.workers]
    assert name not in {await served_by(router, label) for label in range(1, 5)}

    ail(sick)
    await until(lambda: router.workers[name].state == "serving")
    assert name in {await served_by(router, label) for label in range(5, 9)}
    await cluster.until_idle()


async def test_a_server_that_swallows_new_work_is_found_out_and_keeps_the_stream_that_flows(cluster, monkeypatch):
    # A pause of this process, such as a collection, must not pass for the stream's silence.
    monkeypatch.setattr("warmroute_router.dispatch.runs._SILENT_SECONDS", 1.0)
    router = await start(cluster, speeds=replace(QUICK, step_seconds=2e-3))
    name = await served_by(router, 0)
    flowing = router.client.stream(prompt(0, 20), max_tokens=4000, **GREEDY)
    await anext(flowing)
    ail(cluster.workers[name], swallows=True)
    names = await asyncio.gather(*(served_by(router, label) for label in range(1, 9)))
    assert name not in names
    assert (router.workers[name].state_reason, router.workers[name].in_flight >= 1) == (HUNG, True)
    assert cluster.workers[name].server.running.ranks[0].jobs
    await flowing.aclose()


async def test_a_request_that_a_working_server_has_lost_moves(cluster, monkeypatch):
    monkeypatch.setattr("warmroute_servers.watch._OLD_JOB_SECONDS", 0.2)
    monkeypatch.setattr("warmroute_servers.watch._QUIET_SECONDS", 0.2)
    router = await start(cluster)
    name = await served_by(router, 0)
    condition = cluster.workers[name].server.running.condition
    attempts = condition.attempts
    ail(cluster.workers[name], swallows=True)
    lost = asyncio.create_task(served_by(router, 0))
    await until(lambda: condition.attempts > attempts)
    ail(cluster.workers[name])
    assert await lost != name


async def test_a_router_finds_a_hung_server_without_its_mirror(cluster):
    router = await start(cluster)
    name = await served_by(router, 0)
    for worker in cluster.workers.values():
        await worker.stack.aclose()
    await until(lambda: all(each.vllm.cache_known_from == "requests" for each in router.workers.values()))
    ail(cluster.workers[name], is_frozen=True)
    assert await served_by(router, 0) != name
    assert router.workers[name].state_reason == HUNG
    ail(cluster.workers[name])
    await until(lambda: router.workers[name].state == "serving")


async def test_a_long_prefill_in_one_step_is_no_hang(cluster):
    router = await start(cluster, speeds=Speeds(2e-4, 4e-4, 0, 0))
    await served_by(router, 0, tokens=3000)
    samples = await scrape(router)
    assert (samples["failovers_total"], samples["ejections_total", "hung"]) == (0, 0)


async def test_a_prefill_far_longer_than_expected_moves_only_once(cluster, monkeypatch):
    monkeypatch.setattr("warmroute_servers.watch._UNTIMED_TOKENS_PER_SECOND", 1e6)
    router = await start(cluster, speeds=Speeds(2e-4, 1e-3, 0, 0))
    await served_by(router, 0, tokens=900)
    assert (await scrape(router))["failovers_total"] == 1


async def test_when_all_servers_sleep_a_request_is_refused_and_when_all_hang_it_waits(cluster):
    router = await start(cluster)

    async def make_all(state, **ailment):
        for worker in cluster.workers.values():
            ail(worker, **ailment)
        await until(lambda: {worker.state for worker in router.workers.values()} == {state})

    await make_all("asleep", is_asleep=True)
    with pytest.raises(RequestError, match="it is asleep"):
        await served_by(router, 0)
    await make_all("serving", is_frozen=True)
    waiting = [asyncio.create_task(served_by(router, label)) for label in range(2)]
    await make_all("ailing", is_frozen=True)
    waiting.append(asyncio.create_task(served_by(router, 2)))
    await until(lambda: sum(worker.in_flight for worker in router.workers.values()) == 3)
    await make_all("serving")
    assert len(await asyncio.gather(*waiting)) == 3


async def test_late_metrics_end_no_stream(cluster, monkeypatch):
    router = await start(cluster, speeds=replace(QUICK, step_seconds=0.01))
    monkeypatch.setattr("warmroute_servers.upstream._ASK_SECONDS", 0.5)
    for worker in cluster.workers.values():
        ail(worker, metrics_seconds=60)
    choices, _ = await collect(router.client.stream(prompt(0, 20), max_tokens=150, **GREEDY))
    assert len(choices[0][0]) == 150
    assert (await scrape(router))["failovers_total"] == 0


@pytest.mark.parametrize("sign", ["health beside late metrics", "events"])
async def test_a_full_server_whose_metrics_show_nothing_is_no_hung_one(cluster, monkeypatch, sign):
    monkeypatch.setattr("warmroute_servers.watch._QUIET_SECONDS", 0.2)
    monkeypatch.setattr("warmroute_servers.watch._UNTIMED_TOKENS_PER_SECOND", 1e6)
    monkeypatch.setattr("warmroute_workers.loading.SIMULATED_LIMITS", StepLimits(tokens=8192, sequences=1))
    monkeypatch.setattr("warmroute_workers.bridge.bridge._DISCOVERY_POLLS", 1)  # A discovery waits for metrics too.
    if sign == "events":
        monkeypatch.setattr("warmroute_servers.vllm.backend.VllmBackend.read_ranks", lambda _: asyncio.sleep(0, {}))
    settings = {} if sign == "events" else {"events_port": None}
    worker = await add_vllm(cluster, "a", speeds=replace(QUICK, step_seconds=4e-3), server=settings)
    router = await cluster.add_router()
    ail(worker, metrics_seconds=60 * (sign != "events"))
    await served_by(router, 0, max_tokens=250)
    assert (await scrape(router))["ejections_total", "hung"] == 0


async def test_a_server_that_crawls_is_taken_out_until_its_timings_have_faded(cluster, monkeypatch):
    router = await start(cluster, speeds=replace(QUICK, step_seconds=1e-3))
    monkeypatch.setattr("warmroute_servers.watch._TRIAL_SECONDS", 60)
    ail(cluster.workers["a"], slowdown=40)
    labels = iter(range(1000))

    async def has_state(state):
        await asyncio.gather(*(served_by(router, next(labels), max_tokens=8) for _ in range(4)))
        return router.workers["a"].state == state

    await until(lambda: has_state("ailing"))
    assert "times as long as the others" in router.workers["a"].state_reason
    ail(cluster.workers["a"])
    monkeypatch.setattr("warmroute_servers.speed_meter.SPEED_FADE_SECONDS", 0.3)
    await until(lambda: has_state("serving"))


async def test_a_built_in_worker_that_was_frozen_for_one_step_gets_an_even_share_again(cluster, monkeypatch):
    monkeypatch.setattr("warmroute_router.placement.placer._SPEEDS_SECONDS", 0)

    def time_by_the_model(core):
        core.elapsed = []
        core.runner._elapse = core.elapsed.append
        core._clock = lambda: sum(core.elapsed)

    for name in "ab":
        await cluster.add_worker(name, speeds=Speeds(0.01, 1e-3, 0, 0), adjust=time_by_the_model)
    router = await cluster.add_router()
    for label in range(12):
        await served_by(router, label, tokens=300)
    runner = cluster.workers["a"].core.runner
    usual = runner._elapse

    def freeze(seconds):
        runner._elapse = usual
        usual(seconds + 20)

    runner._elapse = freeze
    while runner._elapse is freeze:
        await served_by(router, label := label + 1, tokens=300)
    names = [await served_by(router, label, tokens=300) for label in range(100, 120)]
    assert names.count("a") == 10
