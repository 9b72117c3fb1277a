"""One conversation on the chat, Responses and Messages APIs, through the official packages, streamed or not."""

import json
from contextlib import asynccontextmanager
from typing import NamedTuple

import anthropic
import openai

from tests.support.openai_calls import chat


class Turn(NamedTuple):
    reasoning: str
    content: str
    calls: list
    """Each a name and its arguments, decoded."""


class Conversation:
    """Each subclass keeps its history as its API's clients do, and sends it all again in the next turn."""

    def __init__(self, client, tools, streamed):
        self.client, self.functions, self.streamed = client, [tool["function"] for tool in tools], streamed
        self.history, self.call_ids, self.usage = [], [], None

    async def ask(self, text, **options):
        self.history.append({"role": "user", "content": text})
        return await self.send(**options)

    async def return_results(self, text, **options):
        self.history += self.results(text)
        return await self.send(**options)

    @property
    def cached_tokens(self):
        (prompt,) = self.usage.prompts
        assert prompt["cached_tokens"] == prompt["predicted_cached_tokens"] == self.reported_tokens()[1]
        assert prompt["prompt_tokens"] == self.reported_tokens()[0]
        return prompt["cached_tokens"]


class Chat(Conversation):
    async def send(self, must_call=False):
        tools = [{"type": "function", "function": function} for function in self.functions]
        options = {"tools": tools, "tool_choice": "required" if must_call else "auto"} if tools else {}
        reply = await chat(self.client, self.history, streamed=self.streamed, **options)
        message, calls = reply.choices[0].message, reply.choices[0].message.tool_calls or []
        assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
        self.history.append(message.to_dict())
        self.call_ids, self.usage = [call.id for call in calls], reply.usage
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        return Turn(getattr(message, "reasoning_content", ""), message.content or "", calls)

    def results(self, text):
        return [{"role": "tool", "tool_call_id": call_id, "content": text} for call_id in self.call_ids]

    def reported_tokens(self):
        return self.usage.prompt_tokens, self.usage.prompt_tokens_details.cached_tokens


class Responses(Conversation):
    async def send(self, must_call=False):
        tools = [{"type": "function", **function} for function in self.functions]
        options = {"model": "toy", "input": self.history, "tools": tools, "reasoning": {"effort": "high"}}
        options["tool_choice"] = "required" if must_call else "auto"
        if self.streamed:
            async with self.client.responses.stream(**options) as stream:
                events = [event async for event in stream]
                reply = await stream.get_final_response()
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == reply.output_text
            done = [event.item.id for event in events if event.type == "response.output_item.done"]
            assert done == [item.id for item in reply.output]
        else:
            reply = await self.client.responses.create(**options)
        assert reply.status == "completed"
        self.history += [item.to_dict(warnings=False) for item in reply.output]
        calls = [item for item in reply.output if item.type == "function_call"]
        self.call_ids, self.usage = [call.call_id for call in calls], reply.usage
        reasoning = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
        return Turn(reasoning, reply.output_text, [(call.name, json.loads(call.arguments)) for call in calls])

    def results(self, text):
        return [{"type": "function_call_output", "call_id": call_id, "output": text} for call_id in self.call_ids]

    def reported_tokens(self):
        return self.usage.input_tokens, self.usage.input_tokens_details.cached_tokens


class Messages(Conversation):
    async def send(self, must_call=False):
        tools = [
            {"name": f["name"], "description": f.get("description", ""), "input_schema": f.get("parameters", {})}
            for f in self.functions
        ]
        options = {"model": "toy", "messages": self.history, "tools": tools, "max_tokens": 2000}
        options |= {"tool_choice": {"type": "any" if must_call else "auto"}, "output_config": {"effort": "high"}}
        if self.streamed:
            async with self.client.messages.stream(**options) as stream:
                (usage,) = [event.usage async for event in stream if event.type == "message_delta"]
                reply = await stream.get_final_message()
            reply.usage.prompts = usage.prompts  # The package gathers only the fields that it knows.
        else:
            reply = await self.client.messages.create(**options)
        calls = [block for block in reply.content if block.type == "tool_use"]
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        self.history.append({"role": "assistant", "content": reply.content})
        self.call_ids, self.usage = [call.id for call in calls], reply.usage
        texts = ("".join(getattr(b, kind) for b in reply.content if b.type == kind) for kind in ("thinking", "text"))
        return Turn(*texts, [(call.name, call.input) for call in calls])

    def results(self, text):
        blocks = [{"type": "tool_result", "tool_use_id": call_id, "content": text} for call_id in self.call_ids]
        return [{"role": "user", "content": blocks}]

    def reported_tokens(self):
        return self.usage.input_tokens + self.usage.cache_read_input_tokens, self.usage.cache_read_input_tokens


KINDS = (Chat, Responses, Messages)


@asynccontextmanager
async def clients_of(cluster):
    """By kind of conversation."""
    url, settings = cluster.routers[0].running.http_url, {"api_key": "unused", "max_retries": 0}
    async with (
        openai.AsyncOpenAI(base_url=f"{url}/v1", **settings) as for_openai,
        anthropic.AsyncAnthropic(base_url=url, **settings) as for_anthropic,
    ):
        yield {Chat: for_openai, Responses: for_openai, Messages: for_anthropic}
