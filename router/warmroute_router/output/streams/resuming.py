"""Makes the request with which another server carries a stream on, or says why none can.

It is the caller's request, with the ids of the prompt and of the output so far in `kv_transfer_params`. vLLM runs those
in place of the messages, and its parsers tell from them whether a thought is open.
"""

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from warmroute_proto.token_ids import unpack_ids
from warmroute_router.apis.forwarded import CHAT
from warmroute_router.output.delivery import CannotResume
from warmroute_router.output.streams.stream import Stream
from warmroute_router.output.streams.transcript import Kind, Tokens, tokenize_continuation
from warmroute_router.request import ForwardedPrompt
from warmroute_router.text.tokenizer import TextTokenizer

_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_MEDIA = re.compile(
    rb'"(?:type"\s*:\s*"(?:image|document|file|input_(?:image|audio|file))"|(?:image|audio|video)_url"\s*:)'
)
_HARMONY_MARKER = "<|channel|>"


class _Format(Struct):
    type: str = "text"


class _Formatted(Struct):
    format: _Format | None = None


class _Asked(Struct):
    """The fields of the three APIs that a server's fresh start would bear on."""

    temperature: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    response_format: _Format | None = None
    text: _Formatted | None = None
    output_config: _Formatted | None = None
    structured_outputs: Any = None
    tool_choice: str | dict[str, Any] | None = None
    echo: bool | None = None
    include_reasoning: bool | None = None
    include: list[str] | None = None
    logprobs: bool | None = None
    stop: Any = None
    stop_sequences: Any = None
    thinking: dict[str, Any] | None = None
    min_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    max_tokens: int | None = None

    def find_bar(self) -> str | None:
        formats = (self.response_format, *(part and part.format for part in (self.text, self.output_config)))
        choice = self.tool_choice.get("type") if isinstance(self.tool_choice, dict) else self.tool_choice
        bars = {
            "a seed": self.seed is not None and self.temperature != 0,
            "penalties": self.presence_penalty or self.frequency_penalty,
            "enforced output": self.structured_outputs or any(each and each.type != "text" for each in formats),
            "a forced tool call": choice not in (None, "auto", "none"),
            "echo": self.echo,
            "hidden reasoning": self.include_reasoning is False,
            "logprobs": "message.output_text.logprobs" in (self.include or ()),
        }
        return next((name for name, holds in bars.items() if holds), None)


class Sequel(Struct, frozen=True):
    body: bytes
    prompt_tokens: int
    output: Tokens
    is_spent: bool
    is_tokenized_again: bool


def write_sequel(
    forwarded: ForwardedPrompt, stream: Stream, tokenizer: TextTokenizer, context_tokens: int
) -> Sequel | CannotResume:
    assert forwarded.prompt.forward is not None
    body = forwarded.prompt.forward.body
    try:
        asked = msgspec.json.decode(body, type=_Asked, strict=False)
        prompt = _find_prompt(forwarded, stream)
    except ValueError:
        return _barred_by("settings that the router cannot read")
    fields: dict[str, Any] = msgspec.json.decode(body, type=dict[str, Raw])
    if bar := stream.bar or asked.find_bar():
        return _barred_by(bar)
    if _MEDIA.search(fields.get("messages") or fields.get("input") or b""):
        return _barred_by("images, sound or files")
    if _HARMONY_MARKER in tokenizer.added_tokens:
        return _barred_by("gpt-oss's channels")
    if tokenizer.is_missing:
        return _barred_by("a model that has no tokenizer.json")
    if not prompt:
        return _barred_by("a prompt whose tokens are not known")

    has_ids = forwarded.relaying.api == CHAT.name
    if has_ids:
        output = stream.said.match_ids(tokenizer)
    else:  # With stop strings, a server holds back text, and so cuts its events inside tokens.
        output = stream.said.tokenize(tokenizer, prompt, by_event=not (asked.stop or asked.stop_sequences))
    if output is None:
        return _barred_by("output whose tokens are not known")
    if asked.temperature == 0 and "tools" in fields and stream.said.kind is Kind.TEXT:
        output = stream.said.back_to_a_word(output, tokenizer)
    if not has_ids or (forwarded.relaying.hides_ids and not asked.logprobs):
        output = output._replace(unmatched_ids=())  # The caller has not seen them.
    is_tokenized_again = not has_ids
    if asked.temperature != 0:  # Only a greedy server is sure to say again what is unmatched.
        if output.unmatched_ids:
            return _barred_by("sampled tokens that were shown ahead of their text")
        is_tokenized_again |= bool(output.unmatched_text)
        output = Tokens(output.ids + tokenize_continuation(tokenizer, output.unmatched_text), output.reasoning_tokens)

    limits = {name: limit for name in _LIMITS if (limit := getattr(asked, name))}
    allowed_tokens = min(next(iter(limits.values()), context_tokens), context_tokens - len(prompt))
    is_spent = len(output.ids) >= allowed_tokens
    if is_spent and has_ids:  # A chat's last token comes with its finish, so only a miscount leads here.
        return _barred_by("no tokens left")
    if is_spent:  # A server must be asked for one token at least.
        output = output._replace(ids=output.ids[: max(0, allowed_tokens - 1)])
    _shorten(fields, asked, limits, len(output.ids))
    fields["kv_transfer_params"] = {"prompt_token_ids": prompt + output.ids}
    return Sequel(msgspec.json.encode(fields), len(prompt), output, is_spent, is_tokenized_again)


def _find_prompt(forwarded: ForwardedPrompt, stream: Stream) -> list[int]:
    """Empty if that is not certain. Raises ValueError."""
    if stream.prompt_ids:
        return msgspec.json.decode(stream.prompt_ids, type=list[int])
    if forwarded.is_placed_by_messages:
        return []
    is_refuted = stream.prompt_usage and stream.prompt_usage.all_prompt_tokens != forwarded.prompt.tokens
    return [] if is_refuted else list(unpack_ids(forwarded.prompt.token_ids))


def _shorten(fields: dict[str, Any], asked: _Asked, limits: dict[str, int], used_tokens: int) -> None:
    for name, limit in limits.items():
        fields[name] = max(1, limit - used_tokens)
    if asked.min_tokens:
        fields["min_tokens"] = max(0, asked.min_tokens - used_tokens)
    fields.pop("truncate_prompt_tokens", None)
    budget = (asked.thinking or {}).get("budget_tokens")
    if isinstance(budget, int) and "max_tokens" in limits and budget >= fields["max_tokens"]:
        fields["thinking"] = {"type": "adaptive"}  # Messages refuses a budget that the limit leaves no room for.


def _barred_by(cause: str) -> CannotResume:
    return CannotResume(f"the reply broke off, and no server can carry on one with {cause}")
