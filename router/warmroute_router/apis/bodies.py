"""The bodies of OpenAI requests as typed models, and the `Request` that each stands for."""

from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec

from warmroute_proto.errors import InvalidRequestError, quote
from warmroute_proto.replies import ToolCall
from warmroute_router.apis.id_runs import joined, pack_end
from warmroute_router.request import Chat, Content, Message, PackedIds, Request, SamplingOptions, Truncation

_COMPLETION_TOKENS = 16
"""OpenAI's default for completions."""

Priority = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
FormatType = Literal["text", "json_object", "json_schema"]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _NamedSchema(msgspec.Struct):
    schema: dict[str, Any] | None = None


class _ResponseFormat(msgspec.Struct):
    type: FormatType
    json_schema: _NamedSchema | None = None

    def to_schema(self) -> dict[str, Any] | None:
        schema = None if self.json_schema is None else self.json_schema.schema
        return schema_of(self.type, schema, "response_format.json_schema")


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _FunctionUse(msgspec.Struct):
    """A past call, or a forced choice."""

    function: _Function
    id: str | None = None

    def to_call(self, index: int) -> ToolCall:
        arguments = self.function.arguments or ""
        text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
        return ToolCall(self.id or "", self.function.name, text, index)


class _Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_FunctionUse] | None = None
    tool_call_id: str | None = None
    audio: Any = None
    function_call: Any = None

    def to_message(self, number: int) -> Message:
        content = self.content
        if isinstance(content, str) and self == _Message(self.role, content):  # As most of a long chat is.
            return Message(self.role, content)
        field = f"messages[{number}]"
        for name in ("audio", "function_call"):
            if getattr(self, name) is not None:
                raise InvalidRequestError("not supported", field=f"{field}.{name}")
        if self.content is None and self.role != "assistant":
            raise InvalidRequestError("only an assistant's message may have none", field=f"{field}.content")
        return Message(
            role=self.role,
            content=_join_parts(field, self.content) if isinstance(self.content, list) else self.content or "",
            name=self.name or "",
            reasoning=self.reasoning_content or self.reasoning or "",
            tool_calls=[call.to_call(index) for index, call in enumerate(self.tool_calls or ())],
            tool_call_id=self.tool_call_id or "",
        )


class _ChatFields(msgspec.Struct, kw_only=True):
    messages: list[_Message]
    tools: list[dict[str, Any]] = []
    tool_choice: str | _FunctionUse = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str = ""
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def to_chat(self) -> Chat:
        choice = self.tool_choice
        return Chat(
            messages=[message.to_message(number) for number, message in enumerate(self.messages)],
            tools=self.tools,
            tool_choice=choice if isinstance(choice, str) else "required",
            tool_name="" if isinstance(choice, str) else choice.function.name,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class GenerationBody(msgspec.Struct, kw_only=True):
    """What completions and chats share."""

    model: str = ""
    cache_salt: str = ""
    priority: Priority = 0
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    n: int | None = None
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    echo: bool = False
    score_from: int | None = None
    response_format: _ResponseFormat | None = None
    skip_special_tokens: bool = True

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def streams_running_usage(self) -> bool:
        return self.streams_usage and bool(self.stream_options and self.stream_options.continuous_usage_stats)

    def _options(self, **own: Any) -> SamplingOptions:
        given = dict(zip(_OPTIONS, _get_options(self), strict=True))
        given["stop"] = [self.stop] if isinstance(self.stop, str) and self.stop else self.stop or ()
        given["json_schema"] = self.response_format and self.response_format.to_schema()
        return SamplingOptions(**{**given, **own}, keep_special_tokens=not self.skip_special_tokens)


_OPTIONS = [name for name in GenerationBody.__struct_fields__ if name in SamplingOptions.__struct_fields__]
_get_options = attrgetter(*_OPTIONS)


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[Any]
    logprobs: int | bool | None = None
    add_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def to_request(self, token_ids: PackedIds | None = None) -> Request:
        """`token_ids` stand in for the prompt."""
        options = self._options(
            logprobs=None if self.logprobs is None or self.logprobs is False else int(self.logprobs),
            keeps_stop_text=self.include_stop_str_in_output,
        )
        kept_tokens = self.truncate_prompt_tokens
        prompts = _split_prompts(self.prompt) if token_ids is None else [token_ids]
        return Request(
            prompts,
            options,
            self.model,
            self.cache_salt,
            self.add_special_tokens,
            _COMPLETION_TOKENS,
            priority=self.priority,
            truncation=None if kept_tokens is None else Truncation(kept_tokens, self.truncation_side == "left"),
            echoes_text=not self.return_token_ids,  # As on vLLM, the ids then stand for the prompt's text.
        )


class ChatBody(GenerationBody, kw_only=True):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def to_request(self, chat: Chat) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("needs logprobs to be true", field="top_logprobs")
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        options = self._options(max_tokens=max_tokens, logprobs=self.top_logprobs if self.logprobs else None)
        return Request([chat], options, self.model, self.cache_salt, priority=self.priority)


class ModelField(msgspec.Struct):
    """All that must be known of a body before its model is."""

    model: str | None = None


class DetokenizeBody(msgspec.Struct):
    tokens: list[Any]
    model: str = ""

    def token_ids(self) -> list[int] | PackedIds:
        """Raises ValidationError."""
        tokens = joined(self.tokens)
        return tokens if isinstance(tokens, PackedIds) else msgspec.convert({"tokens": tokens}, _Tokens).tokens


class _Tokens(msgspec.Struct):
    tokens: list[int]


def schema_of(kind: FormatType, schema: dict[str, Any] | None, field: str) -> dict[str, Any] | None:
    """What an answer in that format is held to. `field` names the object that should hold `schema`."""
    if kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    if schema is None:
        raise InvalidRequestError("give the schema", field=f"{field}.schema")
    return schema


def chat_of(fields: dict[str, Any]) -> Chat:
    return msgspec.convert(fields, _ChatFields).to_chat()


def message_of(fields: object) -> Message:
    """One message of a chat. Its errors name it as the first."""
    return msgspec.convert(fields, _Message).to_message(0)


def _join_parts(field: str, parts: list[_Part]) -> str:
    texts = []
    for number, part in enumerate(parts):
        text = {"text": part.text, "refusal": part.refusal}.get(part.type)
        if text is None:
            problem = "has no text" if part.type == "text" else "is not supported; these workers take text only"
            raise InvalidRequestError(
                f"a part of type {quote(part.type)} {problem}", field=f"{field}.content[{number}]"
            )
        texts.append(text)
    return "\n".join(texts)


def _split_prompts(prompt: str | list[Any]) -> list[Content]:
    items = [prompt] if isinstance(prompt, str) or (prompt and not isinstance(prompt[0], str | list)) else prompt
    prompts: list[Content] = []
    for number, item in enumerate(items):
        if items is prompt and isinstance(item, list):
            pack_end(item)  # In place, since the body's fields live as long as the request.
        content = joined(item)
        is_read = isinstance(content, str | PackedIds)
        try:
            prompts.append(content if is_read else msgspec.convert(content, list[int], strict=False))
        except msgspec.ValidationError:
            field = f"prompt[{number}]" if items is prompt else "prompt"
            raise InvalidRequestError("a prompt is a string or a list of token ids", field=field) from None
    return prompts
