"""Real Codex and Claude Code on `warmroute serve`. `make test-agents` runs these where only loopback exists."""

import json
import os
import subprocess

import pytest

from tests.real_agents.scripted_model import ANSWER, harmony_phrases, qwen_phrases, write_scripted_model
from tests.support.chat import published_template
from tests.support.commands import FREE_PORTS, Command
from tests.support.waiting import block_until

SHELL_COMMAND = "echo tide table"
PHRASES = {"qwen3_5_think": qwen_phrases, "gptoss": harmony_phrases}


def codex(program, url):
    provider = f'{{name="warmroute", base_url="{url}/v1", env_key="WARMROUTE_KEY"}}'
    settings = [f"model_providers.warmroute={provider}", "model_provider=warmroute", "model=coder"]
    settings += ["check_for_update_on_startup=false", "analytics.enabled=false"]
    command = [program, "exec", "--skip-git-repo-check", "--json", *(word for s in settings for word in ("-c", s))]
    return [[*command, "When is high tide?"], [*command, "resume", "--last", "And tomorrow?"]], {
        "WARMROUTE_KEY": "none"
    }


def claude(program, url):
    switches = ("DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER")
    environment = dict.fromkeys((*switches, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"), "1")
    environment |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none", "ANTHROPIC_MODEL": "coder"}
    command = [program, "--output-format", "stream-json", "--verbose"]
    return [[*command, "-p", "When is high tide?"], [*command, "-c", "-p", "And tomorrow?"]], environment


@pytest.mark.parametrize("template", PHRASES)
@pytest.mark.parametrize(("agent", "tool", "key"), [(codex, "exec_command", "cmd"), (claude, "Bash", "command")])
def test_a_turn_with_a_tool_call_and_the_next_which_hits_as_predicted(agent, tool, key, template, tmp_path):
    variable = agent.__name__.upper()
    program = os.environ.get(variable) or pytest.skip(f"set {variable} to the program's path")
    phrases = PHRASES[template](tool, key, SHELL_COMMAND)
    model = write_scripted_model(tmp_path / "model", published_template(template), phrases)
    log, home, work = tmp_path / "usage.jsonl", tmp_path / "home", tmp_path / "work"
    home.mkdir()
    work.mkdir()
    flags = ("--served-model-name", "coder", "--usage-log", log, "--kv-cache-tokens", 2**17, "--device", "cpu")
    with Command("serve", model, *flags, *FREE_PORTS) as serve:
        turns, settings = agent(program, serve.wait_for(r"(http://127\.0\.0\.1:\d+)")[1])
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), **settings}
        outputs = []
        for command in turns:
            run = subprocess.run(
                command, cwd=work, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=70
            )
            assert (run.returncode, ANSWER in run.stdout) == (0, True), run.stdout + run.stderr + serve.stderr
            outputs.append(run.stdout)
        block_until(lambda: log.read_text().count("\n") >= 3)

    assert outputs[0].count("tide table") > outputs[0].count(SHELL_COMMAND), "the command's output is missing"
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [record["outcome"] for record in records] == ["ok"] * 3
    call, result, next_turn = prompts = [record["prompts"][0] for record in records]
    assert [prompt["cached_tokens"] for prompt in prompts] == [prompt["predicted_cached_tokens"] for prompt in prompts]
    assert call["cached_tokens"] == 0
    assert min(result["cached_tokens"], next_turn["cached_tokens"]) > call["prompt_tokens"] - 32
