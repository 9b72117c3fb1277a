"""A bridge between a router and a server, from discovery to faults."""

import asyncio
import json
import random
from dataclasses import replace
from urllib.parse import urlsplit

import aiohttp
import pytest
from aiohttp import web

from tests.support.cluster import GREEDY, collect, prompt
from tests.support.models import write_description, write_simulated_adapter
from tests.support.vllm import (
    ScriptedServer,
    StandIn,
    add_bridge,
    add_vllm,
    completion_stream,
    event_stream,
    removed,
    stored,
)
from tests.support.waiting import until
from warmroute import RequestError
from warmroute_index.layout import DraftMode
from warmroute_proto.errors import StartError
from warmroute_workers.bridge.mirror import translation


async def counts(client, prompts, **options):
    usage = (await client.generate(prompts, max_tokens=2, **GREEDY, **options)).usage
    return [(each.cached_tokens, each.predicted_cached_tokens, each.worker) for each in usage.prompts]


async def post(router, **fields):
    async with aiohttp.request("POST", f"{router.running.http_url}/v1/completions", json=fields) as response:
        return response.status, await response.text()


@pytest.fixture(params=[False, True], ids=["direct", "relayed"])
async def scripted(cluster, request):
    server = await ScriptedServer().start()
    await add_bridge(cluster, "w", server, relays=request.param)
    await server.until_subscribed()
    await cluster.add_router()
    return server


async def test_each_rank_is_a_worker_and_a_list_of_prompts_reports_the_sum(cluster, tmp_path):
    adapters = (("tuned", write_simulated_adapter(tmp_path)),)
    settings = {"server": {"ranks": 2, "api_key": "secret"}, "bridge": {"api_key": "secret"}}
    await add_vllm(cluster, "w", block_tokens=32, adapters=adapters, **settings)
    router = await cluster.add_router()
    status = await router.client.status()
    assert (status.models, status.adapters) == (["toy", "alias", "theirs"], ["tuned"])
    assert [(w.name, w.block_size) for w in status.workers] == [("w/rank-0", 32), ("w/rank-1", 32)]

    for options in ({}, {"model": "tuned"}, {"model": "theirs", "cache_salt": "s"}):
        prompts = [prompt(0, 200), prompt(1, 300)]
        (*_, first), (*_, second) = cold = await counts(router.client, prompts, **options)
        assert [cached for cached, *_ in cold] == [0, 0]
        assert first != second
        assert await counts(router.client, prompts, **options) == [(192, 192, first), (288, 288, second)]
    assert (await router.client.generate(prompts, n=3)).usage.cached_tokens == 480
    await cluster.until_idle()


@pytest.mark.parametrize(
    ("layer", "engine", "bridge"),
    [
        ("sliding_attention", {}, {}),
        ("linear_attention", {"block_tokens": 64, "hash_unit_tokens": 16}, {}),
        ("linear_attention", {"draft": "head"}, {}),
        ("full_attention", {"draft": "head", "draft_cache": "drop"}, {"draft_mode": "drop"}),
    ],
)
async def test_predictions_are_exact_on_hybrids_that_evict(cluster, tmp_path, layer, engine, bridge):
    model = write_description(tmp_path, layer_types=["full_attention", layer], sliding_window=40, model_type="toy")
    bridge = {name: DraftMode(value) for name, value in bridge.items()}
    worker = await add_vllm(cluster, "w", model=model, cache_tokens=4096, bridge=bridge, **engine)
    client = (await cluster.add_router()).client
    rng, seen = random.Random(0), []
    for _ in range(30):
        seen += await counts(client, [prompt(rng.randrange(8), rng.choice([100, 300, 430, 700]))])
    assert worker.member.layout.draft_mode == worker.server.core.cache.layout.draft_mode
    assert [cached for cached, *_ in seen] == [predicted for _, predicted, _ in seen]
    assert sum(cached > 0 for cached, *_ in seen) > 3


async def test_a_server_that_lacks_things_is_told_the_flags_and_still_gets_its_prompts_back(cluster):
    await add_vllm(cluster, "bare", server={"events_port": None, "prompt_tokens_details": False})
    await add_vllm(cluster, "live", server={"replay_port": None})
    router = await cluster.add_router()
    bare, live = (router.workers[name].vllm for name in ("bare", "live"))
    assert (bare.cache_known_from, live.cache_known_from) == ("requests", "events")
    assert "--kv-events-config" in bare.notes[0]
    assert "--enable-prompt-tokens-details" in bare.notes[1]
    assert ["replay_endpoint" in note for note in live.notes] == [True]

    prompts = [prompt(0, 100), prompt(1, 100)]
    cold = await counts(router.client, prompts)
    warm = await counts(router.client, prompts)
    assert [worker for *_, worker in warm] == [worker for *_, worker in cold]
    assert set(warm) == {(None, 96, "bare"), (96, 96, "live")}


async def test_a_server_without_full_attention_whose_stores_skip_blocks_is_known_from_requests(cluster):
    server, token_ids = await ScriptedServer().start(), prompt(0, 100)
    worker = await add_bridge(cluster, "w", server)
    await server.until_subscribed()
    await server.publish([stored([6], token_ids[:96], kv_cache_spec_kind="mamba")])
    await worker.until_published()
    router = await cluster.add_router()
    assert [await counts(router.client, [token_ids]) for _ in range(2)] == [[(0, 0, "w")], [(0, 96, "w")]]
    assert router.workers["w"].vllm.cache_known_from == "requests"
    assert "without full attention" in router.workers["w"].vllm.notes[-1]


async def test_given_endpoints_win_and_events_that_never_come_are_done_without(cluster):
    nowhere = ScriptedServer()
    await add_vllm(cluster, "w", server={"replay_port": None}, bridge={"events": nowhere.endpoint})
    router = await cluster.add_router()
    assert [await counts(router.client, [prompt(0, 100)]) for _ in range(2)] == [[(0, 0, "w")], [(96, 96, "w")]]
    assert router.workers["w"].vllm.cache_known_from == "requests"
    assert nowhere.endpoint in router.workers["w"].vllm.notes[-1]


async def test_a_wrong_key_is_named_at_start(cluster):
    with pytest.raises(StartError, match="wants another --vllm-api-key"):
        await add_vllm(cluster, "w", server={"api_key": "secret"}, bridge={"api_key": "guess"})


async def test_a_stream_moves_on_when_its_server_dies_and_the_server_returns_empty_with_new_settings(cluster):
    workers = {name: await add_vllm(cluster, name) for name in ("a", "b")}
    router = await cluster.add_router()
    whole = await router.client.generate([prompt(0, 100)], max_tokens=60, **GREEDY)
    name = whole.usage.prompts[0].worker
    server = workers[name].server

    async def until_killed():
        async for chunk in router.client.stream([prompt(0, 100)], max_tokens=60, **GREEDY):
            if name in router.workers:
                server.gate.close()
                await server.stack.aclose()
                server.gate.open()
                await until(lambda: name not in router.workers)
            yield chunk

    ((token_ids, text, _),), usage = await collect(until_killed())
    assert (token_ids, text, usage.cached_tokens) == (whole.choices[0].token_ids, whole.choices[0].text, None)

    config = replace(
        server.config, port=urlsplit(server.url).port, engine=replace(server.config.engine, block_tokens=32)
    )
    workers[name].server = await StandIn(config).start()
    await until(lambda: name in router.workers)
    assert router.workers[name].block_size == 32
    matches = (await router.client.explain([prompt(0, 100)])).prompts[0].workers
    assert [match.matched_tokens for match in matches if match.worker == name] == [0]
    await cluster.until_idle()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("status", [400, 422, 429, 500])
async def test_an_upstream_error_keeps_its_status_and_message(cluster, scripted, status, stream):
    async def refuse(*_):
        return web.json_response({"error": {"message": "field: not today"}}, status=status)

    scripted.on_request = refuse
    got, body = await post(cluster.routers[0], prompt=[5], stream=stream)
    assert (got, json.loads(body)["error"]["message"]) == (status, "field: not today")


@pytest.mark.parametrize(
    ("data", "code", "message"),
    [
        ('{"error": {"message": "no such id", "code": 400}}', "INVALID_ARGUMENT", "no such id"),
        ("[DONE]", "UNAVAILABLE", "ended early"),
        ('{"usage": {"prompt_tokens_details": {"cached_tokens": -1}}}', "INTERNAL", "cannot use vLLM's reply"),
        ("nonsense", "INTERNAL", "cannot use vLLM's reply"),
    ],
)
async def test_a_stream_that_goes_wrong_ends_its_job(cluster, scripted, data, code, message):
    async def answer(*_):
        return event_stream(data)

    scripted.on_request = answer
    with pytest.raises(RequestError, match=message) as caught:
        await cluster.routers[0].client.generate([[5]])
    assert caught.value.code().name == code
    await cluster.until_idle()


async def test_a_connection_that_the_server_closes_while_idle_fails_no_request(cluster, scripted):
    used, closed = set(), []

    async def close_if_reused(request, _):
        if request.transport in used:
            closed.append(request.transport.close())
            await asyncio.Future()
        used.add(request.transport)
        return completion_stream([7], 0)

    scripted.on_request = close_if_reused
    for _ in range(4):
        assert (await post(cluster.routers[0], prompt=[[5], [6]], max_tokens=1))[0] == 200
    assert closed


async def test_the_server_gets_token_ids_a_derived_salt_and_no_more_tokens_than_fit(cluster, scripted):
    await cluster.routers[0].client.generate(["hello"], max_tokens=5000, cache_salt="tenant/a")
    ((_, fields),) = scripted.requests
    assert (len(fields["prompt"]), fields["max_tokens"], fields["model"]) == (5, 1019, "m")
    assert fields["stream_options"] == {"include_usage": True}
    assert bytes.fromhex(fields["cache_salt"])
    with pytest.raises(RequestError, match="context of 1024"):
        await cluster.routers[0].client.generate([prompt(0, 1024)])


async def test_a_mirror_keeps_only_the_latest_of_the_turns_whose_blocks_it_has_seen(cluster):
    router = await cluster.add_router()
    worker = await add_vllm(cluster, "a")
    for tokens in (40, 80, 120):
        await counts(router.client, [prompt(0, 120)[:tokens]])
    assert [kept.tokens for kept in worker.bridge.workers[0].cache._recent._finished] == [120]


async def test_an_idle_servers_index_figures_reach_the_router(cluster):
    router = await cluster.add_router()
    worker = await add_vllm(cluster, "a", bridge={"is_beside_router": True})
    (state,) = await until(lambda: list(router.running.router.model.fleet.links))
    publisher = worker.bridge.workers[0].service.publisher
    for republishes in (1, 2, 3):  # The first may travel with other news.
        publisher.republishes = republishes
        await until(lambda: state.report.republishes == publisher.republishes)


async def test_what_an_event_shows_is_told_without_waiting_for_a_poll(cluster, scripted, monkeypatch):
    monkeypatch.setattr("warmroute_workers.bridge.bridge._DISCOVERY_POLLS", 10**9)
    await scripted.publish([stored([1], prompt(0, 16), group_idx=0, kv_cache_spec_kind="full_attention")])
    await scripted.publish([stored([1], prompt(0, 16), group_idx=1, kv_cache_spec_kind="novel")])
    await until(lambda: "leave out its novel layers" in str(cluster.routers[0].workers["w"].vllm.notes))


@pytest.mark.parametrize("fault", ["payload", "event", "our own"])
async def test_after_a_malformed_event_nothing_doubtful_is_claimed_and_the_bridge_goes_on(
    cluster, scripted, monkeypatch, fault
):
    router = cluster.routers[0]

    async def matched(label):
        return (await router.client.explain([prompt(label, 40)])).prompts[0].workers[0].matched_tokens

    await scripted.publish([stored([1, 2], prompt(0, 32))])
    await until(lambda: matched(0))
    if fault == "our own":
        monkeypatch.setattr(translation.Translator, "_remove", None)
    await scripted.send([b"no number"])
    await scripted.publish({"payload": b"\xc1", "event": [removed("two")], "our own": [removed(2)]}[fault])
    await scripted.publish([stored([3], prompt(1, 16))])
    await until(lambda: matched(1))
    assert await matched(0) == 0
    await until(lambda: router.workers["w"].vllm.malformed_events == 2)
