"""vLLM's routes that give a request's token ids without running it. This does no I/O.

A `/render` route takes the request as it is, but newer servers open those only with a flag. `/tokenize` is always
there, takes only chats, and passes over some of their fields.
"""

from typing import Any

import msgspec

from warmroute_servers.backend import COMPLETION_WITH_SUFFIX, IdQuestion, IdRoute
from warmroute_servers.token_routes import as_it_is, read_ids

_CURE = "start vLLM 0.32 or later with --enable-scale-out"
_TOKENIZED_FIELDS = (
    *("model", "messages", "add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("chat_template", "chat_template_kwargs"),
)
_UNTOKENIZED_FIELDS = ("response_format", "truncate_prompt_tokens")
"""They may change a chat's prompt, and `/tokenize` passes over them."""
_MODELS_WITHOUT_TEMPLATE = ("gpt_oss",)
"""Before 0.36, `/tokenize` uses the template that their chats do not."""
_ALIKE_VERSION = (0, 36)


class _Thinking(msgspec.Struct):
    thinking: Any = None


def _read_listed_ids(reply: bytes) -> bytes:
    """A completion's rendering is a list, with an entry for each prompt."""
    (entry,) = msgspec.json.decode(reply, type=tuple[msgspec.Raw])
    return read_ids(bytes(entry))


def _as_message(body: bytes, version: tuple[int, ...], model_type: str) -> IdQuestion:
    """Where a template cannot stop thinking, vLLM runs the request at a low effort, but used to render it at none."""
    thinking = msgspec.json.decode(body, type=_Thinking).thinking
    is_disabled = isinstance(thinking, dict) and thinking.get("type") == "disabled"
    return IdQuestion(body, is_sure=version >= _ALIKE_VERSION or not is_disabled)


def _as_tokenized_chat(body: bytes, version: tuple[int, ...], model_type: str) -> IdQuestion:
    """What the chat route would do to the request before its template is done here."""
    fields = {name: value for name, value in msgspec.json.decode(body).items() if value is not None}
    asked = {name: fields[name] for name in _TOKENIZED_FIELDS if name in fields}
    if fields.get("tools"):
        asked["tools"] = fields["tools"]
    if isinstance(messages := asked.get("messages"), list):
        asked["messages"] = list(map(_with_reasoning_renamed, messages))
    if isinstance(given := asked.get("chat_template_kwargs", {}), dict):
        settings = {name: fields[name] for name in ("documents", "reasoning_effort") if name in fields}
        thinks = {"enable_thinking": fields["reasoning_effort"] != "none"} if "reasoning_effort" in fields else {}
        asked["chat_template_kwargs"] = thinks | given | settings
    is_plain = fields.get("tool_choice", "auto") == "auto" and not any(name in fields for name in _UNTOKENIZED_FIELDS)
    return IdQuestion(msgspec.json.encode(asked), is_sure=is_plain and model_type not in _MODELS_WITHOUT_TEMPLATE)


def _with_reasoning_renamed(message: object) -> object:
    if isinstance(message, dict) and message.get("reasoning") is None and "reasoning_content" in message:
        message["reasoning"] = message.pop("reasoning_content")
    return message


VLLM_ID_ROUTES = {
    "/v1/chat/completions": (
        IdRoute("/v1/chat/completions/render", as_it_is, read_ids, _CURE),
        IdRoute("/tokenize", _as_tokenized_chat, read_ids, _CURE),
    ),
    "/v1/completions": (IdRoute("/tokenize", as_it_is, read_ids, "let that route through to vLLM"),),
    COMPLETION_WITH_SUFFIX: (IdRoute("/v1/completions/render", as_it_is, _read_listed_ids, _CURE),),
    "/v1/responses": (IdRoute("/v1/responses/render", as_it_is, read_ids, _CURE),),
    "/v1/messages": (IdRoute("/v1/messages/render", _as_message, read_ids, _CURE),),
}
