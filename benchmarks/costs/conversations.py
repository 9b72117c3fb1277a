"""A coding agent's conversation, in no API's shape: instructions, tools, a task, and then steps.

Every turn adds a step, which is two messages. So that turns average 60 messages and 48,000 tokens, a conversation
grows from 50 messages to 68, and then goes back to its first 50 and grows anew:

    instructions, task, 24 steps | 9 steps, one for each turn
    <-------- the opening ------>
"""

import itertools
from dataclasses import dataclass
from typing import Any

from costs.texts import Texts

MEAN_TOKENS = 48_000
STEP_TOKENS = 1200
"""With this, the steps that turns add are as long as those of the opening."""
RUN_TURNS = 9
_TOOLS = 20
_OPENING_STEPS = 24
_FIXED_TOKENS = 12_750
"""What the instructions, the tools and the task come to, once rendered."""
_STEP_MARKUP_TOKENS = 62
"""What a template wraps around a step's texts."""
_STEP_SIZES = (0.3, 1.9, 0.6, 1.0, 1.2, 0.5, 1.5)
"""Shares of the mean. Steps take them in turn."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    schema: dict[str, Any]


@dataclass(frozen=True)
class Agent:
    """What all conversations of one program have in common."""

    instructions: str
    tools: list[Tool]


@dataclass(frozen=True)
class Step:
    """The assistant says something and calls a tool, which answers."""

    call_id: str
    remark: str
    tool: str
    arguments: dict[str, str]
    result: str


@dataclass(frozen=True)
class Turn:
    agent: Agent
    session_id: str
    turn_id: str
    task: str
    steps: list[Step]


def write_agent(texts: Texts) -> Agent:
    tools = [_write_tool(texts, number) for number in range(_TOOLS)]
    # Real prompts are not all ASCII, and Python holds such text in wider characters.
    return Agent(f"You are a coding agent — be careful.\n{texts.prose(4000)}", tools)


class Conversation:
    """With smaller `step_tokens` than the usual, turns add less, and the opening is longer to make up for it."""

    def __init__(self, agent: Agent, texts: Texts, step_tokens: int) -> None:
        self._agent = agent
        self._texts = texts
        self._step_tokens = step_tokens
        self._sizes = itertools.cycle(_STEP_SIZES)
        self._session_id = texts.label()
        self._task = texts.prose(500)
        opening_tokens = MEAN_TOKENS - _FIXED_TOKENS - (RUN_TURNS + 1) // 2 * step_tokens
        self._opening = [self._write_step(opening_tokens // _OPENING_STEPS) for _ in range(_OPENING_STEPS)]

    def opening(self) -> Turn:
        return self._turn(self._opening)

    def next_run(self) -> list[Turn]:
        """The turns that follow the opening. Each holds the one before it, and a step that was never sent."""
        steps = [self._write_step(self._step_tokens) for _ in range(RUN_TURNS)]
        return [self._turn(self._opening + steps[: count + 1]) for count in range(RUN_TURNS)]

    def _turn(self, steps: list[Step]) -> Turn:
        return Turn(self._agent, self._session_id, self._texts.label(), self._task, steps)

    def _write_step(self, mean_tokens: int) -> Step:
        texts = self._texts
        tokens = round((mean_tokens - _STEP_MARKUP_TOKENS) * next(self._sizes))
        call_id = texts.label()
        tool = self._agent.tools[int(call_id, 16) % _TOOLS]
        arguments = {"command": texts.code(tokens // 10)}
        result = f"{call_id[:6]} → {texts.code(tokens * 8 // 10)}"
        return Step(call_id, texts.prose(tokens // 10), tool.name, arguments, result)


def _write_tool(texts: Texts, number: int) -> Tool:
    types = {"command": "string", "path": "string", "limit": "integer", "in_background": "boolean"}
    properties = {name: {"type": kind, "description": texts.prose(25)} for name, kind in types.items()}
    schema = {"type": "object", "properties": properties, "required": ["command"], "additionalProperties": False}
    return Tool(f"tool_{number}", texts.prose(130), schema)
