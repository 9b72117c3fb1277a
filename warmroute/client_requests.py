"""Turns a client's Python arguments into the messages of router.proto."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

import grpc
import msgspec

from warmroute_proto.errors import InvalidRequestError
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_router.apis.bodies import chat_of
from warmroute_router.apis.fields import typed_fields

Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a chat: a dict with `messages`, and perhaps `tools` and so on, as OpenAI spells them."""

Prompts = Prompt | Sequence[Prompt]


class Options(TypedDict, total=False):
    """The fields of `Sampling` in router.proto, and the request's own fields. None is unset."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    n: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    echo: bool | None
    score_from: int | None
    json_schema: Mapping[str, Any] | str | None
    keep_special_tokens: bool | None
    model: str | None
    cache_salt: str | None
    priority: int | None


class RequestError(grpc.RpcError):
    """A call failed. As with any gRPC error, `code()` is its status and `details()` names the cause."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(code, details)
        self._code, self._details = code, details

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details

    def __str__(self) -> str:
        return f"{self._code.name}: {self._details}"


@contextmanager
def encoding(field: str) -> Iterator[None]:
    """A value that does not even fit its message is refused as the router would refuse it."""
    try:
        yield
    except InvalidRequestError as error:
        raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, f"{field}.{error}") from None
    except (TypeError, ValueError) as error:
        raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, f"{field}: {error}") from None


def request_fields(prompts: Prompts, options: Options) -> dict[str, Any]:
    fields: dict[str, Any] = {"prompts": encode_prompts(prompts), "sampling": pb.Sampling()}
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise TypeError(f"unknown option {name!r}; there are {', '.join(Options.__annotations__)}")
        if name in pb.Sampling.DESCRIPTOR.fields_by_name:
            with encoding(f"sampling.{name}"):
                fields["sampling"].MergeFrom(pb.Sampling(**{name: _as_field(name, value)}))
        else:
            with encoding(name):
                fields[name] = getattr(pb.GenerateRequest(**{name: _as_field(name, value)}), name)
    return fields


def encode_prompts(prompts: Prompts) -> list[pb.Prompt]:
    with encoding("prompts"):
        items: list[Any] = [prompts] if isinstance(prompts, str | bytes | Mapping) else list(_as_python(prompts))
    if items and not isinstance(items[0], Iterable):
        items = [items]
    return [_encode_prompt(f"prompts[{number}]", item) for number, item in enumerate(items)]


def _encode_prompt(field: str, prompt: Any) -> pb.Prompt:
    if isinstance(prompt, str | bytes):
        with encoding(f"{field}.text"):
            return pb.Prompt(text=prompt)  # type: ignore[arg-type]
    if isinstance(prompt, Mapping):
        with encoding(f"{field}.chat"):
            return pb.Prompt(chat=_encode_chat(prompt))
    with encoding(f"{field}.token_ids"):
        return pb.Prompt(token_ids=pb.TokenIds(ids=list(_as_python(prompt))))


def _encode_chat(given: Mapping[str, Any]) -> pb.Chat:
    known = set(pb.Chat.DESCRIPTOR.fields_by_name) - {"tool_name"}
    if unknown := set(given) - known:
        raise ValueError(f"unknown key {min(unknown, key=str)!r}; a chat is a dict of {', '.join(sorted(known))}")
    with typed_fields():
        chat = chat_of({name: value for name, value in given.items() if value is not None})
    fields = msgspec.to_builtins(chat)
    fields["tools"] = [json.dumps(tool) for tool in chat.tools]
    fields["chat_template_kwargs"] = json.dumps(fields.pop("template_kwargs"))
    del fields["effort_is_hint"], fields["unlisted_tools"]
    return pb.Chat(**fields)


def _as_field(name: str, value: Any) -> Any:
    if name == "stop" and isinstance(value, str):
        return [value]
    return json.dumps(value) if name == "json_schema" and isinstance(value, Mapping) else value


def _as_python(values: Any) -> Any:
    """Tokenizers often return numpy arrays or tensors."""
    return values.tolist() if hasattr(values, "tolist") else values
