"""A request's *outline*: its conversation as bytes, which stand in for token ids where we cannot know those.

Every four bytes count as one id, which is about the length of a token. So an outline is hashed, looked up and priced
like any prompt, and a later turn's outline starts with the earlier one's. What clients change from turn to turn,
without changing the prompt, is left out.
"""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import msgspec

from warmroute_proto.token_ids import ID_BYTES

BILLING_LINE = "x-anthropic-billing-header"
"""Starts a line of Claude Code's system prompt that changes with every request. vLLM leaves it out."""

_FIELDS = ("chat_template_kwargs", "tools", "instructions", "system", "messages", "input")
"""In the order in which templates print them."""
_INCIDENTAL = frozenset({"annotations", "cache_control", "id", "logprobs", "signature", "status", "type"})

_MESSAGE_STEP_BYTES = 32 * ID_BYTES
"""A message is padded to a multiple of this, so that with the usual block sizes even a short one has a hash."""
_MEDIA_BYTES = 512 * ID_BYTES
"""The length of an image's data says nothing about its tokens."""
_MAX_VALUES = 2**16
"""An outline ends after this many values. A body can hold millions that no template prints."""


def outline_of(fields: Mapping[str, Any], max_tokens: int) -> bytes:
    parts, walk = [], _Walk()
    for name in _FIELDS:
        value = fields.get(name) or []
        if name == "input" and isinstance(value, str):
            value = [{"role": "user", "content": value}]
        for item in value if isinstance(value, list) and name in ("messages", "input") else [value]:
            if not walk.values_left:
                break
            text = b"\0".join(walk.tool_texts(item) if name == "tools" else walk.texts(item))
            parts.append(text + bytes(-len(text) % _MESSAGE_STEP_BYTES))
    # The last id of a prompt never counts towards a hit.
    return b"".join([*parts, bytes(ID_BYTES)])[: max_tokens * ID_BYTES]


class _Walk:
    def __init__(self) -> None:
        self.values_left = _MAX_VALUES

    def tool_texts(self, tools: object) -> Iterator[bytes]:
        for tool in tools[: self.values_left] if isinstance(tools, list) else [tools]:
            self.values_left -= 1
            plain = {**tool, "cache_control": None} if isinstance(tool, dict) else tool
            yield msgspec.json.encode(plain, order="sorted")

    def texts(self, whole: object) -> Iterator[bytes]:
        """Values without their keys, so that a text reads the same as a string and as a list of one part."""
        pending = [("", whole)]
        while pending and self.values_left:
            key, value = pending.pop()
            self.values_left -= 1
            room = max(self.values_left - len(pending), 0)
            if isinstance(value, dict):
                names = sorted(set(islice(value, room)) - _INCIDENTAL, reverse=True)
                pending += [(name, value[name]) for name in names]
            elif isinstance(value, list):
                pending += [(key, item) for item in reversed(value[:room])]
            elif isinstance(value, str) and (key in ("data", "url", "image_url", "file_data")):
                yield hashlib.shake_128(value.encode()).digest(min(len(value), _MEDIA_BYTES))
            elif value is not None:
                text = str(value)
                if text := text.partition("\n")[2] if text.startswith(BILLING_LINE) else text:
                    yield text.encode()
