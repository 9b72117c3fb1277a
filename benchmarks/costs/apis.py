"""The four APIs: how each is asked for a stream, and how its events are read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec
from rig import NAME

from costs.agent_bodies import Json, chat_fields, message_fields, response_fields
from costs.conversations import Turn

_WITH_USAGE = {"stream_options": {"include_usage": True}}


@dataclass(frozen=True)
class Api:
    name: str
    target: str
    limit_field: str
    stream_fields: Mapping[str, object]
    text_fields: Callable[[str], Json]
    turn_fields: Callable[[Turn], Json] | None
    is_token: Callable[[Json], bool]
    """Whether an event of a stream carries output."""

    def ask(self, text: str, tokens: int) -> bytes:
        return self._streamed({**self.text_fields(text), "ignore_eos": True}, tokens)

    def take_turn(self, turn: Turn, tokens: int) -> bytes:
        assert self.turn_fields is not None
        return self._streamed(self.turn_fields(turn), tokens)

    def _streamed(self, fields: Json, tokens: int) -> bytes:
        settings = {self.limit_field: tokens, "stream": True, **self.stream_fields}
        return msgspec.json.encode({"model": NAME, **fields, **settings})


def one_token_body(**fields: object) -> bytes:
    """For a reply that is not streamed."""
    return msgspec.json.encode({"model": NAME, **fields, "max_tokens": 1})


def _one_message(text: str) -> Json:
    return {"messages": [{"role": "user", "content": text}]}


CHAT = Api(
    name="chat",
    target="/v1/chat/completions",
    limit_field="max_tokens",
    stream_fields=_WITH_USAGE,
    text_fields=_one_message,
    turn_fields=chat_fields,
    is_token=lambda event: any(choice["delta"].get("content") for choice in event["choices"]),
)
RESPONSES = Api(
    name="responses",
    target="/v1/responses",
    limit_field="max_output_tokens",
    stream_fields={},
    text_fields=lambda text: {"input": text},
    turn_fields=response_fields,
    is_token=lambda event: event["type"] == "response.output_text.delta",
)
MESSAGES = Api(
    name="messages",
    target="/v1/messages?beta=true",
    limit_field="max_tokens",
    stream_fields={},
    text_fields=_one_message,
    turn_fields=message_fields,
    is_token=lambda event: event["type"] == "content_block_delta",
)
COMPLETIONS = Api(
    name="completions",
    target="/v1/completions",
    limit_field="max_tokens",
    stream_fields=_WITH_USAGE,
    text_fields=lambda text: {"prompt": text},
    turn_fields=None,
    is_token=lambda event: bool(event["choices"]),
)
AGENT_APIS = (CHAT, RESPONSES, MESSAGES)
