"""Each reason for a miss is made to happen."""

import asyncio
import random

import pytest

from tests.support.chat import write_chat_model
from tests.support.observing import read_records, scrape
from tests.support.tenants import APIS, CHAT, MESSAGES, RESPONSES, ask, chat_body, complete, with_tenants
from tests.support.vllm import add_vllm
from tests.support.waiting import until
from warmroute import AsyncClient, RequestError
from warmroute_router.misses import memory

TENANTS = with_tenants(ops={"admin": True})


def ids(seed, count):
    return random.Random(seed).choices(range(300, 1800), k=count)


def words(seed, count=60):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghijklmnop", k=4)) for _ in range(count))


async def why(router, answer, key="ann"):
    assert answer.status == 200, answer.text
    (prompt,) = (await ask(router, f"/requests?id={answer.id}", key=key)).json["prompts"]
    return prompt


async def reason_of(router, prompt, key="ann", **fields):
    found = await why(router, await complete(router, prompt, key, **fields), key)
    return found["miss_reason"], found["lost_tokens"]


@pytest.fixture
async def router(cluster, tmp_path):
    await cluster.add_worker("w", cache_tokens=1024)
    return await cluster.add_router(**TENANTS, usage_log=str(tmp_path / "log"))


async def test_new_text_is_new_and_a_conversation_that_goes_on_has_no_reason(router, tmp_path):
    first = ids(0, 200)
    turns = [first, first, first + ids(1, 400), first[:150] + ids(2, 40), first[:48] + ids(3, 200), [5, 6]]
    expected = ["new", None, None, None, "new", "new"]
    assert [await reason_of(router, turn) for turn in turns] == [(reason, 0) for reason in expected]
    records = await read_records(tmp_path / "log", len(turns))
    assert [record["prompts"][0]["miss_reason"] for record in records] == expected


async def test_the_same_text_is_new_to_another_tenant_and_under_another_salt(router):
    await complete(router, ids(0, 200))
    for prompt in (ids(0, 200), [7, *ids(0, 200)]):
        assert await reason_of(router, prompt, "bob", cache_salt=str(prompt[0])) == ("new", 0)
    assert await reason_of(router, [8, *ids(0, 200)], "ops") == ("new", 0)


@pytest.mark.parametrize(("at", "replacement"), [(3, [9]), (40, [9, 9, 9]), (250, [])])
async def test_a_change_is_found_wherever_it_is_and_however_it_shifts_the_rest(router, at, replacement):
    first = ids(0, 400)
    await complete(router, first)
    found = await why(router, await complete(router, first[:at] + replacement + first[at + 1 :] + ids(1, 100)))
    assert (found["miss_reason"], found["changed_block"]) == ("changed", at // 16)
    assert found["lost_tokens"] == pytest.approx(400 - at, abs=80)


@pytest.mark.parametrize("on_server", [False, True])
@pytest.mark.parametrize("path", APIS)
async def test_a_clock_in_the_system_prompt_is_named_on_every_api(cluster, tmp_path, path, on_server):
    cluster.model, _ = write_chat_model(tmp_path, max_position_embeddings=4096)
    await (add_vllm(cluster, "v") if on_server else cluster.add_worker("w"))
    router = await cluster.add_router(**TENANTS)

    async def turn(clock, *seeds):
        body = chat_body(path, *map(words, seeds), system=f"{words(0, 20)} It is {clock}. {words(1)}", stream=True)
        return await why(router, await ask(router, path, body))

    assert [(await turn("9:59", *range(2, last)))["miss_reason"] for last in (3, 5)] == ["new", None]
    found = await turn("10:00", *range(2, 7))
    system = {CHAT: "messages[0]", RESPONSES: "instructions", MESSAGES: "system"}[path] if on_server else "messages[0]"
    assert (found["miss_reason"], found["changed_message"]) == ("changed", system)
    assert found["changed_block"] == found["cached_tokens"] // 16 > 0
    assert f"in {system}, from block {found['changed_block']} on" in found["reason"]
    edited = await turn("10:00", 2, 3, 14, 15, 16)
    message = {RESPONSES: "input[2]", MESSAGES: "messages[2]"}.get(path, "messages[3]") if on_server else "messages[3]"
    assert (edited["miss_reason"], edited["changed_message"]) == ("changed", message)


async def test_evicted_blocks_are_counted_for_the_page_and_the_metrics(router):
    for seed in range(3):
        await complete(router, ids(seed, 801))
    assert await reason_of(router, ids(0, 801)) == ("evicted", 800)
    misses = [(await ask(router, "/requests", key=key)).json["misses"] for key in ("ann", "ops", "bob")]
    assert (misses[1], misses[2]) == (misses[0], [])
    assert {miss["reason"]: miss["prompts"] for miss in misses[0]} == {"evicted": 1, "new": 3}
    assert misses[0][0]["lost_prefill_seconds"] == (await scrape(router))["lost_prefill_seconds_total", "evicted"] > 0


async def test_a_prompt_that_ran_beside_its_busy_holder_is_busy(cluster, router):
    await complete(router, ids(0, 65))
    await cluster.add_worker("idle")
    cluster.workers["w"].gate.close()
    long = asyncio.create_task(complete(router, ids(0, 64) + ids(1, 900)))
    await until(lambda: cluster.workers["w"].gate.is_blocking)
    holder = next(worker for worker in router.running.router.workers if worker.member.name == "w")
    holder.prefills.add("a long prompt", 60, holder.prefills.done_at)
    assert await reason_of(router, ids(0, 65)) == ("busy", 64)
    cluster.workers["w"].gate.open()
    await long


@pytest.mark.parametrize("successor", ["w", "other"])
async def test_a_prompt_whose_worker_has_gone_or_restarted_is_worker_lost(cluster, router, successor):
    await complete(router, ids(0, 65))
    await cluster.workers.pop("w").stop()
    await until(lambda: not router.workers)
    await cluster.add_worker(successor)
    assert await reason_of(router, ids(0, 65)) == ("worker_lost", 64)


async def test_a_prompt_that_was_placed_blind_is_index_down(cluster):
    for name in "ab":
        await cluster.add_worker(name)
    router = await cluster.add_router(**TENANTS, policy="round-robin")
    await complete(router, ids(0, 65))
    cluster.redis.kill()
    assert await reason_of(router, ids(0, 65)) == ("index_down", 64)


async def test_a_prompt_that_another_router_may_have_served_is_unknown(cluster, router):
    other = await cluster.add_router(**TENANTS)
    for seed in range(3):
        await complete(other, ids(seed, 801), max_tokens=20, ignore_eos=True)
    assert await reason_of(router, ids(0, 801)) == ("unknown", 0)
    assert await reason_of(router, ids(0, 801)) == (None, 0)


async def test_an_id_means_the_callers_newest_request_and_only_an_admin_finds_anothers(router):
    for _ in range(2):
        await ask(router, "/v1/completions", {"prompt": ids(0, 65), "max_tokens": 1}, **{"x-request-id": "a b&c"})
    for key in ("ann", "ops"):
        async with AsyncClient(router.running.grpc_address, api_key=key) as client:
            past = await client.explain_request("a b&c")
        assert (past.key_name, past.prompts[0].cached_tokens, past.prompts[0].miss_reason) == ("ann", 64, None)
    async with AsyncClient(router.running.grpc_address, api_key="bob") as client:
        with pytest.raises(RequestError, match="no recent request has the id 'a b&c'"):
            await client.explain_request("a b&c")
    assert (await ask(router, "/requests?id=a+b%26c")).json["id"] == "a b&c"


async def test_memory_is_bounded_and_a_flood_forgets_only_its_own(router, monkeypatch):
    monkeypatch.setattr(memory, "MAX_BYTES", 20_000)
    await complete(router, ids(0, 65))
    for seed in range(1, 30):
        await complete(router, ids(seed, 200), "bob")
    kept = router.running.router.model._dispatcher.misses.memory
    assert kept.size_bytes <= 20_000
    assert len(kept.of("bob").by_sample) <= 80
    assert await reason_of(router, ids(0, 65)) == ("evicted", 64)
