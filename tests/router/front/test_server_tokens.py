"""Routers get a forwarded request's token ids from its servers, and say so where they cannot."""

import asyncio
import json
import shutil

import aiohttp
import pytest
from aiohttp import web

from tests.support.chat import write_chat_model
from tests.support.cluster import QUICK
from tests.support.vllm import ScriptedServer, StandIn, add_bridge, add_vllm
from tests.support.waiting import until
from warmroute.lab.stand_in.server import StandInConfig, _Routes
from warmroute_router.tenants import ApiKey, Tenant
from warmroute_workers.config import EngineConfig

CHAT, RESPONSES, MESSAGES = PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
SYSTEM = "You are a careful agent. " * 8
SCHEMA = {"type": "object", "properties": {"zone": {"type": "string"}}}
FUNCTION = {"type": "function", "name": "weather", "parameters": SCHEMA}
NAMESPACE = {"type": "namespace", "name": "sea", "description": "The sea", "tools": [FUNCTION]}
TOOL = {"name": "weather", "input_schema": SCHEMA}


@pytest.fixture(autouse=True)
def chat_model(cluster, tmp_path):
    cluster.model, _ = write_chat_model(tmp_path, max_position_embeddings=16384)


@pytest.fixture
def questions(monkeypatch):
    """The paths on which stand-ins were asked to render."""
    paths, render = [], _Routes._render

    async def count(routes, request):
        paths.append(request.path)
        return await render(routes, request)

    monkeypatch.setattr(_Routes, "_render", count)
    return paths


def body_for(path, turns=0, task="Go", *, is_agent=False):
    """An agent's has tools that the router lists unlike the server."""
    messages = [{"role": "user", "content": task}]
    for turn in range(turns):
        messages += [{"role": "assistant", "content": f"Step {turn}"}, {"role": "user", "content": "Go on. " * 9}]
    if path == RESPONSES:
        tools = [NAMESPACE, {"type": "web_search"}] if is_agent else [FUNCTION]
        return {"instructions": SYSTEM, "input": messages, "tools": tools, "max_output_tokens": 2}
    if path == MESSAGES:
        tools = [TOOL | {"defer_loading": True} if is_agent else TOOL]
        return {"system": SYSTEM, "messages": messages, "tools": tools, "max_tokens": 2}
    tools = [{"type": "function", "function": {"name": "weather", "defer_loading": is_agent or None}}]
    return {"messages": [{"role": "system", "content": SYSTEM}, *messages], "tools": tools, "max_tokens": 2}


async def post(router, path, fields, key=None):
    headers = {"authorization": f"Bearer {key}"} if key else None
    async with aiohttp.request("POST", router.running.http_url + path, json=fields, headers=headers) as response:
        return response.status, await response.json()


async def run(router, path, fields, key=None):
    status, reply = await post(router, path, fields, key)
    assert status == 200, reply
    return reply["usage"]["prompts"][0]


def is_exact_hit(usage):
    return usage["predicted_cached_tokens"] == usage["cached_tokens"] > 200


def estimates(log):
    return [json.loads(line)["placed_by_messages"] for line in log.read_text().splitlines()]


@pytest.mark.parametrize("relays", [False, True], ids=["direct", "relayed"])
async def test_an_agents_turns_are_exact_from_the_first_and_soon_need_no_question(cluster, questions, relays):
    for name in ("a", "b"):
        await add_vllm(cluster, name, bridge={"relays": relays})
    routers = [await cluster.add_router() for _ in range(2)]
    for path in PATHS:
        await run(routers[0], path, body_for(path, task="Another session", is_agent=True))
        for turn in range(3):
            assert is_exact_hit(await run(routers[1], path, body_for(path, turn, is_agent=True))), (path, turn)
        questions.clear()
        for turn in range(3, 6):
            assert is_exact_hit(await run(routers[1], path, body_for(path, turn, is_agent=True))), (path, turn)
        assert questions == []
    await cluster.until_idle()


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
async def test_without_the_flag_only_unlike_requests_stay_estimates_and_status_names_it(cluster, tmp_path, path):
    await add_vllm(cluster, "w", server={"scale_out": False})
    keys = tuple(ApiKey(Tenant(name, name), name) for name in ("ann", "bob"))
    router = await cluster.add_router(api_keys=keys, usage_log=str(log := tmp_path / "usage"))
    assert router.workers["w"].vllm.notes == []
    for key in ("ann", "bob"):
        await run(router, path, body_for(path), key)
    for _ in range(2):
        agents = await run(router, path, body_for(path, is_agent=True), "ann")
    assert agents["cached_tokens"] > 200
    assert agents["predicted_cached_tokens"] > 0
    for key in ("ann", "bob"):
        assert is_exact_hit(await run(router, path, body_for(path), key))

    await until(lambda: len(estimates(log)) == 6)
    assert estimates(log) == [True] * 4 + [False] * 2
    status = router.workers["w"].vllm
    (note,) = status.notes
    assert f"{path}/render" in note
    assert "--enable-scale-out" in note
    assert status.placed_by_messages == [path]


async def test_without_the_flag_a_chat_is_exact_by_tokenize(cluster):
    await add_vllm(cluster, "w", server={"scale_out": False, "preamble": "Today is Friday."})
    router = await cluster.add_router()
    fields = body_for(CHAT, is_agent=True) | {"reasoning_effort": "high"}
    first = await run(router, CHAT, fields)
    assert is_exact_hit(await run(router, CHAT, fields))
    assert (await post(router, "/tokenize", fields))[1]["count"] == first["prompt_tokens"]
    assert (router.workers["w"].vllm.notes, router.running.router.status().totals.placed_by_messages) == ([], 0)


async def test_servers_that_render_unlike_each_other_make_estimates_and_status_says_why(cluster):
    await add_vllm(cluster, "a")
    await add_vllm(cluster, "b", server={"preamble": "Today is Friday."})
    router = await cluster.add_router()
    turns = [await run(router, CHAT, body_for(CHAT, 2)) for _ in range(3)]
    assert len({turn["worker"] for turn in turns}) == 1
    assert router.running.router.status().totals.placed_by_messages == 3
    assert all("one chat template" in worker.vllm.notes[0] for worker in router.workers.values())


@pytest.mark.parametrize("fault", ["silence", "nonsense", "no ids", "error", "refusal"])
async def test_a_request_runs_whatever_becomes_of_the_question(cluster, monkeypatch, fault):
    async def answer_question(*_):
        if fault == "silence":
            await asyncio.Event().wait()
        text, status = {"nonsense": ("<p>", 200), "no ids": ("{}", 200), "error": ("", 501), "refusal": ("", 400)}[
            fault
        ]
        return web.Response(text=text, status=status)

    async def answer(*_):
        return web.json_response({"usage": {"input_tokens": 9, "output_tokens": 1}})

    if fault == "silence":
        monkeypatch.setattr("warmroute_router.dispatch.asking.PATIENCE_SECONDS", 0.2)
    server = await ScriptedServer().start()
    server.on_question, server.on_request = answer_question, answer
    await add_bridge(cluster, "w", server)
    router = await cluster.add_router()
    for _ in range(2):
        assert (await run(router, MESSAGES, body_for(MESSAGES)))["prompt_tokens"] == 9
    await until(lambda: len(server.questions) == 2)  # No request closes the route for the next.
    assert router.running.router.status().totals.placed_by_messages == 2
    await cluster.until_idle()


@pytest.mark.parametrize("workers", ["outside", "own"])
async def test_explain_and_tokenize_take_all_four_bodies_and_agree_with_what_runs(cluster, workers):
    for name in ("a", "b"):
        await (add_vllm(cluster, name, server={"preamble": "Hi"}) if workers == "outside" else cluster.add_worker(name))
    router = await cluster.add_router()
    bodies = {path: body_for(path, 2, is_agent=workers == "outside") for path in PATHS}
    for path, fields in {**bodies, "/v1/completions": {"prompt": SYSTEM * 2, "max_tokens": 2}}.items():
        await run(router, path, fields)
        _, tokenized = await post(router, "/tokenize", fields)
        (explained,) = (await post(router, "/explain", fields))[1]["prompts"]
        ran = await run(router, path, fields)
        chosen = next(match for match in explained["workers"] if match["worker"] == explained["worker"])
        assert tokenized["count"] == explained["prompt_tokens"] == ran["prompt_tokens"], path
        assert (chosen["worker"], chosen["predicted_cached_tokens"]) == (ran["worker"], ran["cached_tokens"]), path
        by_ids = await run(router, "/v1/completions", {"prompt": tokenized["tokens"], "max_tokens": 1})
        assert by_ids["cached_tokens"] == ran["cached_tokens"] > 200, path
        assert "is_estimate" not in tokenized

    batch = {"prompt": ["one", "three"], "add_special_tokens": False}
    assert [len(ids) for ids in (await post(router, "/tokenize", batch))[1]["tokens"]] == [3, 5]
    assert [each["prompt_tokens"] for each in (await post(router, "/explain", batch))[1]["prompts"]] == [3, 5]
    for route in ("/tokenize", "/explain"):
        for fields in (
            {},
            {"prompt": "a", "input": "a"},
            {"messages": 5},
            {"input": [5]},
            {"messages": [5], "system": 5},
        ):
            assert (await post(router, route, fields))[0] == 400, fields


async def test_explain_and_tokenize_say_when_they_only_estimate(cluster):
    await add_vllm(cluster, "w", server={"scale_out": False})
    router = await cluster.add_router()
    fields = body_for(MESSAGES, is_agent=True)
    (explained,) = (await post(router, "/explain", fields))[1]["prompts"]
    assert "an estimate" in explained["workers"][0]["reason"]
    assert "--enable-scale-out" in explained["workers"][0]["reason"]
    assert (await post(router, "/tokenize", fields))[1]["is_estimate"] is True
    status, reply = await post(router, "/tokenize", {"input": [{"type": "custom_tool_call"}]})
    assert (status, "--enable-scale-out" in reply["error"]["message"]) == (501, True)


@pytest.mark.parametrize("relays", [False, True], ids=["direct", "relayed"])
async def test_a_response_is_booked_to_the_rank_that_vllm_chose(cluster, monkeypatch, relays):
    """The router would go by the cache, to rank 0."""
    worker = await add_vllm(cluster, "w", server={"ranks": 2}, bridge={"relays": relays})
    routers = [await cluster.add_router() for _ in range(2)]
    assert all("lose their affinity" in each.vllm.notes[0] for each in routers[0].workers.values())
    ranks = worker.server.running.ranks

    async def run_on(rank, fields):
        monkeypatch.setattr(_Routes, "_choose_rank", lambda *_: ranks[rank])
        usage = await run(routers[0], RESPONSES, fields)
        assert (usage["worker"], usage["predicted_cached_tokens"]) == (f"w/rank-{rank}", usage["cached_tokens"])
        return usage["cached_tokens"]

    assert await run_on(1, body_for(RESPONSES)) == 0
    assert await run_on(1, body_for(RESPONSES)) > 200
    assert await run_on(0, body_for(RESPONSES, 9)) == 0

    monkeypatch.setattr(_Routes, "_choose_rank", lambda *_: ranks[1])
    endless = body_for(RESPONSES, 10) | {"max_output_tokens": 15_000, "ignore_eos": True}
    caller = asyncio.create_task(post(routers[0], RESPONSES, endless))
    await until(lambda: all([each.in_flight for each in router.workers.values()] == [0, 1] for router in routers))
    caller.cancel()
    await cluster.until_idle()


async def test_a_model_without_a_tokenizer_file_starts_and_routes_exactly(cluster, tmp_path_factory):
    engine = EngineConfig(cluster.model, simulated=True, speeds=QUICK, cache_tokens=65536)
    bare = tmp_path_factory.mktemp("bare") / "model"
    cluster.model = str(shutil.copytree(cluster.model, bare, ignore=shutil.ignore_patterns("tokenizer.json")))
    for name in ("a", "b"):
        worker = await add_bridge(cluster, name, await StandIn(StandInConfig(engine)).start())
    router = await cluster.add_router()
    (note,) = router.workers["a"].vllm.notes
    assert "no tokenizer.json" in note
    completion = {"prompt": SYSTEM * 2, "max_tokens": 20, "temperature": 0}
    for path, fields in {**{path: body_for(path) for path in PATHS}, "/v1/completions": completion}.items():
        await run(router, path, fields)
        assert is_exact_hit(await run(router, path, fields)), path
        assert (await post(router, "/explain", fields))[0] == 200

    async with aiohttp.request("POST", f"{worker.server.url}/v1/completions", json=completion) as response:
        (expected,) = (await response.json())["choices"]
    _, reply = await post(router, "/v1/completions", completion | {"prompt": [SYSTEM * 2] * 2})
    assert [choice["text"] for choice in reply["choices"]] == [expected["text"]] * 2
    assert (len(expected["text"]) > 20, reply["usage"]["completion_tokens"]) == (True, 40)

    for more in ({"echo": True}, {"logprobs": 1}, {"stop": list("abcde")}):
        status, reply = await post(router, "/v1/completions", completion | more)
        assert (status, "no tokenizer.json" in reply["error"]["message"]) == (400, True), more
    assert "no tokenizer.json" in (await post(router, "/detokenize", {"tokens": [5]}))[1]["error"]["message"]
    await cluster.until_idle()
