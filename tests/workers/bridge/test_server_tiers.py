"""vLLM's tiers and pulls, by what real servers of 0.32.0 sent. `a` had host memory and a disk, and `b` host memory."""

import json
from pathlib import Path

import pytest

from tests.support.cluster import prompt
from tests.support.vllm import ScriptedServer, add_bridge, removed, stored
from tests.support.waiting import until
from tests.workers.test_contract import connect
from warmroute.cli.display import show_status
from warmroute_index.tiers import Tier
from warmroute_proto.link.jobs import Forward, Pull, Sample, Sampling
from warmroute_proto.token_ids import pack_ids
from warmroute_router.request import Prompt

RECORDED = Path(__file__).parent / "recordings" / "tiers"
METRICS = (RECORDED / "metrics.txt").read_text()
"""Of a server with all tiers, which had loaded 640 tokens from host memory and 800 from its disk."""


def at_start(metrics):
    lines = metrics.splitlines()
    return "\n".join(f"{line.rpartition(' ')[0]} 0.0" if "_total{" in line else line for line in lines)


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
