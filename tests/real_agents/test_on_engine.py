"""Real Codex and Claude Code on the built-in engine. `make test-agents` runs these."""

import pytest

from tests.real_agents.agents import AGENTS
from tests.real_agents.recipes import URL, flags_of
from tests.real_agents.rig import wait_for_records
from tests.real_agents.scripted_model import ANSWER, harmony_phrases, qwen_phrases, write_scripted_model
from tests.support.chat import published_template
from tests.support.commands import Command

PHRASES = {"qwen3_5_think": qwen_phrases, "gptoss": harmony_phrases}


@pytest.mark.parametrize("template", PHRASES)
@pytest.mark.parametrize("kind", AGENTS)
def test_a_turn_with_a_tool_call_and_the_next_which_hits_as_predicted(kind, template, tmp_path):
    agent = kind(tmp_path)
    phrases = PHRASES[template](agent.shell_tool, agent.shell_key, "echo tide table")
    model = write_scripted_model(tmp_path / "model", published_template(template), phrases)
    log = tmp_path / "usage.jsonl"
    flags = ("--usage-log", log, "--kv-cache-tokens", 2**17, "--device", "cpu")
    with Command("serve", model, *flags_of("warmroute serve", without="--server"), *flags) as serve:
        serve.wait_for(URL)
        first = agent.ask("When is high tide?")
        second = agent.ask("And tomorrow?", first.session)
        records = wait_for_records([log], agent.route, 3)

    assert (first.tool_outputs, first.answer, second.answer) == (["tide table"], ANSWER, ANSWER)
    assert [record["outcome"] for record in records] == ["ok"] * 3
    call, result, next_turn = prompts = [record["prompts"][0] for record in records]
    assert [prompt["cached_tokens"] for prompt in prompts] == [prompt["predicted_cached_tokens"] for prompt in prompts]
    assert call["cached_tokens"] == 0
    assert min(result["cached_tokens"], next_turn["cached_tokens"]) > call["prompt_tokens"] - 32
