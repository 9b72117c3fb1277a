"""Real Codex and Claude Code, started by their recipes in docs/agents.md, each with a home and a folder of its own."""

import json
import os
import shutil
import subprocess
from typing import NamedTuple

import pytest

from tests.real_agents.recipes import recipe_of

TURN_SECONDS = 170


class Turn(NamedTuple):
    """What an agent says of one turn."""

    session: str
    answer: str
    tool_outputs: list
    complaints: list
    """Of failed requests, also if it tried them again."""


class Agent:
    command: str
    route: str
    shell_tool: str
    shell_key: str

    def __init__(self, folder, key="unused"):
        self._recipe = recipe_of(self.command).replace("unused", key)
        variable = self.command.upper()
        named = os.environ.get(variable) or pytest.skip(f"set {variable} to the program's path")
        program = shutil.which(named)
        assert program, f"{variable}={named} is not a program"
        self.home = folder / self.command / "home"
        self.work = folder / self.command / "work"
        self._bin = folder / self.command / "bin"
        for each in (self.home, self.work, self._bin):
            each.mkdir(parents=True)
        (self._bin / self.command).symlink_to(os.path.abspath(program))

    def _events_of(self, *arguments, **variables):
        """Runs the recipe, with the arguments added to its last line."""
        run = subprocess.run(
            ["sh", "-c", f'{self._recipe} "$@"', "sh", *arguments],
            cwd=self.work,
            env={"PATH": f"{self._bin}:{os.environ['PATH']}", "HOME": str(self.home), **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TURN_SECONDS,
        )
        assert run.returncode == 0, run.stdout + run.stderr
        return [json.loads(line) for line in run.stdout.splitlines()]


class Codex(Agent):
    command = "codex"
    route = "/v1/responses"
    shell_tool = "exec_command"
    shell_key = "cmd"
    _QUIET = "check_for_update_on_startup = false\nanalytics.enabled = false\n"

    def ask(self, question, session=None):
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / ".codex" / "config.toml").write_text(self._QUIET)
        resume = ("resume", session) if session else ()
        events = self._events_of("exec", "--skip-git-repo-check", "--json", *resume, question)
        items = [event["item"] for event in events if event["type"] == "item.completed"]
        return Turn(
            session=events[0]["thread_id"],
            answer="".join(item["text"] for item in items if item["type"] == "agent_message").strip(),
            tool_outputs=[item["aggregated_output"].strip() for item in items if item["type"] == "command_execution"],
            complaints=[event["message"] for event in events if event["type"] == "error"],
        )


class Claude(Agent):
    command = "claude"
    route = "/v1/messages"
    shell_tool = "Bash"
    shell_key = "command"
    _QUIET = (
        "DISABLE_TELEMETRY",
        "DISABLE_ERROR_REPORTING",
        "DISABLE_AUTOUPDATER",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    )

    def ask(self, question, session=None):
        resume = ("--resume", session) if session else ()
        arguments = ("--output-format", "stream-json", "--verbose", *resume, "-p", question)
        events = self._events_of(*arguments, **dict.fromkeys(self._QUIET, "1"))
        blocks = [block for event in events if event["type"] == "user" for block in event["message"]["content"]]
        return Turn(
            session=events[-1]["session_id"],
            answer=events[-1]["result"].strip(),
            tool_outputs=[block["content"].strip() for block in blocks if block["type"] == "tool_result"],
            complaints=[event["error"] for event in events if event.get("subtype") == "api_retry"],
        )


AGENTS = (Codex, Claude)
