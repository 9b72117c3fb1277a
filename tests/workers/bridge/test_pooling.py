"""Servers are pooled only if they run one model. They answer here as real vLLM did in `recordings/models.json`."""

import asyncio
import json
from contextlib import AsyncExitStack
from itertools import combinations
from pathlib import Path

import pytest

from tests.support.commands import FREE_PORTS, Command
from tests.support.vllm import ScriptedServer
from tests.support.waiting import until
from warmroute_index.members import ModelMarks
from warmroute_proto.errors import StartError
from warmroute_servers.backend import FixedServers, Server
from warmroute_workers.bridge.config import BridgeConfig
from warmroute_workers.bridge.supervisor import run_bridges

RECORDED = json.loads((Path(__file__).parent / "recordings/models.json").read_text())
TUNED = "'HuggingFaceTB/SmolLM2-135M-Instruct' (from HuggingFaceTB/SmolLM2-135M-Instruct)"
BASE = "'HuggingFaceTB/SmolLM2-135M-Instruct' (from HuggingFaceTB/SmolLM2-135M)"
COPY = "'chat' (from models/copy)"


def run(server, variant, *, scores_like=None):
    server.models = RECORDED[variant]["/v1/models"]["answer"]
    server.scored = RECORDED[scores_like or variant]["/v1/completions"]["answer"]


class Pool:
    def __init__(self, cluster, router, stack):
        self.router = router
        self._cluster = cluster
        self._stack = stack

    async def start_servers(self, *variants):
        servers = [await ScriptedServer().start() for _ in variants]
        for server, variant in zip(servers, variants, strict=True):
            self._stack.push_async_callback(server.stop)
            run(server, variant)
        return servers

    async def supervise(self, *servers):
        """As one process does."""
        config = BridgeConfig(self._cluster.model, self._cluster.redis.url, "test")
        source = FixedServers(tuple(Server(server.url) for server in servers))
        return await self._stack.enter_async_context(run_bridges(config, source))

    async def until_only(self, *servers):
        await until(lambda: self.router.workers.keys() == {server.url.removeprefix("http://") for server in servers})

    async def take_down(self, server):
        server.is_healthy = False
        await until(lambda: server.url.removeprefix("http://") not in self.router.workers)


@pytest.fixture
async def pool(cluster):
    async with AsyncExitStack() as stack:
        yield Pool(cluster, await cluster.add_router(), stack)


def test_the_tolerance_has_room_on_both_sides():
    def marks(variant, stretch):
        logprobs = RECORDED[variant]["/v1/completions"]["answer"]["choices"][0]["logprobs"]["token_logprobs"]
        return ModelMarks("", tuple(stretch * logprob for logprob in logprobs[1:15]))

    for one, other in combinations(("float32", "float16", "bfloat16 copy"), 2):
        assert not marks(one, 2).differs_from(marks(other, 2))
        assert marks(one, 0.5).differs_from(marks("base", 0.5))


async def test_a_server_is_asked_what_real_vllm_was_and_in_less_than_a_block(pool):
    (server,) = await pool.start_servers("float32")
    await pool.supervise(server)
    recorded = RECORDED["float32"]["/v1/completions"]["request"]
    asked = server.scoring_requests[0]
    assert {**asked, "prompt": None} == {**recorded, "prompt": None}
    assert len(asked["prompt"]) == len(recorded["prompt"]) == 15


async def test_serve_refuses_a_fine_tune_beside_its_base_and_names_both(pool, toy_model):
    tuned, base = await pool.start_servers("float32", "base")
    with Command("serve", toy_model, "--vllm", tuned.url, "--vllm", base.url, *FREE_PORTS) as serve:
        assert await asyncio.to_thread(serve.wait) == 1
        assert f"cannot use vLLM at {base.url}: it runs {BASE}, and vLLM at {tuned.url} runs {TUNED}" in serve.stderr


async def test_one_model_is_pooled_in_any_dtype_and_only_another_name_gets_a_warning(pool, caplog):
    first, _, copy = servers = await pool.start_servers("float32", "float16", "bfloat16 copy")
    await pool.supervise(*servers)
    await pool.until_only(*servers)
    assert caplog.messages == [
        f"vLLM at {copy.url} runs {COPY}, and vLLM at {first.url} runs {TUNED}; pooled, as their logprobs agree"
    ]


async def test_a_server_without_logprobs_is_pooled_and_hides_no_conflict_between_others(pool, caplog):
    silent, tuned, base = await pool.start_servers("bfloat16 copy", "float32", "base")
    silent.scored = None
    with pytest.raises(StartError, match=f"cannot use vLLM at {base.url}: .* and vLLM at {tuned.url} runs"):
        await pool.supervise(silent, tuned, base)
    await pool.supervise(silent, tuned)
    await pool.until_only(silent, tuned)
    assert "pooled, as no logprobs tell them apart" in caplog.text


async def test_another_tokenizer_shows_another_model_where_logprobs_cannot(pool):
    first, same, other = servers = await pool.start_servers("float32", "float32", "base")
    for server, tokens in zip(servers, ([1, 2], [1, 2], [1, 3]), strict=True):
        server.scored = None
        server.tokens = tokens
    with pytest.raises(StartError, match=f"cannot use vLLM at {other.url}: .* and vLLM at {first.url} runs"):
        await pool.supervise(first, same, other)


@pytest.mark.parametrize("in_one_process", [True, False])
async def test_a_server_that_was_too_busy_to_be_checked_is_checked_later(pool, monkeypatch, in_one_process):
    monkeypatch.setattr("warmroute_workers.bridge.bridge._DISCOVERY_POLLS", 1)
    tuned, busy = await pool.start_servers("float32", "base")
    busy.scored = None
    for group in [(tuned, busy)] if in_one_process else [(tuned,), (busy,)]:
        await pool.supervise(*group)
    await pool.until_only(tuned, busy)
    run(busy, "base")
    await pool.until_only(tuned)


async def test_a_server_that_returns_with_another_model_stays_out_until_all_have_changed(pool, caplog):
    first, second = await pool.start_servers("float32", "float32")
    await pool.supervise(first, second)
    await pool.until_only(first, second)
    await pool.take_down(second)
    run(second, "float32", scores_like="base")  # The weights in its folder were replaced.
    second.is_healthy = True
    await until(lambda: f"cannot use vLLM at {second.url}" in caplog.text)

    # Neither an outage of the other server lets it in, nor a probe that it is too busy to answer.
    await pool.take_down(first)
    second.scored = None
    probes = len(second.scoring_requests)
    await until(lambda: len(second.scoring_requests) > probes + 3)
    assert caplog.text.count(f"cannot use vLLM at {second.url}") == 1
    assert f"{second.url} answers again" not in caplog.text

    run(first, "base")
    first.is_healthy = True
    await pool.until_only(first, second)


async def test_a_router_keeps_out_the_other_model_of_a_separate_bridge_until_that_is_put_right(pool, caplog):
    tuned, base = await pool.start_servers("float32", "base")
    await pool.supervise(tuned)
    await pool.until_only(tuned)
    await pool.supervise(base)
    name = tuned.url.removeprefix("http://")
    await until(lambda: f"it runs {BASE}, and worker {name!r} runs {TUNED}" in caplog.text)
    assert [*pool.router.workers] == [name]

    run(base, "float16")
    await pool.until_only(tuned, base)


async def test_a_router_lets_go_of_a_server_whose_model_changes_without_an_outage(pool, caplog):
    steady, changing = await pool.start_servers("float32", "float32")
    await pool.supervise(steady)
    await pool.supervise(changing)
    await pool.until_only(steady, changing)
    run(changing, "base")
    await pool.until_only(steady)
    assert f"vLLM at {changing.url} has changed its model, to {BASE}" in caplog.text


async def test_workers_that_differ_only_in_marks_are_one_kind_to_a_router(pool):
    (server,) = await pool.start_servers("float32")
    (one,) = (await pool.supervise(server)).members
    run(server, "float16")
    (other,) = (await pool.supervise(server)).members
    fleet = pool.router.running.router.model.fleet
    await until(lambda: len(fleet.links) == 2)
    assert one.marks != other.marks
    assert len(fleet.members) == 1
