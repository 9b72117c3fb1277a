"""Real Codex and Claude Code ask again after the error event with which a router ends a stream."""

import asyncio

import pytest

from tests.real_agents.agents import AGENTS
from tests.real_agents.recipes import URL, flags_of
from tests.real_agents.rig import wait_for_records
from tests.support.broken_streams import ANSWER, BreaksOnce
from tests.support.commands import Command
from tests.support.vllm import ScriptedServer


@pytest.mark.parametrize("kind", AGENTS)
async def test_an_agent_asks_again_and_shows_only_the_whole_answer(kind, toy_model, tmp_path):
    agent = kind(tmp_path)
    server = await ScriptedServer().start()
    server.on_request = BreaksOnce()
    log = tmp_path / "usage.jsonl"
    flags = (*flags_of("warmroute serve", without="--server"), "--server", server.url, "--usage-log", log)

    def take_a_turn():
        with Command("serve", toy_model, *flags) as serve:
            serve.wait_for(URL)
            return agent.ask("When is high tide?"), wait_for_records([log], agent.route, 2)

    try:
        turn, records = await asyncio.to_thread(take_a_turn)
    finally:
        await server.stop()
    assert turn.answer == ANSWER
    assert [record["outcome"] for record in records] == ["unavailable", "ok"]
