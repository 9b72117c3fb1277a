"""The two legs of a split prompt, with the hand-off that real vLLM 0.32.0 gave."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web

from tests.support.chat import write_chat_model
from tests.support.cluster import prompt
from tests.support.commands import run
from tests.support.vllm import ScriptedServer, add_bridge, completion_stream, event_stream, open_event_stream
from tests.support.waiting import until
from warmroute.cli.display import show_explanation
from warmroute_host.settings import Role
from warmroute_router.dispatch import prefill_leg

HANDOFF = {
    "do_remote_prefill": True,
    "do_remote_decode": False,
    "remote_block_ids": [[1, 2, 3, 7, 8]],
    "remote_engine_id": "670262ef-e7b0-4376-9e30-52e2e16c1c1e",
    "remote_request_id": "cmpl-b704600cbc100bb9-0-b7baf5ca",
    "remote_host": "127.0.0.1",
    "remote_port": 5601,
    "tp_size": 1,
    "remote_num_tokens": 140,
    "remote_prefill_cached_tokens": 96,
}
NIXL = '\nvllm:nixl_num_failed_transfers_total{engine="0"} 0.0'
FAILURE = '{"error": {"message": "Internal server error", "type": "InternalServerError", "code": 500}}'
LONG = prompt(0, 6000)


class Server(ScriptedServer):
    def __init__(self, on_request, *, has_nixl=True):
        super().__init__()
        self.metrics += NIXL * has_nixl
        self.models = {"data": [{"id": "m", "max_model_len": 16384}]}
        self.on_request = on_request

    async def _handle(self, request):
        fields = await request.json() if request.method == "POST" else {}
        if "do_remote_prefill" not in fields.get("kv_transfer_params", ()):
            return await super()._handle(request)
        self.requests.append((request, fields))
        return await self.on_request(request, fields)

    @property
    def transfers(self):
        return [fields.get("kv_transfer_params") for _, fields in self.requests]


async def hand_over(*_):
    return web.json_response({"kv_transfer_params": HANDOFF})


async def decode(request, fields):
    cached_tokens = fields.get("kv_transfer_params", {}).get("remote_prefill_cached_tokens", 0)
    if request.path == "/v1/completions":
        return completion_stream([7], cached_tokens)
    usage = {"prompt_tokens": 6000, "prompt_tokens_details": {"cached_tokens": cached_tokens}}
    return web.json_response({"usage": usage})


@pytest.fixture(autouse=True)
def long_model(cluster, tmp_path):
    cluster.model, _ = write_chat_model(tmp_path, max_position_embeddings=16384)


async def start(cluster, on_prefill=hand_over, on_decode=decode, *, relays=False, has_nixl=True):
    prefiller, decoder = Server(on_prefill, has_nixl=has_nixl), Server(on_decode)
    await add_bridge(cluster, "p", await prefiller.start(), role=Role.PREFILL, relays=relays)
    await add_bridge(cluster, "d", await decoder.start(), relays=relays)
    return await cluster.add_router(), prefiller, decoder


@pytest.mark.parametrize("relays", [False, True], ids=["direct", "relayed"])
async def test_the_handoff_goes_unchanged_to_the_decoder_and_the_first_legs_count_is_billed(cluster, relays):
    router, prefiller, decoder = await start(cluster, relays=relays)
    (used,) = (await router.client.generate([LONG], max_tokens=9)).usage.prompts
    assert (used.worker, used.cached_tokens) == ("d", 96)
    ((_, first),), ((_, second),) = prefiller.requests, decoder.requests
    assert (first["max_tokens"], first["stream"], "stream_options" in first) == (1, False, False)
    assert first["kv_transfer_params"] == {"do_remote_decode": True, "do_remote_prefill": False}
    assert (second["max_tokens"], second["kv_transfer_params"], second["prompt"]) == (9, HANDOFF, first["prompt"])
    await cluster.until_idle()


@pytest.mark.parametrize(
    ("path", "limit"),
    [
        ("/v1/chat/completions", "max_completion_tokens"),
        ("/v1/responses", "max_output_tokens"),
        ("/v1/messages", "max_tokens"),
    ],
)
async def test_a_forwarded_request_is_split_with_its_own_limit_on_the_second_leg_only(cluster, path, limit):
    router, prefiller, decoder = await start(cluster)
    said = {"input" if "responses" in path else "messages": [{"role": "user", "content": "ferry " * 2500}]}
    async with aiohttp.request("POST", router.running.http_url + path, json={**said, limit: 9}) as reply:
        assert (await reply.json())["usage"]["prompts"][0]["cached_tokens"] == 96
    ((_, first),), ((_, second),) = prefiller.requests, decoder.requests
    assert [value for name, value in first.items() if name.startswith("max_")] == [1]
    assert second == {**said, limit: 9, "model": "m", "kv_transfer_params": HANDOFF}


def usage_of(path, written):
    if path == "messages":
        counts = {"cache_read_input_tokens": 96, "cache_creation_input_tokens": written}
        return {"input_tokens": 6000 - 96 - written, **counts, "output_tokens": 1}
    if path == "responses":
        return {"input_tokens": 6000, "input_tokens_details": {"cached_tokens": 96, "cache_write_tokens": written}}
    return {"prompt_tokens": 6000, "prompt_tokens_details": {"cached_tokens": 96, "created_cache_tokens": written}}


def events_of(path, usage):
    if path == "messages":
        last = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}
        return [{"type": "message_start", "message": {"usage": usage}}, last, {"type": "message_stop"}]
    if path == "responses":
        return [{"type": "response.completed", "response": {"usage": usage}}]
    return [{"choices": [], "usage": usage}, "[DONE]"]


def long_body(path, **fields):
    return {"input" if path == "responses" else "messages": [{"role": "user", "content": "ferry " * 2500}], **fields}


def prefill_of(path):
    async def answer(*_):
        return web.json_response({"kv_transfer_params": HANDOFF, "usage": usage_of(path, 5888)})

    return answer


@pytest.mark.parametrize("can_fetch", [True, False], ids=["split", "unsplit"])
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
async def test_the_cache_writes_are_those_of_the_server_that_computed_the_prompt(cluster, path, stream, can_fetch):
    async def answer(_, fields):
        if "kv_transfer_params" in fields and not can_fetch:
            return await _refuse()
        usage = usage_of(path, 0 if can_fetch else 32)
        events = [event if event == "[DONE]" else json.dumps(event) for event in events_of(path, usage)]
        return event_stream(*events) if stream else web.json_response({"usage": usage})

    router, prefiller, _ = await start(cluster, prefill_of(path), answer)
    body = long_body(path, stream=stream, stream_options={"include_usage": True})
    async with aiohttp.request("POST", f"{router.running.http_url}/v1/{path}", json=body) as reply:
        parts = [json.loads(part) for part in (await reply.text()).split("data: ") if part.startswith("{")]
    usages = [usage for part in parts if (usage := part.get("response", part.get("message", part)).get("usage"))]
    (used,) = usages[-1].pop("prompts")
    assert (used["prompt_tokens"], used["cached_tokens"], len(prefiller.requests)) == (6000, 96, 1)
    assert usages == [usage_of(path, 5888 if can_fetch else 32)] * len(usages)


async def test_a_split_stream_that_its_caller_leaves_is_billed_the_first_legs_hit(cluster):
    async def begin(request, _):
        await open_event_stream(request, {"choices": [{"index": 0, "delta": {"content": "Soon"}}]})
        await _hang()

    path = "chat/completions"
    router, _, _ = await start(cluster, prefill_of(path), begin)
    body = long_body(path, stream=True)
    async with aiohttp.request("POST", f"{router.running.http_url}/v1/{path}", json=body) as reply:
        await reply.content.readline()
    await cluster.until_idle()
    totals = router.running.router.status().totals
    assert (totals.prompt_tokens, totals.cached_tokens) == (6000, 96)


async def test_explain_shows_a_split_and_books_nothing(cluster, capsys):
    router, prefiller, _ = await start(cluster)
    for _ in range(3):
        show_explanation(await router.client.explain([LONG], max_tokens=9))
        shown = capsys.readouterr().out
        assert "send it to d, after a prefill on p." in shown
        assert "p: lacks tokens 0 to" in shown
    (short,) = (await router.client.explain([prompt(0, 6)], max_tokens=9)).prompts
    assert short.prefill_worker == ""
    assert ["only prefills" in match.reason for match in short.workers if match.worker == "p"] == [True]
    assert (router.is_idle, prefiller.requests) == (True, [])


async def _refuse(*_):
    return web.Response(text=FAILURE, status=500)


async def _omit_the_count(*_):
    return web.json_response({"kv_transfer_params": {"do_remote_prefill": True}})


async def _hang(*_):
    await asyncio.Future()


async def _hang_up(request, _):
    request.transport.close()
    await asyncio.Future()


@pytest.mark.parametrize("fault", [_refuse, _omit_the_count, _hang, _hang_up])
async def test_a_request_whose_first_leg_fails_or_outlasts_its_lease_is_served_unsplit(cluster, monkeypatch, fault):
    monkeypatch.setattr(prefill_leg, "LEASE_SECONDS", 0.3)
    router, prefiller, decoder = await start(cluster, fault)
    (used,) = (await router.client.generate([LONG], max_tokens=9)).usage.prompts
    assert (used.cached_tokens, decoder.transfers, bool(prefiller.requests)) == (0, [None], True)
    await cluster.until_idle()


async def test_a_handoff_that_is_read_after_its_lease_is_dropped(cluster, monkeypatch):
    """As when the router has been paused, and the reply is seen before the alarm."""
    monkeypatch.setattr(prefill_leg, "LEASE_SECONDS", 0.0)
    monkeypatch.setattr(prefill_leg.PrefillLeg, "_give_up", lambda _: None)
    router, prefiller, decoder = await start(cluster)
    await router.client.generate([LONG], max_tokens=9)
    assert (len(prefiller.requests), decoder.transfers) == (1, [None])


@pytest.mark.parametrize("in_stream", [False, True])
async def test_a_decoder_that_cannot_fetch_runs_the_prompt_itself_and_is_not_blamed(cluster, in_stream):
    async def fail_to_fetch(request, fields):
        if "kv_transfer_params" not in fields:
            return await decode(request, fields)
        return event_stream(FAILURE, "[DONE]") if in_stream else await _refuse()

    router, _, decoder = await start(cluster, on_decode=fail_to_fetch)
    for label in range(6):
        assert (await router.client.generate([prompt(label, 6000)], max_tokens=9)).usage.cached_tokens == 0
    assert decoder.transfers[:2] == [HANDOFF, None]
    assert router.workers["d"].state == "serving"
    await cluster.until_idle()


async def test_a_caller_who_leaves_during_the_first_leg_leaves_no_load(cluster):
    router, prefiller, decoder = await start(cluster, _hang)
    call = asyncio.create_task(router.client.generate([LONG], max_tokens=9))
    await until(lambda: prefiller.requests)
    call.cancel()
    await cluster.until_idle()
    assert not decoder.requests


async def test_a_prefill_server_without_the_connector_is_left_unused_and_status_says_why(cluster):
    router, prefiller, _ = await start(cluster, has_nixl=False)
    await router.client.generate([LONG], max_tokens=9)
    assert not prefiller.requests
    assert "it only prefills" in router.workers["p"].vllm.notes
    assert any("NixlConnector" in note for note in router.workers["p"].vllm.notes)


def test_one_server_cannot_have_both_roles():
    result = run("serve", "--server", "http://127.0.0.1:9", "--prefill-server", "http://127.0.0.1:9")
    assert (result.returncode, "both as --server and as --prefill-server" in result.stderr) == (2, True)
