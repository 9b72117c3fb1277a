"""Servers that refuse work while their health check passes."""

import asyncio
import gc
import itertools
import json
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web

from tests.support.chat import write_chat_model
from tests.support.observing import scrape
from tests.support.vllm import ScriptedServer, add_bridge, completion_stream, open_event_stream
from tests.support.waiting import until
from warmroute_router.placement.health import Cause, Health
from warmroute_servers.caller import CalledJob

ENDLESS = {"endless event": "text/event-stream", "endless JSON": "application/json"}
PATHS = ["/v1/completions", "/v1/chat/completions"]


class Fleet:
    def __init__(self, cluster):
        self._cluster = cluster
        self._numbers = itertools.count()
        self.statuses = {}
        self.servers = {}

    async def start(self, *, relays=False, **statuses):
        self.statuses = statuses
        for name in statuses:
            server = self.servers[name] = await ScriptedServer().start()
            server.on_request = lambda request, fields, name=name: self._answer(name, request, fields)
            await add_bridge(self._cluster, name, server, relays=relays)
        self.router = await self._cluster.add_router()

    def attempts(self, name=None):
        return sum(len(server.requests) for own, server in self.servers.items() if name in (None, own))

    async def ask(self, number, **extra):
        text = f"{next(self._numbers)} ferries"
        fields = {"prompt": text, **extra} if number % 2 else {"messages": [{"role": "user", "content": text}], **extra}
        url = self.router.running.http_url + PATHS[not number % 2]
        async with aiohttp.request("POST", url, json={"max_tokens": 1, **fields}) as response:
            await response.read()
            return response

    async def ejections(self):
        return (await scrape(self.router))["ejections_total", "failing"]

    async def ask_many(self, count):
        return {(await self.ask(number)).status for number in range(count)}

    async def _answer(self, name, request, fields):
        status = 500 if "poison" in json.dumps(fields) else self.statuses[name]
        if status == "reset":
            request.transport.abort()
            return web.Response()
        if status == "break":
            stream = await open_event_stream(request, {"choices": [{"index": 0, "text": "", "token_ids": [7]}]})
            request.transport.close()
            return stream
        if status in ENDLESS:
            stream = web.StreamResponse(headers={"content-type": ENDLESS[status]})
            await stream.prepare(request)
            with suppress(ConnectionError):
                while True:
                    await stream.write(b"data: " * 1000)
                    await asyncio.sleep(0.001)
            return stream
        if isinstance(status, tuple):
            return web.Response(status=status[0], content_type=status[1], text="Please sign in")
        if status != 200:
            return web.json_response({"error": {"message": "no"}}, status=status, headers={"Retry-After": "7"})
        return completion_stream([7], 0) if request.path == PATHS[0] else web.json_response({"choices": []})


@pytest.fixture
def fleet(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("warmroute_router.dispatch.server_link.HOLD_SECONDS", 0)
    monkeypatch.setattr("warmroute_workers.bridge.mirror.rank_cache._EVENT_SECONDS", 0)
    monkeypatch.setattr("warmroute_router.placement.health._FIRST_REST_SECONDS", 600)
    monkeypatch.setattr("warmroute_router.dispatch.rotation._REVIEW_SECONDS", 0.02)
    cluster.model, _ = write_chat_model(tmp_path)
    return Fleet(cluster)


@pytest.mark.parametrize(("status", "relays"), [(500, False), (503, True), (429, False)])
async def test_callers_do_not_notice_a_server_that_refuses_all_and_it_gets_no_more(fleet, status, relays):
    await fleet.start(a=status, b=200, c=200, relays=relays)
    assert await fleet.ask_many(30) == {200}
    assert fleet.attempts("a") == 3
    worker = fleet.router.workers["a"]
    assert (worker.state, f"status {status}" in worker.state_reason) == ("ailing", True)
    assert await fleet.ejections() == 1
    await until(lambda: fleet.router.is_idle)


@pytest.mark.parametrize("answer", [(200, "text/html"), (302, "text/html"), (404, "text/plain")])
@pytest.mark.parametrize("kind", [0, 1], ids=["chat", "completion"])
async def test_a_proxys_own_answer_counts_against_its_server(fleet, answer, kind):
    await fleet.start(a=answer, b=200)
    responses = [await fleet.ask(kind) for _ in range(8)]
    assert {(response.status, response.content_type) for response in responses} == {(200, "application/json")}
    assert fleet.attempts("a") == 3
    assert "something else answered" in fleet.router.workers["a"].state_reason


@pytest.mark.parametrize("answer", [404, (413, "text/html")])
async def test_a_servers_own_404_and_a_proxys_limit_are_passed_on(fleet, answer):
    await fleet.start(a=answer, b=answer)
    assert await fleet.ask_many(4) <= {404, 413}
    assert fleet.attempts() == 4


async def test_a_server_that_has_recovered_gets_its_share_again(fleet, monkeypatch, caplog):
    monkeypatch.setattr("warmroute_router.placement.health._FIRST_REST_SECONDS", 0.05)
    await fleet.start(a=500, b=200)
    assert await fleet.ask_many(10) == {200}
    fleet.statuses["a"] = 200

    async def is_well():
        assert await fleet.ask_many(2) == {200}
        return "'a' is well again" in caplog.text

    await until(is_well)
    before = fleet.attempts("a")
    await fleet.ask_many(10)
    assert fleet.attempts("a") - before == 5


async def test_a_resting_server_is_used_when_no_other_is_left(fleet, cluster):
    await fleet.start(a=500, b=200)
    await fleet.ask_many(10)
    fleet.statuses["a"] = 200
    await cluster.workers.pop("b").kill()
    assert await fleet.ask_many(2) == {200}


async def test_a_callers_own_fault_is_not_retried_and_one_that_all_servers_fail_counts_against_none(fleet):
    await fleet.start(a=400, b=400)
    assert (await fleet.ask_many(4), fleet.attempts()) == ({400}, 4)
    fleet.statuses.update(a=200, b=200)
    for _ in range(5):
        assert (await fleet.ask(0, user="poison")).status == 500
    assert await fleet.ejections() == 0


@pytest.mark.parametrize("relays", [False, True])
async def test_an_overload_of_all_servers_is_passed_on_and_hardly_added_to(fleet, monkeypatch, relays):
    monkeypatch.setattr("warmroute_router.dispatch.retries._MOST_SAVED_RETRIES", 4)
    await fleet.start(a=429, b=429, c=429, relays=relays)
    responses = await asyncio.gather(*map(fleet.ask, range(40)))
    assert {(response.status, response.headers["Retry-After"]) for response in responses} == {(429, "7")}
    assert 40 < fleet.attempts() <= 40 + 4 + 4


async def test_a_server_is_taken_out_before_the_long_replies_of_the_others_end(fleet, monkeypatch):
    monkeypatch.setattr("warmroute_router.dispatch.retries._BLAME_SECONDS", 0.01)
    await fleet.start(a=500, b=200)
    release = asyncio.Event()

    async def answer_late(*_):
        await release.wait()
        return web.json_response({"choices": []})

    fleet.servers["b"].on_request = answer_late
    replies = asyncio.gather(*(fleet.ask(0) for _ in range(8)))
    await until(lambda: fleet.router.workers["a"].state == "ailing")
    release.set()
    assert {reply.status for reply in await replies} == {200}


async def test_the_last_well_server_stays_though_all_fail_slowly(fleet, monkeypatch):
    monkeypatch.setattr("warmroute_router.dispatch.retries._BLAME_SECONDS", 0)
    await fleet.start(a=504, b=504, c=504)

    async def time_out(*_):
        await asyncio.sleep(0.01)
        return web.Response(status=504)

    for server in fleet.servers.values():
        server.on_request = time_out
    assert await fleet.ask_many(20) == {504}
    assert "serving" in {worker.state for worker in fleet.router.workers.values()}


async def test_a_list_longer_than_the_budget_outlives_one_sick_server(fleet, monkeypatch):
    monkeypatch.setattr("warmroute_router.dispatch.retries._MOST_SAVED_RETRIES", 1)
    await fleet.start(a=503, b=200, c=200)
    assert (await fleet.ask(1, prompt=[f"{number} boats" for number in range(60)])).status == 200
    assert fleet.attempts("a") > 5


async def test_refusals_and_lost_calls_are_counted_apart(fleet):
    await fleet.start(**dict.fromkeys("abcde", 200))
    outcomes = iter(["break", "break", 500, 503, 200])

    async def answer(request, fields):
        fleet.statuses["a"] = next(outcomes)
        return await fleet._answer("a", request, fields)

    for server in fleet.servers.values():
        server.on_request = answer
    assert (await fleet.ask(1, max_tokens=3)).status == 200
    assert fleet.attempts() == 5


async def test_a_resting_server_gets_what_the_others_refuse(fleet):
    await fleet.start(a=500, b=200, c=200)
    await fleet.ask_many(20)
    fleet.statuses.update(a=200, b=500, c=500)
    assert await fleet.ask_many(10) == {200}


async def test_broken_connections_on_all_servers_are_retried_within_the_budget(fleet, monkeypatch):
    monkeypatch.setattr("warmroute_router.dispatch.retries._MOST_SAVED_RETRIES", 1)
    await fleet.start(a="reset", b="reset", c="reset")
    assert await fleet.ask_many(20) == {503}
    assert (await scrape(fleet.router))["failovers_total"] <= 2 + 1 + 2


async def test_a_server_that_breaks_every_stream_after_a_token_is_taken_out(fleet):
    await fleet.start(a="break", b=200)
    assert {(await fleet.ask(1, max_tokens=2)).status for _ in range(12)} == {200}
    assert (fleet.attempts("a"), fleet.router.workers["a"].state) == (3, "ailing")


@pytest.mark.parametrize("kind", [0, 1], ids=["chat", "completion"])
async def test_an_event_that_never_ends_moves_its_request(fleet, monkeypatch, caplog, kind):
    monkeypatch.setattr("warmroute_proto.link.sse.MAX_EVENT_BYTES", 50_000)
    await fleet.start(a="endless event", b=200)
    async with asyncio.timeout(30):
        assert {(await fleet.ask(kind, stream=True)).status for _ in range(8)} == {200}
    assert fleet.attempts("a") == 3
    assert "an event of more than 50000 bytes" in fleet.router.workers["a"].state_reason
    assert (await scrape(fleet.router))["time_between_tokens_seconds_count"] == 0
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.parametrize("relays", [False, True])
async def test_a_whole_reply_that_never_ends_moves_its_request(fleet, monkeypatch, relays):
    monkeypatch.setattr("warmroute_servers.connection.MAX_WHOLE_BYTES", 50_000)
    await fleet.start(a="endless JSON", b=200, relays=relays)
    async with asyncio.timeout(30):
        assert {(await fleet.ask(0)).status for _ in range(8)} == {200}
    assert fleet.attempts("a") == 3
    assert "more than 50000 bytes" in fleet.router.workers["a"].state_reason


@pytest.mark.parametrize(("status", "relays"), [(400, True), (500, True), (500, False)])
async def test_a_failed_job_is_freed(fleet, status, relays):
    def count_jobs():
        gc.collect()
        return sum(type(each) is CalledJob for each in gc.get_objects())

    await fleet.start(a=status, relays=relays)
    before = count_jobs()
    assert 200 not in {(await fleet.ask(1, max_tokens=9)).status for _ in range(3)}
    await until(lambda: count_jobs() <= before, seconds=5)


def test_each_relapse_doubles_the_rest_and_a_recovery_is_gradual():
    health = Health()
    assert [health.note_fault() for _ in range(2)] == [False, False]
    health.note_answer()
    assert [health.note_fault() for _ in range(3)] == [False, False, True]
    trials = [0]
    for _ in range(4):
        health.rest("x", trials[-1])
        assert not health.note_fault()
        trials.append(next(now for now in itertools.count(trials[-1]) if health.mend(now)))
        assert health.is_ailing
        assert health.note_fault()
    assert trials == [0, 4, 12, 28, 44]
    allowed = []
    while not health.mend(45):
        allowed.append(health.allowed_prompts)
        health.note_answer()
    assert (allowed, health.cause) == ([1, 2, 4, 8], None)


def test_a_trial_without_traffic_ends_by_itself():
    health = Health()
    health.keep_out(Cause.ASLEEP, "x", until=0)
    assert (health.mend(1), health.is_ailing, health.mend(15), health.allowed_prompts) == (True, False, False, 1)
    assert (health.mend(16), health.cause) == (True, None)
