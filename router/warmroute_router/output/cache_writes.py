"""A split prompt is written to the cache by its prefill server, so the decoder's reply says that none of it was."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

_CARRIERS = ("response", "message")
_MESSAGES_COUNT = "cache_creation_input_tokens"
_DETAILS = {"prompt_tokens_details": "created_cache_tokens", "input_tokens_details": "cache_write_tokens"}
_NAMES = tuple(f'"{name}"'.encode() for name in (_MESSAGES_COUNT, *_DETAILS.values()))

_read_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def with_cache_writes(data: bytes, tokens: int | None) -> bytes:
    """Put the count in a reply's or an event's usage, if that has one. All else stays as it is."""
    if tokens is not None and any(name in data for name in _NAMES):
        with suppress(ValueError, RecursionError, TypeError, AttributeError, KeyError):
            return _restate(data, tokens)
    return data


def _restate(data: bytes, tokens: int) -> bytes:
    fields = _read_fields(data)
    if carrier := next((name for name in _CARRIERS if name in fields), None):
        return msgspec.json.encode(fields | {carrier: Raw(_restate(bytes(fields[carrier]), tokens))})
    usage: dict[str, Any] = msgspec.json.decode(fields["usage"])
    if usage.get(_MESSAGES_COUNT) is not None:
        unread_tokens = usage["input_tokens"] + usage[_MESSAGES_COUNT]
        usage[_MESSAGES_COUNT] = min(tokens, unread_tokens)
        usage["input_tokens"] = unread_tokens - usage[_MESSAGES_COUNT]
    for details, name in _DETAILS.items():
        if name in (usage.get(details) or ()):
            usage[details][name] = tokens
    return msgspec.json.encode(fields | {"usage": usage})
