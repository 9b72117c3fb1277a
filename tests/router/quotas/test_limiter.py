"""Tenants' limits, through real routers and Redis."""

import asyncio
import json
from dataclasses import replace

import grpc
import pytest

from tests.support.chat import write_chat_model
from tests.support.cluster import GREEDY, prompt
from tests.support.observing import read_records
from tests.support.tenants import APIS, CHAT, MESSAGES, ask, chat_body, complete, with_tenants
from tests.support.vllm import add_vllm
from tests.support.waiting import until
from warmroute import AsyncClient
from warmroute_host.settings import ModelEntry
from warmroute_proto.errors import OverloadedError
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_proto.v1.router_pb2_grpc import RouterStub
from warmroute_router.admission import MAX_WAITING_BYTES, Admission
from warmroute_router.tenants import Stake


async def two_routers(cluster, **entries):
    await cluster.add_worker("w")
    return [await cluster.add_router(**with_tenants(**entries)) for _ in range(2)]


@pytest.fixture
async def server(cluster, tmp_path):
    cluster.model, _ = write_chat_model(tmp_path / "model", max_position_embeddings=4096)
    return await add_vllm(cluster, "v")


def budget_at(router):
    return router.running.router.limiter.budgets["ann"]


async def count_served(routers, requests, at_once=10, tokens=20, **fields):
    statuses = []
    for start in range(0, requests, at_once):
        calls = [complete(routers[n % 2], prompt(n, tokens), **fields) for n in range(start, start + at_once)]
        statuses += [answer.status for answer in await asyncio.gather(*calls)]
    assert set(statuses) <= {200, 429}
    return statuses.count(200)


@pytest.mark.parametrize("limit", [7, 100])
async def test_a_limit_on_requests_holds_across_two_routers_for_each_name_under_the_default(cluster, limit):
    routers = await two_routers(cluster, default={"requests_per_minute": limit})
    assert await count_served(routers, limit + 50) == pytest.approx(limit, rel=0.1)
    assert (await complete(routers[0], "Hello", key="bob")).status == 200


async def test_a_limit_on_tokens_is_settled_by_what_was_used(cluster):
    routers = await two_routers(cluster, ann={"tokens_per_minute": 3000})
    first = (await complete(routers[0], prompt(0, 99), temperature=0)).json["choices"][0]["text"]
    answer = await complete(routers[0], prompt(0, 99), temperature=0, max_tokens=2000, stop=[first])
    assert answer.json["usage"]["total_tokens"] == 100
    assert await count_served(routers, 60, tokens=99) == pytest.approx(28, rel=0.1)


async def test_the_keys_of_a_group_share_its_limit(cluster):
    routers = await two_routers(cluster, search={"requests_per_minute": 1})
    assert [(await complete(routers[0], "Hi", key)).status for key in ("web", "indexer", "ann")] == [200, 429, 200]


async def test_concurrency_holds_across_routers_and_a_caller_may_go_straight_to_the_other(cluster):
    routers = await two_routers(cluster, ann={"concurrency": 3}, bob={"concurrency": 1})
    cluster.workers["w"].gate.close()
    calls = [asyncio.create_task(complete(routers[n % 2], prompt(n, 20))) for n in range(12)]
    await until(lambda: sum(call.done() for call in calls) == 9)
    cluster.workers["w"].gate.open()
    assert sorted(answer.status for answer in await asyncio.gather(*calls)) == [200] * 3 + [429] * 9
    assert await count_served(routers, 20, at_once=1, key="bob") == 20


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
async def test_a_request_that_does_not_finish_leaves_nothing_reserved(cluster, ending):
    first, second = await two_routers(cluster, ann={"concurrency": 1, "tokens_per_minute": 2000})
    cluster.workers["w"].gate.close()
    async with AsyncClient(first.running.grpc_address, api_key="ann") as client:
        call = asyncio.create_task(client.generate([prompt(0, 100)], max_tokens=1800, **GREEDY))
        await until(lambda: cluster.workers["w"].gate.is_blocking)
        assert (await complete(second, "Hello")).headers["x-ratelimit-exceeded"] == "concurrency"
        if ending == "cancelled":
            call.cancel()
        else:
            for link in list(first.running.router.model.fleet.links.values()):
                link.close()
        await asyncio.wait([call])
        assert call.cancelled() or call.exception()
    await until(lambda: not budget_at(first).taken.concurrency)
    cluster.workers["w"].gate.open()
    assert (await complete(second, prompt(1, 1800))).status == 200


async def test_without_redis_each_router_enforces_its_part_and_later_they_share_again(cluster):
    routers = await two_routers(cluster, default={"requests_per_minute": 20})
    limiters = [router.running.router.limiter for router in routers]
    await until(lambda: all(limiter.routers == 2 for limiter in limiters))
    cluster.redis.kill()
    assert await count_served(routers, 40) == 20
    assert await count_served(routers[:1] * 2, 20, key="bob") == 10
    cluster.redis.start()
    await until(lambda: all(limiter.is_connected for limiter in limiters))
    await asyncio.gather(*(limiter.exchange("bob") for limiter in limiters))
    assert await count_served(routers[1:] * 2, 20, key="bob") == 10


async def test_far_from_its_limits_a_tenant_waits_for_no_call_to_redis(cluster, monkeypatch):
    router, _ = await two_routers(cluster, ann={"requests_per_minute": 10**4, "concurrency": 1000})
    monkeypatch.setattr(router.running.router.limiter, "exchange", lambda _: asyncio.sleep(1))
    async with asyncio.timeout(9):
        assert await count_served([router] * 2, 20, at_once=1) == 20


@pytest.mark.parametrize("path", APIS)
async def test_each_api_of_a_server_is_refused_with_the_limits_name_and_headers(cluster, server, path, tmp_path):
    entry = {"requests_per_minute": 1, "tokens_per_minute": 1000, "concurrency": 1}
    router = await cluster.add_router(**with_tenants(ann=entry), usage_log=str(tmp_path / "log"))
    assert (await ask(router, "/v1/messages/count_tokens", chat_body(MESSAGES, "Hello"))).status == 200
    served, refused = [await ask(router, path, chat_body(path, "Hello", stream=True)) for _ in range(2)]
    records = await read_records(tmp_path / "log", 2)
    assert [record["outcome"] for record in records] == ["ok", "limited"]
    assert (served.status, served.headers["x-ratelimit-limit-requests"], refused.status) == (200, "1", 429)
    assert "the requests_per_minute limit of 'ann', which is 1" in refused.json["error"]["message"]
    assert 50 < int(refused.headers["retry-after"]) <= 61
    left = 1000 - records[0]["prompt_tokens"] - records[0]["completion_tokens"]
    assert [refused.headers[f"x-ratelimit-remaining-{unit}"] for unit in ("requests", "tokens")] == ["0", str(left)]
    assert ("anthropic-ratelimit-tokens-reset" in refused.headers) == (path == MESSAGES)


async def test_grpc_is_refused_with_the_same_words_and_a_prompt_that_can_never_fit_is_told_so(cluster):
    router, _ = await two_routers(cluster, ann={"tokens_per_minute": 50})
    async with grpc.aio.insecure_channel(router.running.grpc_address) as channel:
        request = pb.GenerateRequest(prompts=[pb.Prompt(token_ids=pb.TokenIds(ids=prompt(0, 51)))])
        with pytest.raises(grpc.aio.AioRpcError, match="alone exceeds the tokens_per_minute limit") as refusal:
            await RouterStub(channel).Generate(request, metadata=[("x-api-key", "ann")])
    trailers = refusal.value.trailing_metadata()
    assert refusal.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert [trailers[name] for name in ("retry-after", "x-should-retry", "x-ratelimit-limit-tokens")] == [
        "60",
        "false",
        "50",
    ]
    assert (await complete(router, prompt(0, 40), max_tokens=500)).status == 200


async def test_a_tenant_sees_and_uses_only_its_models(cluster):
    router, _ = await two_routers(cluster, ann={"models": ("other",)}, bob={"models": ("alias",)})
    refused = await complete(router, "Hello")
    assert (refused.status, (await complete(router, "Hello", "bob", model="toy")).status) == (404, 200)
    assert "may not use 'toy'; the models of 'ann' are 'other'" in refused.text
    assert (await ask(router, "/explain", {"prompt": "Hello"})).status == 404
    assert (await ask(router, "/detokenize", {"tokens": [5]})).status == 404
    assert [len((await ask(router, "/v1/models", key=key)).json["data"]) for key in ("ann", "bob")] == [0, 2]


async def test_a_forbidden_model_is_refused_for_good_even_while_it_is_away(cluster):
    await cluster.add_worker("w")
    given = with_tenants(ann={"models": ("toy",)}, bob={"models": ("away",)})
    given["settings"].models["away"] = ModelEntry(aliases=("claude-*",))
    router = await cluster.add_router(**given)
    for path in (*APIS, "/v1/completions", "/v1/embeddings", "/tokenize"):
        answers = [await ask(router, path, {"model": "claude-1", "prompt": "Hi"}, key) for key in ("ann", "bob")]
        assert [answer.status for answer in answers] == [404, 503], path
        assert "may not use 'away'; the models of 'ann' are 'toy'" in answers[0].text
    assert (await complete(router, "Hello", model="typo")).text.count("the models of 'ann' are 'toy'") == 1


async def test_a_priority_above_a_tenants_best_is_lowered_here_and_for_the_server(cluster, server, monkeypatch):
    router = await cluster.add_router(**with_tenants(ann={"best_priority": 3}))
    (link,) = router.running.router.model.fleet.links.values()
    sent, submit = [], link.submit
    monkeypatch.setattr(link, "submit", lambda prompt, *rest: sent.append(prompt) or submit(prompt, *rest))
    await ask(router, CHAT, chat_body(CHAT, "Hello", priority=-1000))
    for key, priority in (("ann", 0), ("ann", 9), ("bob", -7)):
        await complete(router, "Hello", key, priority=priority)
    del sent[:-4]  # The router may first have asked the server for token ids.
    assert [prompt.priority for prompt in sent] == [3, 3, 9, -7]
    assert b'"priority":3' in sent[0].forward.body
    for path in APIS:
        for key, wanted in (("ann", 3), ("bob", None)):  # Saying nothing asks for 0.
            await ask(router, path, chat_body(path, "Hello"), key)
            assert json.loads(sent[-1].forward.body).get("priority") == wanted


async def test_a_changed_limit_counts_what_was_spent_under_the_old_one(cluster):
    router, _ = await two_routers(cluster, ann={"requests_per_minute": 2})
    assert await count_served([router] * 2, 10) == 2
    router.running.reconfigure(replace(router.running.config, **with_tenants(ann={"requests_per_minute": 5})))
    assert await count_served([router] * 2, 10) == 3


@pytest.mark.parametrize("model", ["", "one of several"])
@pytest.mark.parametrize("size", [0, MAX_WAITING_BYTES // 50])
def test_a_flood_leaves_others_room_to_wait(model, size):
    admission = Admission(100)

    def flood():
        while True:
            admission.admit(model, Stake("ann")).hold(size)

    with pytest.raises(OverloadedError):
        flood()
    for _ in range(3):
        admission.admit(model, Stake("bob")).hold(size // 2)
    assert admission.waiting_requests > 25
