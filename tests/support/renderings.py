"""Conversations on all three APIs, and the token ids that vLLM's own renderer gave them for each family of models.

tests/real_vllm/record_renderings.py makes the recording. Run it again after any change to the conversations.
"""

import hashlib
import json
import lzma
import random
import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tests.support.chat import published_template
from tests.support.smol import SMOL

RECORDING = Path(__file__).with_name("renderings.json.xz")
CHAT, RESPONSES, MESSAGES = PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
SESSIONS, TURNS = 2, 12


class Family(NamedTuple):
    template: str
    """The one in the model's folder. Templates are named as in the trl package."""
    flags: tuple = ()
    server_template: str = ""
    """For vLLM's `--chat-template`."""
    tokenizer_class: str = "PreTrainedTokenizerFast"
    """With SmolLM2's own, vLLM does not cut text quite as tokenizer.json does."""


FAMILIES = {
    "Qwen3": Family("qwen3"),
    "Qwen3.5": Family("qwen3_5_think"),
    "Qwen3-Coder": Family("qwen3_coder"),
    "GLM-4.7": Family("glm4_7"),
    "Gemma 4": Family("gemma4"),
    "Llama 3.1": Family("llama3_1"),
    "Mistral Medium 3.5": Family("mistral_medium_3_5"),
    "Nemotron 3": Family("nemotron_3_nano"),
    "Phi-4": Family("phi4_mini"),
    "LFM2": Family("lfm2_v2"),
    "SmolLM2": Family("smollm2", tokenizer_class="GPT2Tokenizer"),
    "DeepSeek V3.2, rendered in code": Family("deepseekv3", ("--tokenizer-mode", "deepseek_v32")),
    "Qwen3 with --chat-template": Family("qwen3", server_template="qwen2_5"),
}

_RENDERED_FIELDS = (
    *("messages", "prompt", "input", "instructions", "system", "tools", "tool_choice"),
    *("chat_template_kwargs", "reasoning_effort", "reasoning", "output_config", "thinking"),
)
_WORDS = ["the", "ferry", "leaves", "Brést", "it's", "12", "harbour", "tide", '"high"', "at", "noon", "<b>", "서울"]
_MARK = {"cache_control": {"type": "ephemeral"}}


def write_family(folder, family):
    """SmolLM2's tokenizer and config, with the family's template."""
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(Path(SMOL, name), folder / name)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": family.tokenizer_class}))
    (folder / "chat_template.jinja").write_text(published_template(family.template))
    return str(folder)


def key_of(fields):
    rendered = {name: fields[name] for name in _RENDERED_FIELDS if name in fields}
    return hashlib.sha256(json.dumps(rendered).encode()).hexdigest()[:12]


@cache
def load_recording():
    """By family, and by a path and the `key_of` a body, its ids. None where vLLM refused it."""
    return json.loads(lzma.decompress(RECORDING.read_bytes()))["families"]


def turns_of(path, number):
    """The bodies of one session. Even sessions are like a coding agent's, and odd ones like a person's chat."""
    session = _Session(random.Random(number), is_agent=not number % 2)
    write = {CHAT: session.as_chat, RESPONSES: session.as_response, MESSAGES: session.as_message}[path]
    for _ in range(TURNS):
        yield write()
        session.add_step()


class _Step(NamedTuple):
    thought: str = ""
    text: str = ""
    calls: tuple = ()
    """Each has an id, arguments and a result."""
    reminder: str = ""
    """A system message in mid-conversation."""
    question: tuple = ()
    """The user's text parts."""


class _Session:
    def __init__(self, rng, *, is_agent):
        self._rng, self._is_agent = rng, is_agent
        self._system = "You are a careful assistant. Answer in few words, and use a tool when you need one."
        schema = {"type": "object", "properties": {"port": {"type": "string", "description": "It's a náme"}}}
        self._tools = [
            {"name": name, "description": f"Gives the {name}.", "parameters": schema} for name in ("tide", "wind")
        ]
        self._steps = [_Step(question=(self._text(), self._text()) if is_agent else (self._text(),))]

    def add_step(self):
        rng = self._rng
        thought = self._text() if rng.random() < 0.7 else ""
        if rng.random() < (0.75 if self._is_agent else 0.25):
            count = 2 if rng.random() < 0.1 else 1
            calls = [(f"call{rng.randrange(10**5):05}", {"port": self._text()}, self._text()) for _ in range(count)]
            self._steps.append(_Step(thought, calls=tuple(calls)))
            return
        reminder = self._text() if self._is_agent and rng.random() < 0.3 else ""
        question = tuple(self._text() for _ in range(2 if rng.random() < 0.2 else 1))
        self._steps.append(_Step(thought, self._text(), reminder=reminder, question=question))

    def _text(self):
        return " ".join(self._rng.choices(_WORDS, k=12)) + "\n" * (self._rng.random() < 0.1)

    def as_chat(self):
        messages = [{"role": "system", "content": self._system}]
        for step in self._steps:
            if step.text or step.calls:
                answer = {"role": "assistant", "content": step.text or None}
                if step.thought:
                    answer["reasoning" if self._is_agent else "reasoning_content"] = step.thought
                for key, given, _ in step.calls:
                    function = {"name": "tide", "arguments": json.dumps(given)}
                    answer.setdefault("tool_calls", []).append({"id": key, "type": "function", "function": function})
                messages.append(answer)
            messages += [{"role": "tool", "tool_call_id": key, "content": result} for key, _, result in step.calls]
            if step.question:
                messages.append({"role": "user", "content": _content(step.question, "text")})
        tools = [{"type": "function", "function": tool} for tool in self._tools]
        return {"messages": messages, "tools": tools} | ({"reasoning_effort": "high"} if self._is_agent else {})

    def as_response(self):
        items = [{"role": "developer", "content": _content((self._system, "Be kind."), "input_text")}] * self._is_agent
        for step in self._steps:
            if step.thought:
                content = [{"type": "reasoning_text", "text": step.thought}]
                items.append({"type": "reasoning", "id": "rs", "summary": [], "content": content})
            if step.text:
                content = [{"type": "output_text", "text": step.text, "annotations": []}]
                items.append(
                    {"type": "message", "id": "m", "status": "completed", "role": "assistant", "content": content}
                )
            for key, given, _ in step.calls:
                items.append({"type": "function_call", "call_id": key, "name": "tide", "arguments": json.dumps(given)})
            items += [{"type": "function_call_output", "call_id": key, "output": text} for key, _, text in step.calls]
            if step.reminder:
                items.append({"role": "developer", "content": step.reminder})
            if step.question:
                items.append({"role": "user", "content": _content(step.question, "input_text")})
        tide, wind = ({"type": "function", **tool, "strict": False} for tool in self._tools)
        if not self._is_agent:
            return {"instructions": self._system, "input": items, "tools": [tide, wind]}
        weather = {"type": "namespace", "name": "weather", "description": "Weather.", "tools": [wind]}
        return {"input": items, "tools": [tide, weather, {"type": "web_search"}], "reasoning": {"summary": "auto"}}

    def as_message(self):
        turns = []
        for step in self._steps:
            said = [{"type": "thinking", "thinking": step.thought, "signature": "s"}] if step.thought else []
            said += [{"type": "text", "text": step.text}] if step.text else []
            said += [{"type": "tool_use", "id": key, "name": "tide", "input": given} for key, given, _ in step.calls]
            turns += [{"role": "assistant", "content": said}] if said else []
            turns += [{"role": "system", "content": step.reminder}] if step.reminder else []
            results = [{"type": "tool_result", "tool_use_id": key, "content": text} for key, _, text in step.calls]
            turns.append({"role": "user", "content": results or [{"type": "text", "text": t} for t in step.question]})
        tide, wind = (
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in self._tools
        )
        if not self._is_agent:
            return {"system": self._system, "messages": turns, "tools": [tide, wind]}
        turns[-1]["content"][-1] |= _MARK
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={len(turns)};"
        system = [{"type": "text", "text": billing}, {"type": "text", "text": self._system, **_MARK}]
        settings = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
        return {"system": system, "messages": turns, "tools": [tide, wind | {"defer_loading": True}], **settings}


def _content(texts, kind):
    return texts[0] if len(texts) == 1 else [{"type": kind, "text": text} for text in texts]
