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
from warmroute_router.output.streams.asked import Asked
from warmroute_router.output.streams.stream import Stream
from warmroute_router.output.streams.transcript import Kind, Tokens, Transcript, tokenize_continuation
from warmroute_router.request import ForwardedPrompt
from warmroute_router.text.tokenizer import TextTokenizer

_MEDIA = re.compile(
    rb'"(?:type"\s*:\s*"(?:image|document|file|input_(?:image|audio|file))"|(?:image|audio|video)_url"\s*:)'
)
_HARMONY_MARKER = "<|channel|>"


class Sequel(Struct, frozen=True):
    body: bytes
    prompt_tokens: int
    output: Tokens
    is_spent: bool
    is_tokenized_again: bool


class _BarredError(Exception):
    """Its text ends the sentence "no server can carry on a reply with"."""


def write_sequel(
    forwarded: ForwardedPrompt, stream: Stream, tokenizer: TextTokenizer, context_tokens: int
) -> Sequel | CannotResume:
    try:
        return _write_sequel(forwarded, stream, tokenizer, context_tokens)
    except _BarredError as bar:
        return CannotResume(f"the reply broke off, and no server can carry on one with {bar}")
    except ValueError:
        return CannotResume("the reply broke off, and the router cannot read what it needs to carry it on")


def _write_sequel(forwarded: ForwardedPrompt, stream: Stream, tokenizer: TextTokenizer, context_tokens: int) -> Sequel:
    assert forwarded.prompt.forward is not None
    body = forwarded.prompt.forward.body
    asked = msgspec.json.decode(body, type=Asked, strict=False)
    fields: dict[str, Any] = msgspec.json.decode(body, type=dict[str, Raw])
    if bar := stream.bar or asked.find_bar() or _find_other_bar(fields, tokenizer):
        raise _BarredError(bar)
    prompt = _find_prompt(forwarded, stream)
    has_ids = forwarded.relaying.api == CHAT.name
    output = _find_output(stream.said, prompt, asked, tokenizer, has_ids=has_ids)
    if asked.is_greedy and "tools" in fields and stream.said.kind is Kind.TEXT:
        output = stream.said.back_to_a_word(output, tokenizer)
    if not has_ids or (forwarded.relaying.hides_ids and not asked.logprobs):
        output = output._replace(unmatched_ids=())  # The caller has not seen them.
    is_tokenized_again = not has_ids or (bool(output.unmatched_text) and not asked.is_greedy)
    if not asked.is_greedy:
        output = _without_unmatched(output, tokenizer)

    allowed_tokens = min(next(iter(asked.limits.values()), context_tokens), context_tokens - len(prompt))
    is_spent = len(output.ids) >= allowed_tokens
    if is_spent and has_ids:  # A chat's last token comes with its finish, so only a miscount leads here.
        raise _BarredError("no tokens left")
    if is_spent:  # A server must be asked for one token at least.
        output = output._replace(ids=output.ids[: max(0, allowed_tokens - 1)])
    _shorten(fields, asked, len(output.ids))
    fields["kv_transfer_params"] = {"prompt_token_ids": prompt + output.ids}
    return Sequel(msgspec.json.encode(fields), len(prompt), output, is_spent, is_tokenized_again)


def _find_other_bar(fields: dict[str, Any], tokenizer: TextTokenizer) -> str | None:
    if _MEDIA.search(fields.get("messages") or fields.get("input") or b""):
        return "images, sound or files"
    if tokenizer.is_missing:
        return "a model that has no tokenizer.json"
    return "gpt-oss's channels" if _HARMONY_MARKER in tokenizer.added_tokens else None


def _find_prompt(forwarded: ForwardedPrompt, stream: Stream) -> list[int]:
    if stream.prompt_ids:
        return msgspec.json.decode(stream.prompt_ids, type=list[int])
    is_refuted = stream.prompt_usage and stream.prompt_usage.all_prompt_tokens != forwarded.prompt.tokens
    if forwarded.is_placed_by_messages or is_refuted:
        raise _BarredError("a prompt whose tokens are not known")
    return list(unpack_ids(forwarded.prompt.token_ids))


def _find_output(
    said: Transcript, prompt: list[int], asked: Asked, tokenizer: TextTokenizer, *, has_ids: bool
) -> Tokens:
    """With stop strings, a server holds back text, and so cuts its events inside tokens."""
    has_stops = bool(asked.stop or asked.stop_sequences)
    output = said.match_ids(tokenizer) if has_ids else said.tokenize(tokenizer, prompt, by_event=not has_stops)
    if output is None:
        raise _BarredError("output whose tokens are not known")
    return output


def _without_unmatched(output: Tokens, tokenizer: TextTokenizer) -> Tokens:
    """Only a greedy server is sure to say that again."""
    if output.unmatched_ids:
        raise _BarredError("sampled tokens that were shown ahead of their text")
    return Tokens(output.ids + tokenize_continuation(tokenizer, output.unmatched_text), output.reasoning_tokens)


def _shorten(fields: dict[str, Any], asked: Asked, used_tokens: int) -> None:
    for name, limit in asked.limits.items():
        fields[name] = max(1, limit - used_tokens)
    if asked.min_tokens:
        fields["min_tokens"] = max(0, asked.min_tokens - used_tokens)
    fields.pop("truncate_prompt_tokens", None)
    budget = (asked.thinking or {}).get("budget_tokens")
    if isinstance(budget, int) and asked.max_tokens and budget >= fields["max_tokens"]:
        fields["thinking"] = {"type": "adaptive"}  # Messages refuses a budget that the limit leaves no room for.
