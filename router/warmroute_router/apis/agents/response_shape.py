"""A reply in the shape of OpenAI's Responses API."""

import time
from bisect import bisect_left
from itertools import accumulate
from typing import Any

from warmroute_proto.replies import ToolCall, Usage
from warmroute_router.apis.agents.blocks import BlockShape, Json, Kind, TokenBytes
from warmroute_router.observing.trace import new_id

_ECHOED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")),
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "tools": [],
}
"""The request's fields that a response repeats, with their defaults."""

_PART_TYPES = {Kind.THOUGHT: "reasoning_text", Kind.TEXT: "output_text"}


class ResponseShape(BlockShape):
    def __init__(self, model: str, token_bytes: TokenBytes, fields: Json, tool_names: dict[str, Json]) -> None:
        """`tool_names` has the fields that stand for the flat name of each tool in a namespace."""
        super().__init__(token_bytes)
        self._head = {
            "id": f"resp_{new_id()}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            "error": None,
            **{name: fields.get(name, default) for name, default in _ECHOED.items()},
        }
        self._tool_names = tool_names
        self.next_sequence_number = 0
        self._item_id = ""

    def _emit(self, name: str, /, **fields: Any) -> None:
        super()._emit(f"response.{name}", sequence_number=self.next_sequence_number, **fields)
        self.next_sequence_number += 1

    def _begin(self) -> None:
        for name in ("created", "in_progress"):
            self._emit(name, response=self._reply(None))

    def _open(self, kind: Kind) -> None:
        self._item_id = f"{'rs' if kind is Kind.THOUGHT else 'msg'}_{new_id()}"
        self._emit("output_item.added", output_index=len(self.blocks), item=self._item(kind, [], "in_progress"))
        self._emit("content_part.added", **self._place(), part=_part(kind, ""))

    def _add(self, kind: Kind, text: str) -> None:
        self._emit(f"{_PART_TYPES[kind]}.delta", **self._place(), delta=text, logprobs=[])

    def _close(self, kind: Kind, text: str) -> Json:
        item = self._item(kind, [_part(kind, text)], "completed")
        self._emit(f"{_PART_TYPES[kind]}.done", **self._place(), text=text, logprobs=[])
        self._emit("content_part.done", **self._place(), part=_part(kind, text))
        self._emit("output_item.done", output_index=len(self.blocks), item=item)
        return item

    def _call(self, call: ToolCall) -> Json:
        names = self._tool_names.get(call.name) or {"name": call.name}
        item = {"type": "function_call", "id": f"fc_{new_id()}", "call_id": call.id, **names}
        place = {"item_id": item["id"], "output_index": len(self.blocks)}
        begun = item | {"arguments": "", "status": "in_progress"}
        whole = item | {"arguments": call.arguments, "status": "completed"}
        self._emit("output_item.added", output_index=len(self.blocks), item=begun)
        self._emit("function_call_arguments.delta", **place, delta=call.arguments)
        self._emit("function_call_arguments.done", **place, name=names["name"], arguments=call.arguments)
        self._emit("output_item.done", output_index=len(self.blocks), item=whole)
        return whole

    def _reply(self, usage: Usage | None) -> Json:
        is_cut = self._finish_reason == "length"
        return self._head | {
            "status": "in_progress" if usage is None else "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self.blocks,
            "usage": usage and self._usage(usage),
        }

    def _end(self, reply: Json) -> None:
        self._emit(reply["status"], response=reply)

    def _place(self) -> Json:
        return {"item_id": self._item_id, "output_index": len(self.blocks), "content_index": 0}

    def _item(self, kind: Kind, parts: list[Json], status: str) -> Json:
        own = {"type": "reasoning", "summary": []} if kind is Kind.THOUGHT else {"type": "message", "role": "assistant"}
        return {**own, "id": self._item_id, "content": parts, "status": status}

    def _usage(self, usage: Usage) -> Json:
        cached = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": None if usage.cached_tokens is None else cached,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._count_reasoning_tokens()},
            "total_tokens": usage.total_tokens,
            "prompts": usage.prompts,
        }

    def _count_reasoning_tokens(self) -> int:
        """All tokens up to the end of the last thought."""
        thoughts = [block["content"][0]["text"] for block in self.blocks if block["type"] == "reasoning"]
        if not thoughts:
            return 0
        tokens = self._spell_tokens()
        output, end = b"".join(tokens), 0
        for line in "\n".join(thoughts).encode().splitlines():  # Markers may have stood between its lines.
            if (start := output.find(line, end)) >= 0:
                end = start + len(line)
        return bisect_left(list(accumulate(map(len, tokens), initial=0)), end)


def _part(kind: Kind, text: str) -> Json:
    return {"type": _PART_TYPES[kind], "text": text, **({"annotations": []} if kind is Kind.TEXT else {})}
