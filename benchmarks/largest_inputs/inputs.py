"""The largest input that each stated limit allows. Each is made only when it is needed."""

import random
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from warmroute_proto.link.wire import MAX_MESSAGE_BYTES
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_router import limits
from warmroute_router.chat.schemas import MAX_SCHEMA_BYTES
from warmroute_router.chat.tools import MAX_TOOLS
from warmroute_router.intake import sampling
from warmroute_router.intake.prompts import MAX_CHOICES, MAX_REQUEST_TOKENS

MODEL = "heavy"
CONTEXT_TOKENS = 2**17
_SERVICE = "/warmroute.v1.Router/"
GRPC = f"{_SERVICE}Generate"
CHAT = "/v1/chat/completions"
COMPLETION = "/v1/completions"

_ROOM = 100
"""Left under a limit for the rest of a request."""
_HELLO = [{"role": "user", "content": "Hello"}]
_rng = random.Random(0)


class Input(NamedTuple):
    label: str
    route: str
    make: Callable[[], bytes]
    refusal: str = ""
    """Words of the error that it must get, if it passes its own limit and then fails another."""
    is_forwarded: bool = False

    @property
    def is_grpc(self) -> bool:
        return self.route.startswith((_SERVICE, "/grpc."))


def _body(**fields: object) -> bytes:
    return msgspec.json.encode({"model": MODEL, "max_tokens": 1, **fields})


def _message(prompts: list[object]) -> bytes:
    return pb.GenerateRequest(model=MODEL, prompts=prompts, sampling={"max_tokens": 1}).SerializeToString()


def _ids(count: int) -> list[int]:
    return _rng.choices(range(258, 1900), k=count)


def _longest_prompts() -> list[list[int]]:
    return [_ids(CONTEXT_TOKENS - 2) for _ in range(MAX_REQUEST_TOKENS // CONTEXT_TOKENS)]


def _text(characters: int) -> str:
    """The toy tokenizer has a token for each character."""
    return "".join(_rng.choices("abcdefg ", k=characters))


def _nested(depth: int) -> msgspec.Raw:
    return msgspec.Raw(b"[" * depth + b"]" * depth)


def _tools() -> list[object]:
    parameters = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    functions = [{"name": f"f{number}", "strict": True, "parameters": parameters} for number in range(MAX_TOOLS)]
    return [{"type": "function", "function": function} for function in functions]


def _lists() -> bytes:
    listed = _ids(sampling.MAX_LISTED_TOKENS)
    stop = [_text(sampling.MAX_STOP_CHARACTERS) for _ in range(sampling.MAX_STOP_STRINGS)]
    return _body(prompt="Hello", stop=stop, stop_token_ids=listed)


def _largest_schema() -> object:
    schema = {"type": "string", "description": "é" * (MAX_SCHEMA_BYTES // 2 - _ROOM)}
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def _empty_messages(count: int) -> bytes:
    return _message([{"chat": {"messages": [{"role": "user"}] * count}}])


def _long_chat() -> bytes:
    return _message([{"chat": {"messages": _turns(1000, MAX_MESSAGE_BYTES // 1024)}}])


def _longest_texts() -> list[str]:
    return [_text(CONTEXT_TOKENS - _ROOM) for _ in range(MAX_REQUEST_TOKENS // CONTEXT_TOKENS)]


def _forwarded(label: str, make_messages: Callable[[], object]) -> Input:
    """A streamed chat, which the router must encode again."""
    return Input(f"{label}, for vLLM", CHAT, lambda: _body(messages=make_messages(), stream=True), is_forwarded=True)


def _image() -> object:
    url = "data:image/png;base64," + "A" * (_FORWARDED_BYTES - 2**20)
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def _turns(count: int, characters: int) -> object:
    text = _text(characters)
    return [{"role": ("user", "assistant")[at % 2], "content": f"{at}{text}"} for at in range(count)]


_FORWARDED_BYTES = 60 * 2**20
_TOO_LONG = "context"
_NO_GRAMMARS = "simulated workers"

INPUTS = {
    "size": Input("64 MiB of JSON", COMPLETION, lambda: _body(prompt="Hello", user="a" * (MAX_MESSAGE_BYTES - _ROOM))),
    "protobuf": Input(
        "64 MiB of protobuf", GRPC, lambda: _message([{"text": "a" * (MAX_MESSAGE_BYTES - _ROOM)}]), _TOO_LONG
    ),
    "chat": Input("A chat of 1,000 long messages over gRPC", GRPC, _long_chat, _TOO_LONG),
    "health": Input("64 MiB to gRPC's health check", "/grpc.health.v1.Health/Check", _long_chat, "at most"),
    "depth": Input("128 levels", COMPLETION, lambda: _body(prompt="Hello", metadata=_nested(limits.MAX_DEPTH - 1))),
    "items": Input(
        "1,048,576 strings, arrays and objects",
        COMPLETION,
        lambda: _body(prompt="Hello", metadata=[{"name": ["text"]}] * (limits.MAX_ITEMS // 4 - _ROOM)),
    ),
    "values": Input("8,388,608 values, as token ids", COMPLETION, lambda: _body(prompt=_longest_prompts())),
    "detokenize": Input(
        "The same to /detokenize", "/detokenize", lambda: _body(tokens=_ids(limits.MAX_VALUES - _ROOM))
    ),
    "tokenize": Input("The same, as text, to /tokenize", "/tokenize", lambda: _body(prompt=_longest_texts())),
    "fields": Input(
        "524,288 protobuf fields", GRPC, lambda: _empty_messages(limits.MAX_FIELDS // 2 - _ROOM), _TOO_LONG
    ),
    "messages": Input("131,072 messages over gRPC", GRPC, lambda: _empty_messages(CONTEXT_TOKENS), _TOO_LONG),
    "tokens": Input(
        "8,388,608 tokens over gRPC",
        GRPC,
        lambda: _message([{"token_ids": {"ids": ids}} for ids in _longest_prompts()]),
    ),
    "one": Input(
        "The same in one prompt", GRPC, lambda: _message([{"token_ids": {"ids": _ids(MAX_REQUEST_TOKENS)}}]), _TOO_LONG
    ),
    "ids": Input(
        "The same to Detokenize",
        f"{_SERVICE}Detokenize",
        lambda: pb.DetokenizeRequest(model=MODEL, token_ids=_ids(MAX_REQUEST_TOKENS)).SerializeToString(),
    ),
    "text": Input(
        "The same, as text, to Tokenize",
        f"{_SERVICE}Tokenize",
        lambda: pb.TokenizeRequest(
            model=MODEL, prompts=[{"text": text} for text in _longest_texts()]
        ).SerializeToString(),
    ),
    "packed": Input(
        "32 MiB of ids over gRPC",
        GRPC,
        lambda: _message([{"token_ids": {"ids": bytes(limits.MAX_PACKED_BYTES)}}]),
        "tokens in all",
    ),
    "prompt": Input("A text of 131,072 tokens", COMPLETION, lambda: _body(prompt=_text(CONTEXT_TOKENS - _ROOM))),
    "prompts": Input("16,384 prompts", COMPLETION, lambda: _body(prompt=[_ids(20) for _ in range(MAX_CHOICES)])),
    "samples": Input(
        "128 prompts with n = 128",
        COMPLETION,
        lambda: _body(prompt=[_ids(20) for _ in range(MAX_CHOICES // sampling.MAX_SAMPLES)], n=sampling.MAX_SAMPLES),
    ),
    "lists": Input("Full lists of stops", COMPLETION, _lists),
    "tools": Input("512 strict tools", CHAT, lambda: _body(messages=_HELLO, tools=_tools()), _NO_GRAMMARS),
    "schema": Input(
        "A schema of 8 MiB", COMPLETION, lambda: _body(prompt="Hello", response_format=_largest_schema()), _NO_GRAMMARS
    ),
    "image": _forwarded("A chat with an image", _image),
    "turns": _forwarded("A chat of 209,000 messages", lambda: _turns(limits.MAX_ITEMS // 5 - _ROOM, 0)),
    "texts": _forwarded("A chat of 1,000 long messages", lambda: _turns(1000, _FORWARDED_BYTES // 1024)),
}
