"""Reads the messages of router.proto into a `Request`. Every function may raise InvalidRequestError."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from warmroute_proto.errors import InvalidRequestError
from warmroute_proto.replies import ToolCall, from_message
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_router.apis.large_encoding import encode_utf8
from warmroute_router.apis.large_json import decode_in_pieces
from warmroute_router.errands import stop_if_abandoned
from warmroute_router.front.large_protobuf import parse_in_parts
from warmroute_router.intake.prompts import MAX_CHOICES
from warmroute_router.limits import LARGE_BYTES, SMALL_BYTES, check_json_limits, check_protobuf_limits
from warmroute_router.request import COMMON_ROLES, Chat, Content, Message, PackedIds, Request, SamplingOptions
from warmroute_router.tenants import Tenant

_ROLES = {role: role for role in COMMON_ROLES}


def message_parser(descriptor: Descriptor) -> Callable[[bytes], Any]:
    kind = GetMessageClass(descriptor)

    def parse(data: bytes) -> Any:
        try:
            check_protobuf_limits(data, descriptor)
            return kind.FromString(data) if len(data) <= SMALL_BYTES else parse_in_parts(kind(), data)
        except (ValueError, DecodeError) as error:
            raise InvalidRequestError(f"the request is not a usable {descriptor.name}: {error}") from None

    return parse


def decode_request(
    request: pb.GenerateRequest | pb.ExplainRequest, tenant: Tenant, first_prompt: PackedIds | None = None
) -> Request:
    """`first_prompt` has been lifted out of the message."""
    given = request.sampling
    options = {field.name: getattr(given, field.name) for field, _ in given.ListFields()}
    if "json_schema" in options:
        options["json_schema"] = _json_object("sampling.json_schema", options["json_schema"])
    prompts = decode_prompts(request.prompts, [first_prompt] if first_prompt else [])
    sampling = SamplingOptions(**options)
    return Request(prompts, sampling, request.model, request.cache_salt, tenant=tenant, priority=request.priority)


def decode_prompts(prompts: Sequence[pb.Prompt], before: Sequence[Content] = ()) -> list[Content]:
    if (count := len(before) + len(prompts)) > MAX_CHOICES:  # Millions of empty ones fit a message.
        raise InvalidRequestError(f"there are {count}; the limit is {MAX_CHOICES}", field="prompts")
    return [*before, *map(_decode_prompt, range(len(before), count), prompts or ())]


def decode_ids(given: Sequence[int]) -> Sequence[int] | PackedIds:
    """Through NumPy, no id becomes a Python object. One that does not fit is left for the intake to name."""
    ids = np.asarray(given)
    return PackedIds.narrow(ids.view(f"u{ids.itemsize}")) or given


def decode_detokenize(request: pb.DetokenizeRequest, _: Tenant) -> tuple[str, Sequence[int] | PackedIds]:
    """The model's name and the ids."""
    return request.model, decode_ids(request.token_ids)


def _decode_prompt(number: int, prompt: pb.Prompt) -> Content:
    stop_if_abandoned()
    match prompt.WhichOneof("content"):
        case "text":
            return prompt.text
        case "token_ids":
            return decode_ids(prompt.token_ids.ids)
        case "chat":
            return _decode_chat(f"prompts[{number}].chat", prompt.chat)
    return None


def _decode_chat(field: str, chat: pb.Chat) -> Chat:
    return Chat(
        messages=[_decode_message(message) for message in chat.messages],
        tools=[_json_object(f"{field}.tools[{number}]", tool) for number, tool in enumerate(chat.tools)],
        tool_choice=chat.tool_choice or "auto",
        tool_name=chat.tool_name,
        parallel_tool_calls=chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"),
        template_kwargs=_json_object(f"{field}.chat_template_kwargs", chat.chat_template_kwargs or "{}"),
        reasoning_effort=chat.reasoning_effort,
        add_generation_prompt=chat.add_generation_prompt or not chat.HasField("add_generation_prompt"),
        continue_final_message=chat.continue_final_message,
    )


def _decode_message(message: pb.Message) -> Message:
    """Equal roles and absent calls take no room of their own."""
    calls = tuple(from_message(call, ToolCall) for call in message.tool_calls)
    role = _ROLES.get(message.role, message.role)
    return Message(role, message.content, message.name, message.reasoning, calls, message.tool_call_id)


def _json_object(field: str, text: str) -> dict[str, Any]:
    try:
        data = encode_utf8(text)
        check_json_limits(data)
        return decode_in_pieces(data) if len(data) > LARGE_BYTES else msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"must be a JSON object: {error}", field=field) from None
