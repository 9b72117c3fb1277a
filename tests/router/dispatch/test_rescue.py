"""Forwarded streams in a running cluster, whose servers die, drain or stop short, and whose callers hang up."""

import asyncio
import itertools
import json
import random
import string
from collections import Counter

import aiohttp
import pytest

from tests.support.chat import write_chat_model
from tests.support.observing import read_records, scrape, token_sums
from tests.support.sdk_streams import ERRORS, PATHS, assemble, without_drawn_ids
from tests.support.vllm import ScriptedServer, add_bridge, add_vllm, event_stream, open_event_stream
from tests.support.waiting import until

QUESTION = "Tell me about the tides, and take your time over it. " * 3


class Rig:
    def __init__(self, cluster, folder):
        self.cluster = cluster
        self.log = folder / "usage.jsonl"
        cluster.model, tokenizer = write_chat_model(folder)
        self.letters = [tokenizer.token_to_id(letter) for letter in string.ascii_lowercase]

    async def start(self, *names, **bridge):
        for name in names:
            await self.add_server(name, **bridge)
        self.router = await self.cluster.add_router(usage_log=str(self.log))

    async def add_server(self, name, **bridge):
        """It writes letters, each of which depends on all the tokens before it."""
        worker = await add_vllm(self.cluster, name, bridge=bridge)
        runner = worker.server.core.runner
        draw = runner._next_tokens
        runner._next_tokens = lambda *given: [self.letters[token % 26] for token in draw(*given)]

    def post(self, api, tokens, question=QUESTION, headers=None, **extra):
        messages = [{"role": "user", "content": question}]
        own = {"input": messages, "max_output_tokens": tokens} if api == "responses" else {"messages": messages}
        usage = {"stream_options": {"include_usage": True}} if api == "chat" else {}
        limit = {} if api == "responses" else {"max_tokens": tokens}
        fields = {"stream": True, "temperature": 0, **own, **usage, **limit, **extra}
        return aiohttp.request("POST", self.router.running.http_url + PATHS[api], json=fields, headers=headers)

    async def ask(self, api, tokens=300, *, meanwhile=None, **extra):
        """`meanwhile` gets the serving worker, once that has sent some text and been held up."""
        if meanwhile:
            for worker in self.cluster.workers.values():
                worker.gate.close_after(20)
        async with self.post(api, tokens, **extra) as response:
            start = b"".join([await response.content.readuntil(b"\n\n") for _ in range(10 if meanwhile else 0)])
            if meanwhile:
                busy = await until(lambda: next((w for w in self.cluster.workers.values() if w.gate.is_blocking), None))
                for worker in self.cluster.workers.values():
                    if worker is not busy:
                        worker.gate.open()
                await meanwhile(busy)
            return start + await response.read()


@pytest.fixture
def rig(cluster, tmp_path):
    return Rig(cluster, tmp_path)


async def kill(worker):
    closing = asyncio.create_task(worker.server.stack.aclose())
    await until(lambda: not any(rank.jobs for rank in worker.server.running.ranks))
    worker.gate.open()
    await closing


def usage_of(reply):
    usage = reply["usage"]
    prompt_tokens = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    cached_tokens = details.get("cached_tokens", usage.get("cache_read_input_tokens"))
    return prompt_tokens, cached_tokens or 0, usage.get("completion_tokens") or usage["output_tokens"]


@pytest.mark.parametrize(("api", "relays"), [*((api, False) for api in PATHS), ("chat", True)])
async def test_a_stream_outlives_its_server_and_is_billed_as_if_nothing_had_happened(rig, api, relays):
    await rig.start("a", "b", relays=relays)
    await rig.ask(api, 1)
    whole = await rig.ask(api)
    moved = await rig.ask(api, meanwhile=kill)
    assert without_drawn_ids(assemble(api, moved)) == without_drawn_ids(assemble(api, whole))
    _, before, after = await read_records(rig.log, 3)
    assert before["cached_tokens"] > 100
    assert token_sums([after]) == token_sums([before])
    assert (after["outcome"], after["failovers"], after["prompts"]) == ("ok", 1, before["prompts"])
    await until(lambda: rig.router.is_idle)


async def test_a_stream_leaves_a_draining_server(rig, monkeypatch):
    monkeypatch.setattr("warmroute_router.dispatch.link._FINISH_SECONDS", 0)

    async def drain(worker):
        await asyncio.gather(*(rank.service.drain(30) for rank in worker.bridge.workers.values()))

    await rig.start("a", "b")
    whole = assemble("chat", await rig.ask("chat"))
    assert assemble("chat", await rig.ask("chat", meanwhile=drain))["choices"] == whole["choices"]


async def test_unseeded_sampling_goes_on(rig):
    await rig.start("a", "b")
    reply = assemble("messages", await rig.ask("messages", temperature=1, meanwhile=kill))
    assert len(reply["content"][0]["text"]) == reply["usage"]["output_tokens"] == 300


@pytest.mark.parametrize("api", PATHS)
async def test_a_stream_that_no_server_can_take_ends_in_an_error_and_is_booked_where_it_ran(rig, api):
    await rig.start("a")
    await rig.ask(api, 1)
    with pytest.raises(ERRORS, match="no other can take it"):
        assemble(api, await rig.ask(api, meanwhile=kill))
    first, broken = await read_records(rig.log, 2)
    (prompt,) = broken["prompts"]
    assert (broken["outcome"], broken["is_estimate"], prompt["worker"]) == ("unavailable", True, "a")
    assert prompt["prompt_tokens"] == first["prompt_tokens"]
    assert prompt["predicted_cached_tokens"] > 100
    assert 6 <= broken["completion_tokens"] <= 20


@pytest.mark.parametrize("resumes", [True, False])
@pytest.mark.parametrize("ending", ["early", "failure", "abort", "broken"])
async def test_a_stream_that_stops_short_on_a_living_server_goes_on_or_ends_in_an_error(rig, ending, resumes):
    def opening(prompt_ids):
        return {"id": "first", "choices": [{"delta": {"role": "assistant"}}], "prompt_token_ids": prompt_ids}

    def finish(reason):
        return json.dumps({"choices": [{"delta": {}, "finish_reason": reason}]})

    async def answer(request, fields):
        if "kv_transfer_params" in fields:
            ids = fields["kv_transfer_params"]["prompt_token_ids"]
            usage = json.dumps({"choices": [], "usage": {"prompt_tokens": len(ids), "completion_tokens": 1}})
            return event_stream(json.dumps(opening(ids)), text, finish("stop"), usage, "[DONE]")
        if ending == "broken":
            stream = await open_event_stream(request, opening([5, 6]))
            await stream.write(f"data: {text}\n\n".encode() * 2)
            request.transport.close()
            return stream
        last = {"failure": ['{"error": {"message": "its engine died", "code": 500}}'], "abort": [finish("abort")]}
        return event_stream(json.dumps(opening([5, 6])), text, text, *last.get(ending, ()), "[DONE]")

    text = json.dumps({"choices": [{"delta": {"content": "a"}, "token_ids": rig.letters[:1]}]})
    server = await ScriptedServer().start()
    server.on_request = answer
    server.resumes = resumes
    await add_bridge(rig.cluster, "w", server)
    await rig.start()
    sent = await rig.ask("chat")
    (record,) = await read_records(rig.log, 1)
    assert ("--enable-prompt-token-ids" in str(rig.router.workers["w"])) != resumes
    assert (sent.count(b'"content"'), b'"server_error"' in sent) == ((3, False) if resumes else (2, True))
    assert (record["outcome"], record["prompt_tokens"]) == ("ok" if resumes else "unavailable", 2)
    assert record["completion_tokens"] == sent.count(b'"content"')


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("api", PATHS)
async def test_a_warm_request_that_is_left_during_its_prefill_keeps_its_length_and_prediction(
    rig, api, is_streamed, monkeypatch
):
    monkeypatch.setattr("warmroute_workers.bridge.jobs.RankJobs.queued_seconds", lambda _: 60)
    await rig.start("a")
    await rig.ask(api, 1)
    gate = rig.cluster.workers["a"].gate
    gate.close()
    call = asyncio.create_task(rig.ask(api, question=QUESTION + "Why? " * 20, stream=is_streamed))
    await until(lambda: gate.is_blocking)
    call.cancel()
    first, left = await read_records(rig.log, 2)
    (prompt,) = left["prompts"]
    assert (left["outcome"], left["is_estimate"], prompt["worker"]) == ("cancelled", True, "a")
    assert (prompt["prompt_tokens"], left["completion_tokens"]) == (first["prompt_tokens"] + 100, 0)
    assert prompt["predicted_cached_tokens"] > 100


async def test_a_refused_request_is_not_billed_though_its_prefill_seemed_over(rig):
    async def refuse_late(*_):
        await until(lambda: rig.router.workers["w"].queued_prefill_tokens == 0)
        return aiohttp.web.json_response({"error": {"message": "too long"}}, status=400)

    server = await ScriptedServer().start()
    server.on_request = refuse_late
    await add_bridge(rig.cluster, "w", server)
    await rig.start()
    await rig.ask("chat")
    (record,) = await read_records(rig.log, 1)
    assert (record["outcome"], record["prompts"]) == ("invalid", [])
    assert (await scrape(rig.router)).token_sums == (0, 0, 0)


@pytest.mark.parametrize("name", ["messages", "input"])
async def test_a_chat_that_is_too_long_is_not_explained_as_if_it_would_run(rig, name):
    await rig.start("a")
    fields = {name: [{"role": "user", "content": "Why? " * 7000}]}
    async with aiohttp.request("POST", f"{rig.router.running.http_url}/explain", json=fields) as reply:
        assert (reply.status, "room" in await reply.text()) == (400, True)


async def test_replies_log_and_metrics_agree_over_500_requests_with_hang_ups_and_kills(rig):
    rng = random.Random(0)
    numbers = iter(range(500))
    names = (f"new-{number}" for number in itertools.count())
    replies = {}

    async def call(number):
        api = rng.choice(list(PATHS))
        events = rng.choice([None, None, rng.randrange(12)])
        async with rig.post(api, 24, f"{number % 9} {QUESTION}", {"x-request-id": str(number)}) as response:
            assert response.status == 200
            if events is None:
                replies[str(number)] = usage_of(assemble(api, await response.read()))
            for _ in range(events or 0):
                await response.content.readuntil(b"\n\n")

    async def replace_a_server():
        living = [name for name in rig.cluster.workers if name in rig.router.workers]
        busiest = max(living, key=lambda name: rig.router.workers[name].in_flight)
        await rig.cluster.workers.pop(busiest).kill()
        await rig.add_server(next(names))

    async def keep_calling():
        for number in numbers:
            await (asyncio.gather(call(number), replace_a_server()) if number % 80 == 40 else call(number))

    await rig.start("a", "b", "c")
    await asyncio.gather(*(keep_calling() for _ in range(20)))
    records = await read_records(rig.log, 500)
    assert {record["id"]: token_sums([record]) for record in records if record["id"] in replies} == replies
    assert all(record["prompt_tokens"] > 100 for record in records)
    assert (await scrape(rig.router)).token_sums == token_sums(records)
    outcomes = Counter(record["outcome"] for record in records)
    assert outcomes.keys() == {"ok", "cancelled"}
    assert any(record["failovers"] and record["is_estimate"] and record["outcome"] == "ok" for record in records)
    assert any(r["outcome"] == "cancelled" and r["prompts"][0]["predicted_cached_tokens"] for r in records)
