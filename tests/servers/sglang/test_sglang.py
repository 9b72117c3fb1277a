"""Finding and calling SGLang. No real server stands behind these tests."""

import json
from itertools import product

import aiohttp
import pytest
from aiohttp import web

from tests.support.chat import write_chat_model
from tests.support.cluster import prompt
from tests.support.other_servers import ScriptedSglang, add_other
from tests.support.vllm import add_bridge, completion_stream, event_stream, stored, until_current
from tests.support.waiting import until
from warmroute_index.tiers import Tier


async def post(router, path, **fields):
    async with aiohttp.request("POST", f"{router.running.http_url}{path}", json=fields) as reply:
        return reply.status, await reply.text()


async def test_its_settings_are_found_and_status_names_what_it_lacks(cluster):
    windows = [{"memory_usage": {"token_capacity_swa": 4096}}]
    servers = {
        "bare": ScriptedSglang(kv_events=None, enable_cache_report=False),
        "tiered": ScriptedSglang(64, enable_hierarchical_cache=True, internal_states=windows),
        "states": ScriptedSglang(5, uses_mamba_radix_cache=True),
    }
    for name, server in servers.items():
        await add_bridge(cluster, name, await server.start())
    workers = (await cluster.add_router()).workers
    assert [(workers[name].engine, workers[name].block_size) for name in servers] == [
        ("sglang", b) for b in (16, 64, 20)
    ]
    no_events, no_counts = workers["bare"].vllm.notes
    assert ("--kv-events-config" in no_events, "--enable-cache-report" in no_counts) == (True, True)
    assert "--enable-hierarchical-cache" in workers["bare"].vllm.hints[0]
    assert [space.tier for space in cluster.workers["tiered"].member.tiers] == [Tier.HOST]
    for name in ("tiered", "states"):
        assert ["upper bound" in note for note in workers[name].vllm.notes] == [True]


@pytest.mark.parametrize("info", [{"enable_flexkv": True}, {"radix_cache_backend": "flexkv"}])
async def test_status_warns_of_a_cache_that_all_tenants_share(cluster, info):
    await add_bridge(cluster, "w", await ScriptedSglang(**info).start())
    (note,) = (await cluster.add_router()).workers["w"].vllm.notes
    assert "FlexKV ignores cache_salt" in note


async def test_each_rank_is_a_worker_with_its_own_load_and_is_named_in_calls(cluster):
    server = ScriptedSglang(dp_size=1, attn_dp_size=2, kv_events=None)
    server.loads = [{"dp_rank": 0, "token_usage": 0.5}, {"dp_rank": 1}]
    await add_bridge(cluster, "w", await server.start())
    router = await cluster.add_router()
    assert {name: each.kv_pinned_tokens for name, each in router.workers.items()} == {"w/rank-0": 32768, "w/rank-1": 0}
    (usage,) = (await router.client.generate([prompt(0, 40)], max_tokens=1)).usage.prompts
    assert usage.worker == f"w/rank-{server.requests[-1][0].headers['X-Data-Parallel-Rank']}"


async def test_an_adapters_pages_and_a_storage_owners_are_kept_apart(cluster):
    server = ScriptedSglang(16)
    server.models["data"].append({"id": "a", "parent": "m"})
    await add_bridge(cluster, "w", await server.start())
    await server.until_subscribed()
    router = await cluster.add_router()
    ids = prompt(0, 40)
    await server.publish([stored([-1, -2], ids[:32], lora_name="a"), stored([3], ids[:16], ownership="mooncake")])
    await until_current(cluster)
    usages = [(await router.client.generate([ids], max_tokens=1, model=name)).usage for name in ("a", "toy")]
    assert [usage.prompts[0].predicted_cached_tokens for usage in usages] == [32, 0]
    assert [fields["model"] for _, fields in server.requests] == ["m:a", "m"]


async def test_several_samples_are_billed_the_hit_from_before_it_computed_their_prompt(cluster):
    server = ScriptedSglang()

    async def answer(_, fields):
        return completion_stream([7], 39 if len(server.requests) > 1 else 0)

    server.on_request = answer
    await add_bridge(cluster, "w", await server.start())
    router = await cluster.add_router()
    reply = await router.client.generate([prompt(0, 40)], max_tokens=1, n=2, seed=5, temperature=1.0)
    assert (reply.usage.cached_tokens, len(reply.choices)) == (0, 2)
    assert sorted(fields["seed"] for _, fields in server.requests[1:]) == [5, 6]


async def test_a_completions_fields_go_by_its_names_or_are_refused(cluster):
    server = await ScriptedSglang().start()
    await add_bridge(cluster, "w", server)
    router = await cluster.add_router()
    schema = {"type": "object"}
    wish = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    status, _ = await post(router, "/v1/completions", prompt=[5], max_tokens=1, response_format=wish, min_p=0.1)
    sent = server.requests[-1][1]
    assert (status, json.loads(sent["json_schema"]), sent["min_p"], sent["top_k"]) == (200, schema, 0.1, -1)
    for fields in ({"logprobs": 1}, {"prompt_logprobs": 1}, {"structured_outputs": {"choice": ["a"]}}):
        status, text = await post(router, "/v1/completions", prompt=[5], **fields)
        assert (status, next(iter(fields)) in text) == (400, True), text
    assert len(server.requests) == 1


async def test_fields_that_would_bypass_the_cache_or_the_router_are_refused_on_every_api(cluster):
    server = await ScriptedSglang().start()
    await add_bridge(cluster, "w", server)
    router = await cluster.add_router()
    messages = [{"role": "user", "content": "Hi"}]
    bodies = {"completions": {"prompt": "Hi"}, "responses": {"input": "Hi"}, "embeddings": {"input": "Hi"}}
    fields = ("extra_key", "lora_path", "input_ids", "bootstrap_host", "rid", "custom_params", "custom_logit_processor")
    paths = ("completions", "chat/completions", "responses", "messages", "embeddings")
    for path, field in [*product(paths, fields), ("responses", "request_id")]:
        status, text = await post(router, f"/v1/{path}", **bodies.get(path, {"messages": messages}), **{field: "x"})
        assert (status, field in text) == (400, True), (path, text)
    assert not server.requests


@pytest.mark.parametrize("reports", [True, False])
async def test_a_cold_message_has_a_hit_of_zero_though_it_leaves_that_out(cluster, reports):
    async def answer(_, fields):
        usage = {"input_tokens": 9, "output_tokens": 0}
        last = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 0}}
        events = [{"type": "message_start", "message": {"usage": usage}}, last, {"type": "message_stop"}]
        return event_stream(*map(json.dumps, events)) if fields["stream"] else web.json_response({"usage": usage})

    server = ScriptedSglang(enable_cache_report=reports)
    server.on_request = answer
    await add_bridge(cluster, "w", await server.start())
    router = await cluster.add_router()
    for stream in (False, True):
        _, text = await post(router, "/v1/messages", messages=[{"role": "user", "content": "Hi"}], stream=stream)
        assert f'"prompt_tokens":9,"cached_tokens":{"0" if reports else "null"}' in text


async def test_a_streamed_chat_is_rendered_by_the_server_and_its_next_turn_hits(cluster, tmp_path):
    cluster.model, _ = write_chat_model(tmp_path)
    await add_other(cluster, "sglang", "w")
    router = await cluster.add_router()
    messages = [{"role": "user", "content": "When does the ferry leave? " * 20}]
    counts = []
    for _ in range(2):
        options = {"stream": True, "stream_options": {"include_usage": True}}
        status, text = await post(router, "/v1/chat/completions", messages=messages, max_tokens=3, **options)
        assert status == 200, text
        (used,) = json.loads(text.split("data: ")[-2])["usage"]["prompts"]
        counts.append((used["cached_tokens"], used["predicted_cached_tokens"]))
        messages = [*messages, {"role": "assistant", "content": "Soon."}, {"role": "user", "content": "And then?"}]
    assert counts[0] == (0, 0)
    assert counts[1][0] == counts[1][1] > 64
    await until(lambda: router.is_idle)
    assert router.running.router.status().totals.placed_by_messages == 0
