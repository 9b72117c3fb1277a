"""Request ids, the usage log, logs and metrics, on every way that a request can end."""

import asyncio
import json
import logging

import aiohttp
import grpc
import pytest

from tests.support.chat import write_chat_model
from tests.support.cluster import GREEDY, call, prompt
from tests.support.observing import read_records, scrape, token_sums
from tests.support.vllm import ScriptedServer, add_bridge, add_vllm
from tests.support.waiting import until
from warmroute import AsyncClient
from warmroute_host.logs import JsonFormatter, PlainFormatter
from warmroute_proto.errors import StartError
from warmroute_proto.v1 import router_pb2, router_pb2_grpc
from warmroute_router.observing.metrics import Timings
from warmroute_router.output.relay import Relay
from warmroute_router.tenants import ApiKey

ENDLESS = {"max_tokens": 30_000, **GREEDY}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "usage.jsonl"


def post(router, path="/v1/completions", headers=None, **fields):
    return aiohttp.request("POST", router.running.http_url + path, json=fields, headers=headers)


async def status_of(router, headers=None, **fields):
    async with post(router, headers=headers, **fields) as response:
        await response.read()
        return response.status


async def test_a_record_has_what_a_bill_needs_and_no_text(cluster, log):
    await cluster.add_worker("w")
    router = await cluster.add_router(usage_log=str(log), api_keys=(ApiKey.parse("acme=secret-key"),))
    headers = {"x-api-key": "secret-key", "x-request-id": 'order "7"'}
    for _ in range(2):
        async with post(router, headers=headers, model="alias", prompt="private " * 5, max_tokens=3, **GREEDY) as reply:
            assert reply.headers["x-request-id"] == 'order "7"'
    cold, warm = await read_records(log, 2)
    expected = {"id": 'order "7"', "key_name": "acme", "model": "alias", "outcome": "ok", "route": "/v1/completions"}
    expected |= {"prompt_tokens": 40, "cached_tokens": 32, "completion_tokens": 3, "is_estimate": False}
    assert {name: warm[name] for name in expected} == expected
    assert (cold["cached_tokens"], warm["prompts"][0]["predicted_cached_tokens"]) == (0, 32)
    assert 0 < warm["first_token_seconds"] <= warm["seconds"]
    assert "private" not in log.read_text()
    assert "secret-key" not in log.read_text()


async def test_grpc_takes_an_id_and_makes_one_up_otherwise(cluster, log):
    await cluster.add_worker("w")
    router = await cluster.add_router(usage_log=str(log))
    request, returned = router_pb2.GenerateRequest(prompts=[{"text": "hi"}], sampling={"max_tokens": 1}), []
    async with grpc.aio.insecure_channel(router.running.grpc_address) as channel:
        for metadata in ([("x-request-id", "mine")], [], []):
            calling = router_pb2_grpc.RouterStub(channel).Generate(request, metadata=metadata)
            await calling
            returned.append((await calling.trailing_metadata())["x-request-id"])
    assert [record["id"] for record in await read_records(log, 3)] == returned
    assert (returned[0], len(set(returned))) == ("mine", 3)


async def test_each_refusal_leaves_one_record_and_is_counted(cluster, log):
    router = await cluster.add_router(usage_log=str(log), api_keys=(ApiKey.parse("k"),), max_waiting_requests=1)
    key = {"x-api-key": "k"}
    assert await status_of(router, key, prompt="hi") == 503
    assert await status_of(router, prompt="hi") == 401
    with pytest.raises(Exception, match="API key"):
        await router.client.generate("hi")
    assert await status_of(router, key, prompt=5) == 400
    assert await status_of(router, key | {"x-request-id": "x" * 257}, prompt="hi") == 400
    worker = await cluster.add_worker("w")
    worker.gate.close()
    first = asyncio.create_task(status_of(router, key, prompt="hi", max_tokens=1))
    await until(lambda: worker.gate.is_blocking)
    assert await status_of(router, key, prompt="hi") == 429
    worker.gate.open()
    assert await first == 200

    *refused, _ = await read_records(log, 7)
    outcomes = ["unavailable", "unauthenticated", "unauthenticated", "invalid", "invalid", "overloaded"]
    assert [record["outcome"] for record in refused] == outcomes
    assert token_sums(refused) == (0, 0, 0)
    metrics = await scrape(router)
    assert all(metrics["refusals_total", outcome] == outcomes.count(outcome) for outcome in outcomes)


@pytest.mark.parametrize("front", ["grpc", "http"])
async def test_a_cancelled_request_is_recorded_with_what_it_used(cluster, log, front):
    await cluster.add_worker("w")
    router = await cluster.add_router(usage_log=str(log))
    await router.client.generate(prompt(1, 40), max_tokens=1)
    if front == "grpc":
        async with AsyncClient(router.running.grpc_address) as client:
            await anext(stream := client.stream(prompt(1, 40), **ENDLESS))
            await stream.aclose()
    else:
        async with post(router, prompt=prompt(1, 40), stream=True, **ENDLESS) as response:
            await response.content.readline()
            response.close()
    records = await read_records(log, 2)
    assert [records[1][name] for name in ("outcome", "prompt_tokens", "cached_tokens")] == ["cancelled", 40, 32]
    assert 0 < records[1]["completion_tokens"] < ENDLESS["max_tokens"]
    assert (await scrape(router)).token_sums == token_sums(records)


async def test_a_prompt_that_no_worker_had_started_costs_nothing(cluster, log):
    worker = await cluster.add_worker("w")
    router = await cluster.add_router(usage_log=str(log))
    worker.gate.close()
    blocker = asyncio.create_task(router.client.generate(prompt(1, 40), max_tokens=1))
    await until(lambda: worker.gate.is_blocking)
    waiting = asyncio.create_task(router.client.generate(prompt(2, 40), max_tokens=1))
    await until(lambda: router.workers["w"].in_flight + router.waiting_prompts == 2)
    waiting.cancel()
    (record,) = await read_records(log, 1)
    assert (record["outcome"], token_sums([record])) == ("cancelled", (0, 0, 0))
    worker.gate.open()
    await blocker


async def test_a_moved_request_counts_once_and_a_stop_records_those_it_cuts(cluster, log):
    workers = [await cluster.add_worker(name) for name in "ab"]
    router = await cluster.add_router(usage_log=str(log))
    async with post(router, prompt=prompt(1, 40), stream=True, **ENDLESS) as response:
        await response.content.readline()
        busy, spare = sorted(workers, key=lambda worker: worker.core.is_idle)
        await busy.stop()
        await until(lambda: not spare.core.is_idle)
        metrics = await scrape(router)
        assert (metrics["failovers_total"], metrics["prompt_tokens_total"]) == (1, 40)
        await router.stop()
    (record,) = map(json.loads, log.read_text().splitlines())
    assert (record["outcome"], record["prompt_tokens"], record["failovers"]) == ("cancelled", 40, 1)


async def test_a_failed_step_is_an_error(cluster, log):
    worker = await cluster.add_worker("w")
    router = await cluster.add_router(usage_log=str(log))
    run = worker.core.runner.run

    def fail_once(_chunks):
        worker.core.runner.run = run
        raise MemoryError

    worker.core.runner.run = fail_once
    await status_of(router, prompt="hi", stream=True)
    assert [record["outcome"] for record in await read_records(log, 1)] == ["error"]


async def test_forwarded_requests_are_recorded_as_the_server_counts_them(cluster, log, tmp_path):
    cluster.model, _ = write_chat_model(tmp_path, max_position_embeddings=4096)
    await add_vllm(cluster, "w")
    router = await cluster.add_router(usage_log=str(log))
    text, paths = "hello " * 20, ["/v1/chat/completions", "/v1/messages", "/v1/responses"] * 2
    fields = {"messages": [{"role": "user", "content": text}], "input": text, "max_tokens": 4, "max_output_tokens": 4}
    for number, path in enumerate(paths):
        async with post(router, path, stream=number >= 3, **fields, **GREEDY) as response:
            assert response.status == 200
            await response.read()
    cold, *warm = records = await read_records(log, 6)
    assert [(record["route"], record["outcome"]) for record in records] == [(path, "ok") for path in paths]
    hit = (cold["prompt_tokens"] - 1) // 16 * 16
    assert {token_sums([record]) for record in warm} == {(cold["prompt_tokens"], hit, 4)}
    assert (await scrape(router)).token_sums == token_sums(records)


async def test_a_forwarded_stream_that_breaks_off_is_marked_as_an_estimate(cluster, log, tmp_path):
    async def answer(request, _fields):
        response = aiohttp.web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n' * 3)
        await asyncio.Future()

    cluster.model, _ = write_chat_model(tmp_path, max_position_embeddings=4096)
    server = await ScriptedServer().start()
    server.on_request = answer
    await add_bridge(cluster, "w", server)
    router = await cluster.add_router(usage_log=str(log))
    async with post(router, "/v1/chat/completions", messages=[{"role": "user", "content": "hi"}], stream=True) as reply:
        for _ in range(6):
            await reply.content.readline()
        reply.close()
    (record,) = await read_records(log, 1)
    names = ("outcome", "is_estimate", "cached_tokens", "completion_tokens")
    assert [record[name] for name in names] == ["cancelled", True, None, 3]


@pytest.mark.parametrize(
    ("path", "failure", "outcome"),
    [
        ("/v1/chat/completions", {"error": {"message": "the engine died", "code": 500}}, "unavailable"),
        ("/v1/chat/completions", {"error": {"message": "a bad grammar", "code": 400}}, "invalid"),
        ("/v1/messages", {"type": "error", "error": {"type": "internal_error", "message": "it died"}}, "unavailable"),
        ("/v1/responses", {"type": "response.failed", "response": {"error": {"message": "it died"}}}, "unavailable"),
    ],
)
async def test_a_forwarded_stream_that_ends_in_an_error_is_not_ok(cluster, log, tmp_path, path, failure, outcome):
    piece = {"choices": [{"delta": {"content": "error"}, "token_ids": [7]}], "error": None}
    stream = "".join(f"data: {data}\n\n" for data in (*map(json.dumps, (piece, piece, failure)), "[DONE]"))

    async def answer(_request, _fields):
        return aiohttp.web.Response(text=stream, content_type="text/event-stream")

    cluster.model, _ = write_chat_model(tmp_path, max_position_embeddings=4096)
    server = await ScriptedServer().start()
    server.on_request = answer
    await add_bridge(cluster, "w", server)
    router = await cluster.add_router(usage_log=str(log))
    async with post(router, path, messages=[{"role": "user", "content": "hi"}], input="hi", stream=True) as reply:
        text = await reply.text()
    assert text.count('"content": "error"') + text.count('"content":"error"') == 2
    assert ("died" if outcome == "unavailable" else "a bad grammar") in text
    (record,) = await read_records(log, 1)
    assert (record["outcome"], record["completion_tokens"]) == (outcome, 2)


async def test_a_forwarded_stream_that_is_read_too_slowly_counts_as_cancelled(cluster, log, tmp_path, monkeypatch):
    events = Relay.events

    async def read_late(relay, shortcut):
        await until(relay._ending.done)
        async for piece in events(relay, shortcut):
            yield piece

    monkeypatch.setattr(Relay, "events", read_late)
    monkeypatch.setattr("warmroute_router.output.relay.MAX_UNREAD_BYTES", 0)
    cluster.model, _ = write_chat_model(tmp_path, max_position_embeddings=4096)
    await add_vllm(cluster, "w")
    router = await cluster.add_router(usage_log=str(log))
    async with post(
        router, "/v1/messages", messages=[{"role": "user", "content": "hi"}], max_tokens=8, stream=True
    ) as got:
        assert "left unread" in await got.text()
    assert [record["outcome"] for record in await read_records(log, 1)] == ["cancelled"]


async def test_the_log_can_be_rotated_and_a_record_that_it_cannot_take_is_logged(cluster, log, caplog):
    with pytest.raises(StartError, match="cannot write --usage-log"):
        await cluster.add_router(usage_log=str(log / "no" / "folder"))
    await cluster.add_worker("w")
    router = await cluster.add_router(usage_log=str(log))
    for _ in range(2):
        await router.client.generate("hi", max_tokens=1)
        await read_records(log, 1)
        log.rename(log.with_suffix(".old"))
    log.mkdir()
    assert await status_of(router, {"x-request-id": "lost"}, prompt="hi", max_tokens=1) == 200
    await until(lambda: caplog.records)
    assert caplog.records[-1].fields["record"]["id"] == "lost"
    assert (await scrape(router))["usage_log_failures_total"] == 1


async def test_a_log_line_carries_the_request_id_in_both_formats(cluster, caplog):
    await cluster.add_worker("w")
    router = await cluster.add_router()
    caplog.set_level(logging.INFO, "warmroute_router.observing")

    async def line_by(formatter):
        caplog.clear()
        caplog.handler.setFormatter(formatter)
        await status_of(router, {"x-request-id": 'a" b'}, prompt="hi", max_tokens=1)
        return await until(lambda: caplog.text)

    as_json, plain = await line_by(JsonFormatter({})), await line_by(PlainFormatter({}))
    assert (json.loads(as_json)["request_id"], json.loads(as_json)["outcome"]) == ('a" b', "ok")
    assert r'request_id="a\" b"' in plain


@pytest.mark.parametrize("formatter", [JsonFormatter({}), PlainFormatter({})], ids=["json", "plain"])
def test_no_text_can_start_a_log_line(formatter):
    text = "a\nERROR b\r\x1b[2J\u2028"
    assert formatter.format(
        logging.makeLogRecord({"msg": text, "levelname": "INFO", "fields": {"f": text}})
    ).isprintable()


async def test_metrics_follow_the_work_and_callers_cannot_add_series(cluster):
    name = 'w"\n\\'
    await cluster.add_worker(name, cache_tokens=64)
    router = await cluster.add_router()
    before = await scrape(router)
    for label in (1, 1, 2, 3):
        await call(router.client, [prompt(label, 40)], streamed=True, max_tokens=4, **GREEDY)
    assert await status_of(router, prompt="hi", model="unheard-of") == 404
    cluster.redis.client.flushall()

    async def republished():
        return (metrics := await scrape(router)).get(("worker_republishes_total", name)) and metrics

    after = await until(republished)
    assert after.keys() == before.keys()
    assert (after.token_sums, after["predicted_cached_tokens_total"]) == ((160, 32, 16), 32)
    assert (after["time_to_first_token_seconds_count"], after["index_lookup_seconds_count"]) == (4, 4)
    assert 0 < after["time_between_tokens_seconds_count"] <= 12
    assert after["worker_evicted_blocks_total", name] >= 2
    await cluster.workers[name].stop()
    await until(lambda: not router.workers)
    assert ("worker_kv_cache_tokens", name) not in await scrape(router)


async def test_index_lag_shows_while_redis_hangs_and_ends_with_it(cluster):
    client = await cluster.start(1)

    async def lag_seconds():
        return (await scrape(cluster.routers[0]))["worker_index_lag_seconds", "worker-0"]

    async def has_caught_up():
        return await lag_seconds() == 0

    cluster.redis.pause()
    await client.generate(prompt(1, 40), max_tokens=1)
    assert await until(lag_seconds) > 0
    cluster.redis.resume()
    await until(has_caught_up)


def test_a_bucket_includes_its_bound():
    timings = Timings(range(1))
    for seconds in (0.5, 1, 1.5, 5, 7):
        timings.add(seconds)
    samples = [(sample.labels.get("le"), sample.value) for sample in timings.to_family("t", "").samples]
    assert samples == [("1.0", 2), ("2.5", 3), ("5.0", 4), ("+Inf", 5), (None, 5), (None, 15)]
