"""A forwarded request's *fingerprint*: all that may decide how a server renders it, but for its messages' words.

It has two parts. The *setting* is the request's tools, and every field that is not known to leave the prompt alone.
The *features* say how its messages are built: the keys and parts of each, which kinds follow one another, and what is
unusual about their texts. A later turn has the same setting, and soon brings no new feature.
"""

import json
from collections.abc import Hashable, Sequence
from itertools import chain, groupby, pairwise, repeat
from typing import Any, NamedTuple

import msgspec

from warmroute_proto.link.outline import BILLING_LINE
from warmroute_router.apis.chats import Fields
from warmroute_router.apis.known_items import read_each
from warmroute_router.request import INSTRUCTION_ROLES

Features = frozenset[Hashable]

_CONVERSATION_FIELDS = frozenset(("instructions", "system", "messages", "input", "tools"))
_UNRENDERED_FIELDS = frozenset(
    (
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "n", "ignore_eos"),
        *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_sequences", "stop_token_ids", "logit_bias"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "logprobs", "top_logprobs"),
        *("stream", "stream_options", "return_token_ids", "include", "store", "priority", "cache_salt"),
        *("user", "metadata", "client_metadata", "prompt_cache_key", "safety_identifier", "request_id", "session_id"),
    )
)
_NO_SETTINGS = _CONVERSATION_FIELDS | _UNRENDERED_FIELDS
_CACHE_MARK = "cache_control"
"""Claude Code moves it to the newest message in every turn."""
_LABELS = frozenset(("role", "type", "status", "phase", "channel"))
_ARGUMENTS = frozenset(("arguments", "input"))
_MEDIA_KEYS = frozenset(
    (
        *("image_url", "image_embeds", "audio_url", "audio_embeds", "input_audio", "video_url", "video_embeds"),
        *("prompt_embeds", "file", "file_id", "file_url", "file_data", "source"),
    )
)
_print_json = json.JSONEncoder(ensure_ascii=False).encode
_MAX_ITEMS = 2**14
_MAX_ITEM_VALUES = 2**12


class _Kind(NamedTuple):
    """Of one message, or one item of a response's input."""

    structure: int
    traits: tuple[int, ...]
    role: str
    """Empty for what is not a message of its own, such as a call or a call's result."""


_OPAQUE = _Kind(0, (), "")


class _OpaqueError(Exception):
    """An item has media, or too many parts to describe."""


class Fingerprint(NamedTuple):
    setting: int
    features: Features
    items: list[Any]
    """With any system prompt that has a field of its own."""
    kinds: list[_Kind]

    @property
    def later_items(self) -> int:
        """How many items follow the *opening*, which is all before the assistant's first turn."""
        roles = (kind.role for kind in self.kinds)
        opening = next(
            (at for at, role in enumerate(roles) if role not in (*INSTRUCTION_ROLES, "user")), len(self.kinds)
        )
        return len(self.kinds) - opening

    def split(self) -> tuple[int, Features]:
        """The opening word for word, and the features of the rest. Servers may move any system message to the front."""
        end = len(self.kinds) - self.later_items
        pairs = zip(self.items[end:], self.kinds[end:], strict=True)
        moved = [item for item, kind in pairs if kind.role in INSTRUCTION_ROLES]
        return hash((end, *read_each(_digest, self.items[:end] + moved))), _features_of(self.kinds[end:])


def fingerprint_of(path: str, fields: Fields) -> Fingerprint | None:
    """None if token ids do not describe the prompt, as with an image. `fields` may be recalled. Raises HttpError."""
    items = _items_of(fields)
    tools = fields.get("tools")
    if len(items) > _MAX_ITEMS or (isinstance(tools, list) and len(tools) > _MAX_ITEMS):
        return None
    kinds = list(read_each(_kind_of, items))
    if _OPAQUE in kinds:
        return None
    others = {name: fields[name] for name in sorted(fields.keys() - _NO_SETTINGS)}
    listed = tuple(read_each(_digest, tools)) if isinstance(tools, list) else _digest(tools)
    return Fingerprint(hash((path, _digest(others), listed)), _features_of(kinds), items, kinds)


def cuts_long_prompts(fields: Fields) -> bool:
    """Then the prompt depends on its length, which no fingerprint has."""
    return fields.get("truncate_prompt_tokens") is not None or fields.get("truncation") not in (None, "disabled")


def _items_of(fields: Fields) -> list[Any]:
    items = []
    for name, role in (("instructions", "system"), ("system", "system"), ("messages", "user"), ("input", "user")):
        value = fields.get(name)
        if isinstance(value, list) and role == "user":
            items += value
        elif isinstance(value, list):
            items.append({"role": role, name: [BILLING_LINE if _is_billing_line(part) else part for part in value]})
        elif value is not None:
            items.append({"role": role, name: value})
    return items


def _is_billing_line(part: object) -> bool:
    text = part.get("text") if isinstance(part, dict) else None
    return isinstance(text, str) and text.startswith(BILLING_LINE)


def _features_of(kinds: Sequence[_Kind]) -> Features:
    """Templates treat the turn that is under way unlike those before it, so its kinds count twice."""
    structures, traits, roles = zip(*kinds, strict=True) if kinds else ((), (), ())
    turn_start = len(roles) - 1 - roles[::-1].index("user") if "user" in roles else 0
    return frozenset(
        chain(
            pairwise(("start", *structures, "end")),
            *set(traits),
            zip(repeat("earlier"), set(structures[:turn_start])),
            zip(repeat("under way"), set(structures[turn_start:])),
        )
    )


def _digest(value: object) -> int:
    """The order of keys counts, since templates print it."""
    if isinstance(value, dict) and _CACHE_MARK in value:
        value = {name: part for name, part in value.items() if name != _CACHE_MARK}
    return hash(msgspec.json.encode(value))


def _kind_of(item: object) -> _Kind:
    reader = _StructureReader()
    try:
        structure = hash(reader.read("", item))
    except _OpaqueError:
        return _OPAQUE
    role = item.get("role") if isinstance(item, dict) and not reader.has_result else ""
    traits = tuple(hash((structure, trait)) for trait in reader.traits)
    return _Kind(structure, traits, role if isinstance(role, str) else "")


class _StructureReader:
    def __init__(self) -> None:
        self.traits: set[tuple[str, str]] = set()
        self.has_result = False
        self._values_left = _MAX_ITEM_VALUES

    def read(self, key: str, value: object) -> Hashable:
        self._values_left -= 1
        if self._values_left < 0 or (key in _MEDIA_KEYS and value):
            raise _OpaqueError
        if key in _ARGUMENTS and isinstance(value, dict):
            self._note_text(key, msgspec.json.encode(value).decode())
            return "object" if value else "empty object"
        if isinstance(value, dict):
            return tuple((name, self.read(name, part)) for name, part in value.items() if name != _CACHE_MARK)
        if isinstance(value, list):  # A run of like parts is one, or several.
            runs = groupby(self.read(key, part) for part in value)
            return "list", *((part, len(list(run)) > 1) for part, run in runs)
        if not isinstance(value, str):
            return repr(value)
        if key in _LABELS:
            self.has_result |= value == "tool_result"
            return "label", value
        self._note_text(key, value)
        if key == "arguments" and not _is_printed_again_as_is(value):
            self.traits.add((key, "is spelt otherwise"))
        return "text" if value else "empty text"

    def _note_text(self, key: str, text: str) -> None:
        if text[:1].isspace() or text[-1:].isspace():
            self.traits.add((key, "is blank" if text.isspace() else "has space around it"))
        if not text.isascii():
            self.traits.add((key, "is not ASCII"))
        if "</think>" in text:
            self.traits.add((key, "has a thought"))
        if text.startswith(BILLING_LINE):
            self.traits.add((key, "is a billing line"))


def _is_printed_again_as_is(arguments: str) -> bool:
    """Templates print a call's arguments anew, and some servers pass them on as they came."""
    try:
        return _print_json(json.loads(arguments)) == arguments
    except (ValueError, RecursionError):
        return False
