"""The ways in which models write their reasoning and their tool calls. A chat template shows which one is its own.

HERMES        <tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>
BARE_JSON     {"name": "tide", "parameters": {"port": "Brest"}}, as the whole answer
XML           <tool_call><function=tide><parameter=port>Brest</parameter></function></tool_call>
MISTRAL       [TOOL_CALLS]tide[ARGS]{"port": "Brest"}
MISTRAL_LIST  [TOOL_CALLS][{"name": "tide", "arguments": {"port": "Brest"}}]
HARMONY       <|channel|>commentary to=functions.tide<|message|>{"port": "Brest"}<|call|>
"""

import re
from enum import Enum, auto
from typing import NamedTuple

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
MISTRAL_CALL, MISTRAL_ARGUMENTS = "[TOOL_CALLS]", "[ARGS]"
START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"


class CallFormat(Enum):
    HERMES = auto()
    BARE_JSON = auto()
    XML = auto()
    MISTRAL = auto()
    MISTRAL_LIST = auto()
    HARMONY = auto()


class Dialect(NamedTuple):
    calls: CallFormat = CallFormat.HERMES
    think_open: str = THINK_OPEN
    think_close: str = THINK_CLOSE

    @property
    def call_open(self) -> str:
        return MISTRAL_CALL if self.calls in (CallFormat.MISTRAL, CallFormat.MISTRAL_LIST) else CALL_OPEN


def dialect_of(source: str) -> Dialect:
    """A template that knows no tools is told about them in the Hermes format."""
    if CHANNEL in source and MESSAGE in source:
        return Dialect(CallFormat.HARMONY, CHANNEL, END)
    thoughts = ("[THINK]", "[/THINK]") if "[/THINK]" in source else (THINK_OPEN, THINK_CLOSE)
    if not mentions(source, "tools"):
        return Dialect(CallFormat.HERMES, *thoughts)
    if MISTRAL_CALL in source:
        return Dialect(CallFormat.MISTRAL if MISTRAL_ARGUMENTS in source else CallFormat.MISTRAL_LIST, *thoughts)
    if CALL_OPEN in source:
        return Dialect(CallFormat.XML if "<parameter=" in source else CallFormat.HERMES, *thoughts)
    return Dialect(CallFormat.BARE_JSON, *thoughts)


def mentions(source: str, word: str) -> bool:
    return word in source and re.search(rf"\b{re.escape(word)}\b", source) is not None
