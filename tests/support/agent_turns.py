"""Random conversations of agents, in the bodies of all three APIs, and what a router makes of them."""

import json
from types import SimpleNamespace

from warmroute_index.members import RenderingMarks
from warmroute_router.apis.skimming import skim_object
from warmroute_router.intake.forwarded import ForwardedRequest, prepare_forwarded
from warmroute_router.tenants import Tenant

WORDS = ["the", "tide", "Brést", "it's", "12", "\n", "\t", '"', "\\", "[{", "🙂", "</think>", "<tool_response>", "</s>"]
MEMBER = SimpleNamespace(
    engine="vllm",
    rendering=RenderingMarks(),
    version=(),
    way_of_rendering=(),
    max_sequence_tokens=2**20,
    served_names=(),
)


def draft_of(intake, api, body, tenant=""):
    request = ForwardedRequest(api, "", (), body, skim_object(body), "", Tenant(tenant, tenant))
    return prepare_forwarded(request, intake, [MEMBER])


def forwarded(intake, api, body, tenant=""):
    return draft_of(intake, api, body, tenant).settle().prompt


class Conversation:
    """A turn mostly adds to it. Now and then it changes the history, the tools or the settings."""

    def __init__(self, rng):
        self._rng = rng
        self.system = "Be brief. " * 450
        self.tools = [self._tool(number) for number in range(3)]
        self.steps = [{"user": self._text()}]
        self.settings = {}

    def take_turn(self):
        rng = self._rng
        match rng.choice(["cut", "edit", "tool", "tool", "no tools", "settings", *["none"] * 6]):
            case "cut":
                del self.steps[rng.randint(1, len(self.steps)) :]
            case "edit":
                self.steps[0] = {"user": self._text()}
            case "tool":
                self.tools = [*self.tools[1:], self._tool(rng.randrange(9))]
            case "no tools":
                self.tools = []
            case "settings":
                self.settings = {"chat_template_kwargs": {"enable_thinking": rng.random() < 0.5}}
        self.add_step()

    def add_step(self):
        rng = self._rng
        step = {"text": rng.choice([self._text, str])(), "thought": rng.choice([self._text, str])()}
        if rng.random() < 0.3:
            self.steps.append({**step, "user": self._text()})
            return
        arguments = {"port": self._text(), "days": rng.choice([1, 1e16, None, [1, {"z": "é", "a": True}]])}
        calls = [(f"call{rng.randrange(10**5):05}", arguments, self._text()) for _ in range(rng.choice([1, 1, 1, 2]))]
        step[rng.choice(["text", "thought"])] = ""  # gpt-oss refuses both beside a call.
        self.steps.append({**step, "calls": calls})

    def body(self, api):
        fields = {"chat": self._chat, "responses": self._responses, "messages": self._messages}[api.name]()
        return json.dumps(fields | self.settings, ensure_ascii=api.name == "chat").encode()

    def _text(self):
        return " ".join(self._rng.choices(WORDS, k=self._rng.randint(1, 12)))

    def _tool(self, number):
        properties = {"port": {"type": "string", "description": self._text()}, "days": {"type": "integer"}}
        parameters = {"type": "object", "properties": properties, "required": ["port"]}
        return {"name": f"tool{number}", "description": self._text(), "parameters": parameters}

    def _chat(self):
        messages = [{"role": "system", "content": self.system}]
        for step in self.steps:
            calls = step.get("calls", [])
            uses = [
                {"id": key, "function": {"name": "tool0", "arguments": json.dumps(given)}} for key, given, _ in calls
            ]
            if "text" in step:
                answer = {"content": step["text"], "reasoning": step["thought"], "tool_calls": uses}
                messages.append({"role": "assistant", **answer})
            messages += [{"role": "tool", "tool_call_id": key, "content": result} for key, _, result in calls]
            messages += [{"role": "user", "content": step["user"]}] if "user" in step else []
        return {"messages": messages, "tools": [{"type": "function", "function": tool} for tool in self.tools]}

    def _responses(self):
        items = []
        for step in self.steps:
            calls = step.get("calls", [])
            if "text" in step:
                items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": step["thought"]}]})
                items.append({"role": "assistant", "content": [{"type": "output_text", "text": step["text"]}]})
            for key, given, _ in calls:
                items.append({"type": "function_call", "call_id": key, "name": "tool0", "arguments": json.dumps(given)})
            items += [{"type": "function_call_output", "call_id": key, "output": result} for key, _, result in calls]
            items += [{"role": "user", "content": step["user"]}] if "user" in step else []
        tools = [{"type": "function", **tool} for tool in self.tools]
        return {"instructions": self.system, "input": items, "tools": tools}

    def _messages(self):
        turns = []
        for step in self.steps:
            calls = step.get("calls", [])
            if "text" in step:
                said = [{"type": "thinking", "thinking": step["thought"]}, {"type": "text", "text": step["text"]}]
                uses = [{"type": "tool_use", "id": key, "name": "tool0", "input": given} for key, given, _ in calls]
                turns.append({"role": "assistant", "content": said + uses})
            results = [{"type": "tool_result", "tool_use_id": key, "content": result} for key, _, result in calls]
            turns.append({"role": "user", "content": results or [{"type": "text", "text": step["user"]}]})
        turns[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
        tools = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in self.tools
        ]
        return {"system": [{"type": "text", "text": self.system}], "messages": turns, "tools": tools}
