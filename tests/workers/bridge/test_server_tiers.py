"""vLLM's tiers and pulls, by what real servers of 0.32.0 sent. `a` had host memory and a disk, and `b` host memory."""

import asyncio
import base64
import json
import lzma
from pathlib import Path

import pytest

from tests.support.cluster import prompt
from tests.support.models import write_description
from tests.support.vllm import ScriptedServer, add_bridge, completion_stream, removed, stored, until_current
from tests.support.waiting import until
from tests.workers.test_contract import connect
from warmroute.cli.display import show_status
from warmroute_index.tiers import Tier
from warmroute_proto.link.jobs import Forward, Pull, Sample, Sampling
from warmroute_proto.token_ids import pack_ids
from warmroute_router.intake import prompts as intake
from warmroute_router.placement import offers
from warmroute_router.request import Prompt
from warmroute_workers.bridge import jobs

RECORDED = Path(__file__).parent / "recordings" / "tiers"
RECORDING = RECORDED / "two_servers.jsonl.xz"
METRICS = (RECORDED / "metrics.txt").read_text()
"""Of a server with all tiers, which had loaded 640 tokens from host memory and 800 from its disk."""


def at_start(metrics):
    lines = metrics.splitlines()
    return "\n".join(f"{line.rpartition(' ')[0]} 0.0" if "_total{" in line else line for line in lines)


def with_peers_only(settings):
    """The recording has only the line of settings, so host memory and the disk must be learnt from events."""
    return "\n".join([*settings["cache_config_info"], *(line for line in METRICS.splitlines() if "2:p2p" in line)])


@pytest.mark.parametrize("copies", [(1,), (0, 2, 0, 0, 3, 1)], ids=["whole", "lossy"])
async def test_every_honest_count_of_the_recording_is_predicted(cluster, tmp_path, monkeypatch, copies):
    monkeypatch.setattr(intake, "cache_key", lambda _tenant, salt: salt)  # The recording has raw salts.
    monkeypatch.setattr(offers, "_PULL_START_SECONDS", 0.0)  # Its prompts are too short to be worth a pull.
    cluster.model = write_description(tmp_path, vocab_size=49152)
    lines = [json.loads(line) for line in lzma.decompress(RECORDING.read_bytes()).splitlines()]
    servers = {line["server"]: ScriptedServer(with_peers_only(line)) for line in lines if line["kind"] == "server"}
    for (name, server), port in zip(servers.items(), (5713, 5714), strict=True):
        await add_bridge(cluster, name, await server.start(), p2p_port=port)
        await server.until_subscribed()
    alone, pulling = await cluster.add_router(pulls=False), await cluster.add_router()
    counts = []
    for line in lines:
        server = servers[line["server"]]
        if line["kind"] == "events":
            await server.publish(base64.b64decode(line["frames"][-1]), copies=copies[server.next_number % len(copies)])
        elif line["kind"] == "request":
            await until_current(cluster)
            if "dead peer" in line["label"]:
                await cluster.workers.pop("a").kill()
                await until(lambda: "a" not in pulling.workers)
            body = line["body"]
            router = pulling if "remote_kv_source" in body.get("kv_transfer_params", ()) else alone
            explanation = await router.client.explain([body["prompt"]], cache_salt=body.get("cache_salt", ""))
            (offer,) = [each for each in explanation.prompts[0].workers if each.worker == line["server"]]
            counts.append([line["label"], offer.predicted_cached_tokens])
        elif line["kind"] == "reply":
            counts[-1].append(line["cached_tokens"])
    assert [count for count in counts if count[1] != count[2]] == [["forged count", 0, 64]]
    assert sum(count[1] == 96 for count in counts) == 6


async def test_a_hit_in_lmcache_ends_with_a_whole_chunk(cluster):
    server, token_ids = ScriptedServer(), prompt(0, 130)

    async def answer(*_):
        await server.publish([stored(list(range(1, 9)), token_ids[:128])])
        await server.publish([stored([901, 902], token_ids[:128], block_size=64, medium="CPU")])
        await server.publish([removed(*range(2, 9))])
        return completion_stream([7], 0)

    server.on_request = answer
    await add_bridge(cluster, "w", await server.start())
    await server.until_subscribed()
    router = await cluster.add_router()
    await router.client.generate([token_ids], max_tokens=1)
    await until_current(cluster)
    for shared, hit in ((130, 128), (120, 64), (60, 16)):
        explained = await router.client.explain([[*token_ids[:shared], 5]])
        assert explained.prompts[0].workers[0].predicted_cached_tokens == hit


async def test_a_request_whose_pull_never_comes_is_run_without_it(cluster, monkeypatch):
    monkeypatch.setattr(jobs, "_PULL_SECONDS", 0.05)
    metrics = METRICS.replace('kv_cache_size_tokens="1024"', 'kv_cache_size_tokens="65536"')
    holder, puller = ScriptedServer(metrics), ScriptedServer(metrics)
    holder.models = {"data": [{"id": "m", "max_model_len": 1000}]}  # So it has no room for the output.
    puller.models = {"data": [{"id": "m", "max_model_len": 2048}]}

    async def wait_for_any_pull(_, fields):
        if "kv_transfer_params" in fields:
            puller.metrics += 'vllm:num_requests_waiting_by_reason{engine="0",reason="deferred"} 1.0\n'
            await asyncio.Future()
        return completion_stream([7], 0)

    puller.on_request = wait_for_any_pull
    await add_bridge(cluster, "holder", await holder.start(), p2p_port=7777)
    await add_bridge(cluster, "puller", await puller.start())
    router = await cluster.add_router()
    names = list(range(1, 31))
    await holder.publish([stored(names, prompt(0, 960), block_size=32), stored(names, [], block_size=0, medium="CPU")])
    await until_current(cluster)
    (usage,) = (await router.client.generate([prompt(0, 1100)], max_tokens=1)).usage.prompts
    assert (usage.worker, usage.cached_tokens, usage.predicted_cached_tokens) == ("puller", 0, 0)
    assert ["kv_transfer_params" in fields for _, fields in puller.requests] == [True, False]
    assert any("must spell its host" in note for note in router.workers["puller"].vllm.notes)
    await cluster.until_idle()


async def test_tiers_and_their_speeds_are_read_from_the_metrics(cluster):
    server = await ScriptedServer(at_start(METRICS)).start()
    worker = await add_bridge(cluster, "w", server, p2p_port=7777)
    member = worker.member
    assert [space.tier for space in member.tiers] == [Tier.HOST, Tier.DISK]
    assert (member.pull_address, member.kv_token_bytes, member.hints) == ("127.0.0.1:7777", 512, ())
    assert member.can_pull_from(member)
    async with connect(worker) as peer:
        server.metrics = METRICS
        await until(lambda: any(tier.loaded_tokens for tier in peer.report.gauges.tiers))
        loads = {tier.source: (tier.loaded_tokens, tier.load_seconds) for tier in peer.report.gauges.tiers}
    copying_seconds, reading_seconds = 0.000482184, 0.016381488
    assert loads["host"] == (640, pytest.approx(copying_seconds * 640 / 1440))
    assert loads["disk"] == (800, pytest.approx(copying_seconds * 800 / 1440 + reading_seconds))


async def test_status_names_the_flag_that_would_turn_on_the_next_tier(cluster, capsys):
    def without(*words):
        return "\n".join(line for line in METRICS.splitlines() if not any(word in line for word in words))

    servers = {"bare": without("kv_offload_"), "host": without("tiering"), "all": METRICS, "mute": METRICS}
    for name, metrics in servers.items():
        await add_bridge(cluster, name, await ScriptedServer(metrics).start(), p2p_port=(name == "mute" and 7) or None)
    router = await cluster.add_router()
    mute = cluster.workers["mute"].server
    await mute.publish([stored([1], prompt(0, 32), block_size=32), stored([1], [], block_size=0, medium="CPU")])
    await mute.publish([removed(1)])
    await until(lambda: router.workers["mute"].vllm.hints)
    show_status(await router.client.status())
    lines = capsys.readouterr().out.splitlines()

    def told(words):
        (line,) = [line for line in lines if words in line]
        return set(line.partition(": ")[0].split(", "))

    assert told("--kv-offloading-size") == {"bare"}
    assert told('"enable_kv_events": true') == {"host", "mute"}
    assert told('"type": "p2p"') == {"host"}
    assert told("p2p_port") == {"all"}


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"])
async def test_each_call_orders_its_own_pull_and_keeps_the_ids_of_a_reply_that_is_carried_on(cluster, path):
    server = await ScriptedServer(METRICS).start()
    worker = await add_bridge(cluster, "w", server, relays=True)
    body = json.dumps({"model": "m", "stream": True, "kv_transfer_params": {"prompt_token_ids": [1, 2]}}).encode()
    forward = None if path == "/v1/completions" else Forward(path, body, model="m")
    pulling = Prompt(pack_ids(prompt(0, 9)), Sampling(1), forward=forward, pull=Pull("[::1]:7777", 64))
    async with connect(worker) as peer:
        for _ in range(2):
            job = peer.submit([5])
            await job.ended.wait()
            job.ended.clear()
            job.finish_reasons.clear()
            peer.link.submit(pulling, (Sample(0),), job)
            await job.ended.wait()
    plain, first, _, second = [fields.get("kv_transfer_params") for _, fields in server.requests]
    assert plain is None
    assert first["remote_kv_source"].pop("kv_request_id") != second["remote_kv_source"].pop("kv_request_id")
    assert first.pop("remote_kv_source") == {"remote_host": "::1", "remote_port": 7777}
    assert first == ({"prompt_token_ids": [1, 2]} if forward else {})
