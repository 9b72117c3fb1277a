"""A reply in the shape of Anthropic's Messages API."""

from collections.abc import Sequence

import msgspec

from warmroute_proto.replies import ToolCall, Usage
from warmroute_router.apis.agents.blocks import BlockShape, Json, Kind, TokenBytes
from warmroute_router.observing.trace import new_id

_TYPES = {Kind.THOUGHT: "thinking", Kind.TEXT: "text"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}

_SIGNATURE = "unsigned"
"""Clients send a thought back only if it has one. Nothing checks it."""


class MessageShape(BlockShape):
    def __init__(self, model: str, token_bytes: TokenBytes, stops: Sequence[str]) -> None:
        super().__init__(token_bytes)
        self._head = {"id": f"msg_{new_id()}", "type": "message", "role": "assistant", "model": model}
        self._stops = stops

    def _begin(self) -> None:
        self._emit("message_start", message=self._reply(None))

    def _open(self, kind: Kind) -> None:
        self._emit("content_block_start", index=len(self.blocks), content_block=_block(kind, "", signature=""))

    def _add(self, kind: Kind, text: str) -> None:
        self._emit_delta(f"{_TYPES[kind]}_delta", **{_TYPES[kind]: text})

    def _close(self, kind: Kind, text: str) -> Json:
        if kind is Kind.THOUGHT:
            self._emit_delta("signature_delta", signature=_SIGNATURE)
        self._emit("content_block_stop", index=len(self.blocks))
        return _block(kind, text, _SIGNATURE)

    def _call(self, call: ToolCall) -> Json:
        block = {"type": "tool_use", "id": call.id, "name": call.name}
        self._emit("content_block_start", index=len(self.blocks), content_block=block | {"input": {}})
        self._emit_delta("input_json_delta", partial_json=call.arguments)
        self._emit("content_block_stop", index=len(self.blocks))
        return {**block, "input": msgspec.Raw(call.arguments.encode())}

    def _reply(self, usage: Usage | None) -> Json:
        stop = self._find_stop() if self._stops and self._finish_reason == "stop" else None
        return self._head | {
            "content": self.blocks,
            "stop_reason": "stop_sequence" if stop else _STOP_REASONS.get(self._finish_reason or ""),
            "stop_sequence": stop,
            "usage": _usage(usage) if usage else {"input_tokens": 0, "output_tokens": 0},
        }

    def _end(self, reply: Json) -> None:
        delta = {name: reply[name] for name in ("stop_reason", "stop_sequence")}
        self._emit("message_delta", delta=delta, usage=reply["usage"])
        self._emit("message_stop")

    def _emit_delta(self, kind: str, **fields: str) -> None:
        self._emit("content_block_delta", index=len(self.blocks), delta={"type": kind, **fields})

    def _find_stop(self) -> str | None:
        """A worker cuts a stop string from the text, but sends the tokens that held it."""
        text = b"".join(self._spell_tokens()).decode(errors="replace")
        return min((stop for stop in self._stops if stop in text), key=text.find, default=None)


def _block(kind: Kind, text: str, signature: str) -> Json:
    return {"type": _TYPES[kind], _TYPES[kind]: text, **({"signature": signature} if kind is Kind.THOUGHT else {})}


def _usage(usage: Usage) -> Json:
    """Here `input_tokens` leaves out those that the cache gave. Filling the cache costs nothing extra."""
    return {
        "input_tokens": usage.prompt_tokens - (usage.cached_tokens or 0),
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "prompts": usage.prompts,
    }
