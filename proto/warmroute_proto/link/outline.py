"""A request's *outline*: its conversation as bytes, which stand in for token ids where we cannot know those.

Every four bytes count as one id, which is about the length of a token. So an outline is hashed, looked up and priced
like any prompt, and a later turn's outline starts with the earlier one's. What clients change from turn to turn,
without changing the prompt, is left out.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from warmroute_proto.token_ids import ID_BYTES

BILLING_LINE = "x-anthropic-billing-header"
"""Starts a line of Claude Code's system prompt that changes with every request. vLLM leaves it out."""

HEAD_FIELDS = ("chat_template_kwargs", "tools", "instructions", "system")

_INCIDENTAL = frozenset({"annotations", "cache_control", "id", "logprobs", "signature", "status", "type"})

_MESSAGE_STEP_BYTES = 32 * ID_BYTES
"""A message is padded to a multiple of this, so that with the usual block sizes even a short one has a hash."""
_MEDIA_BYTES = 512 * ID_BYTES
"""The length of an image's data says nothing about its tokens."""
_SLICE_CHARACTERS = 2**17
_MAX_VALUES = 2**16
"""An outline ends with the part that reaches this many values. A body can hold millions that no template prints."""


class _Part(NamedTuple):
    text: bytes
    values: int


ReadEach = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


def outline_of(fields: Mapping[str, Any], max_tokens: int, read_each: ReadEach = map) -> bytes:
    return join_outline(outline_parts(fields, max_tokens, read_each), max_tokens)


def outline_parts(fields: Mapping[str, Any], max_tokens: int, read_each: ReadEach) -> list[bytes]:
    """One for each of `HEAD_FIELDS`, and then one for each message.

    `read_each` applies a function to each message or tool, and may remember what it gave.
    """
    texts = []
    values_left = _MAX_VALUES
    bytes_left = max_tokens * ID_BYTES
    for text, values in _parts(fields, read_each):
        texts.append(text)
        values_left -= values
        bytes_left -= len(text)
        if values_left <= 0 or bytes_left <= 0:
            break
    return texts


def join_outline(texts: list[bytes], max_tokens: int) -> bytes:
    # The last id of a prompt never counts towards a hit.
    return b"".join([*texts, bytes(ID_BYTES)])[: max_tokens * ID_BYTES]


def _parts(fields: Mapping[str, Any], read_each: ReadEach) -> Iterator[_Part]:
    """In the order in which templates print them."""
    yield _read_part(fields.get("chat_template_kwargs") or [])
    tools = _as_list(fields.get("tools"))[:_MAX_VALUES]
    yield _padded(read_each(_read_tool, tools), len(tools))
    yield _read_part(fields.get("instructions") or [])
    yield _read_part(fields.get("system") or [])
    yield from read_each(_read_part, _as_list(fields.get("messages")))
    given = fields.get("input")
    is_text = bool(given) and isinstance(given, str)
    yield from read_each(_read_part, [{"role": "user", "content": given}] if is_text else _as_list(given))
    if "messages" not in fields and "input" not in fields:
        yield _read_part(fields.get("prompt") or [])


def _as_list(value: object) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _read_tool(tool: object) -> bytes:
    plain = {**tool, "cache_control": None} if isinstance(tool, dict) else tool
    return msgspec.json.encode(plain, order="sorted")


def _read_part(whole: object) -> _Part:
    """Values without their keys, so that a text reads the same as a string and as a list of one part."""
    texts = []
    values = 0
    pending = [("", whole)]
    while pending and values < _MAX_VALUES:
        key, value = pending.pop()
        values += 1
        room = max(_MAX_VALUES - values - len(pending), 0)
        if isinstance(value, dict):
            names = sorted(set(islice(value, room)) - _INCIDENTAL, reverse=True)
            pending += [(name, value[name]) for name in names]
        elif isinstance(value, list):
            pending += [(key, item) for item in reversed(value[:room])]
        elif isinstance(value, str) and (key in ("data", "url", "image_url", "file_data")):
            texts.append(_digest_media(value))
        elif value is not None:
            text = str(value)
            if text := text.partition("\n")[2] if text.startswith(BILLING_LINE) else text:
                texts.append(text.encode())
    return _padded(texts, values)


def _digest_media(text: str) -> bytes:
    """A slice at a time, so that other threads can run."""
    digest = hashlib.shake_128()
    for start in range(0, len(text), _SLICE_CHARACTERS):
        digest.update(text[start : start + _SLICE_CHARACTERS].encode())
    return digest.digest(min(len(text), _MEDIA_BYTES))


def _padded(texts: Iterable[bytes], values: int) -> _Part:
    text = b"\0".join(texts)
    return _Part(text + bytes(-len(text) % _MESSAGE_STEP_BYTES), values)
