"""The stream of /v1/chat/completions. The server was asked for its token ids, which most callers do not want to see."""

import re
from array import array
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Raw, Struct

from warmroute_proto.errors import UnavailableError, UpstreamError
from warmroute_router.output.streams.stream import DONE, UNREADABLE, Json, Resumption, Splice, Stream
from warmroute_router.output.streams.transcript import Kind
from warmroute_router.request import Relaying
from warmroute_servers.usage import ServerUsage

_IDS_KEY = b'"token_ids":['
_PROMPT_IDS_KEY = re.compile(rb'"prompt_token_ids":\s*(?=\[)')
_USAGE_KEY = b',"usage":{'
_USAGE_FIELD = re.compile(rb',"usage":\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\}')
_TEXT_FIELDS = {"reasoning": Kind.REASONING, "reasoning_content": Kind.REASONING, "content": Kind.TEXT}


class _Delta(Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Raw] | None = None


class _Choice(Struct, gc=False):
    delta: _Delta
    index: int = 0
    finish_reason: str | None = None
    token_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]] | None = None
    logprobs: dict[str, Raw] | None = None


class _Chunk(Struct, gc=False):
    choices: tuple[_Choice]


class _Opening(Struct):
    id: str | None = None
    created: int | None = None
    usage: ServerUsage | None = None


_read_chunk = msgspec.json.Decoder(_Chunk).decode
_SILENCE = _Delta()


class ChatStream(Stream):
    def __init__(self, relaying: Relaying) -> None:
        super().__init__(relaying)
        self._opening = _Opening()
        self._opened_choices: set[int] = set()

    def _forget_attempt(self) -> None:
        super()._forget_attempt()
        self._unsent_ids: list[int] = []
        self._finished_choices: set[int] = set()
        self._calls: dict[int, list[tuple[bytes, list[int]]]] = {}  # By the choice, where there are several.

    def _new_splice(self, resumption: Resumption | None) -> Splice:
        if resumption:
            self.said.token_ids = array("I", [*resumption.output.ids, *resumption.output.unmatched_ids])
        return _ChatSplice(resumption, self.said.kind, self._opening)

    def _take(self, event: bytes, data: bytes) -> bytes:
        bare, prompt_ids = _part_prompt_ids(data)
        try:
            (choice,) = _read_chunk(bare).choices
        except UNREADABLE:
            return self._take_end(event, data)
        delta = choice.delta
        reasoning = delta.reasoning or delta.reasoning_content
        if delta.role and not (delta.content or reasoning or delta.tool_calls or choice.finish_reason):
            return self._take_opening(event, bare, prompt_ids, choice.index)
        relaying = self._relaying
        if relaying.hides_ids and (at := event.rfind(_IDS_KEY)) > 0:
            event = b'%b"token_ids":null%b' % (event[:at], event[event.find(b"]", at) + 1 :])
        if relaying.hides_running_usage and (found := _USAGE_FIELD.match(event, event.rfind(_USAGE_KEY))):
            event = event[: found.start()] + event[found.end() :]
        if choice.finish_reason:
            return self._take_finish(event, choice)
        if relaying.hides_ids and not (delta.content or reasoning or choice.logprobs) and delta == _SILENCE:
            self._unsent_ids += choice.token_ids or ()  # The chunk is there only because we asked for these.
            return b""
        if relaying.choices > 1:
            return self._take_one_of_many(event, choice)
        if delta.tool_calls or self._held:
            return self._hold(event)
        self._unsent_ids += choice.token_ids or ()
        if not (delta.content or reasoning):
            return self._defer(event)
        said = self.said
        if reasoning:
            said.add(Kind.REASONING, reasoning)
        if delta.content:
            said.add(Kind.TEXT, delta.content)
        said.token_ids.extend(self._unsent_ids)
        self._unsent_ids.clear()
        return self._send(event)

    def _take_opening(self, event: bytes, data: bytes, prompt_ids: bytes, index: int) -> bytes:
        try:
            opening = msgspec.json.decode(data, type=_Opening)
            fields = msgspec.json.decode(data, type=dict[str, Raw])
        except UNREADABLE:
            return self._take_other(event, data)
        self._opening = _Opening(opening.id, opening.created)
        if prompt_ids:
            self.prompt_ids = Raw(prompt_ids)
            commas = np.count_nonzero(np.frombuffer(prompt_ids, np.uint8) == ord(","))
            self.prompt_usage = ServerUsage(prompt_tokens=int(commas) + 1)
        self.prompt_usage = opening.usage or self.prompt_usage
        if index in self._opened_choices:
            return b""
        self._opened_choices.add(index)
        if prompt_ids and not self._relaying.hides_ids:
            fields["prompt_token_ids"] = Raw(prompt_ids)
        if self._relaying.hides_running_usage:
            fields.pop("usage", None)
        return self._open(b"data: " + msgspec.json.encode(fields))

    def _take_finish(self, event: bytes, choice: _Choice) -> bytes:
        if choice.finish_reason in ("abort", "error"):
            return self._fail(event, UpstreamError("the reply was aborted", 503))
        self._finished_choices.add(choice.index)
        return self._take_one_of_many(event, choice) if self._relaying.choices > 1 else self._hold(event)

    def _take_one_of_many(self, event: bytes, choice: _Choice) -> bytes:
        """No choice waits for another's tool call."""
        if choice.delta.tool_calls or choice.index in self._calls:
            self._calls.setdefault(choice.index, []).append((event, choice.token_ids or []))
            if not choice.finish_reason:
                return b""
            held = self._calls.pop(choice.index)
            event = b"\n\n".join([each for each, _ in held])
            self._unsent_ids += [token for _, token_ids in held[:-1] for token in token_ids]
        self.bar = "several choices"
        self.said.token_ids.extend([*self._unsent_ids, *(choice.token_ids or ())])
        self._unsent_ids.clear()
        return self._send(event)

    def _take_end(self, event: bytes, data: bytes) -> bytes:
        events = self._take_other(event, data)
        if data == DONE:
            has_finished = len(self._finished_choices) >= self._relaying.choices
            self.is_whole = has_finished or bool(self.usage or self.unknown_events)
        return events


def _part_prompt_ids(data: bytes) -> tuple[bytes, bytes]:
    """A chunk with null in place of its prompt's ids, and those. Even to skip them would take a parser long."""
    key = _PROMPT_IDS_KEY.search(data)
    if key is None:
        return data, b""
    end = data.find(b"]", key.end()) + 1
    return b"%bnull%b" % (data[: key.end()], data[end:]), data[key.end() : end]


class _ChatSplice(Splice):
    def __init__(self, resumption: Resumption | None, last_kind: Kind | None, opening: _Opening) -> None:
        super().__init__(resumption, last_kind)
        self._names = {"id": opening.id, "created": opening.created}
        self._is_checked = False
        self._repeated_ids = list(resumption.output.unmatched_ids) if resumption else []

    def translate(self, fields: Json) -> list[Json]:
        if "choices" not in fields:
            return [fields]
        fields |= self._names
        if self.resumption is None:
            return [fields]
        if not self._is_checked:
            self.resumption.check_prompt(len(fields.get("prompt_token_ids") or ()))
            self._is_checked = True
            return []
        for choice in fields["choices"]:
            self._drop_repeated_text(choice["delta"])
            self._drop_repeated_ids(choice)
        if usage := fields.get("usage"):
            self._restate(usage, self.resumption)
        return [fields]

    def _drop_repeated_text(self, delta: Json) -> None:
        for name, kind in _TEXT_FIELDS.items():
            if text := delta.get(name):
                self._check_first_kind(kind)
                delta[name] = self._without_repeat(text)

    def _drop_repeated_ids(self, choice: Json) -> None:
        while self._repeated_ids and choice["token_ids"]:
            if choice["token_ids"].pop(0) != self._repeated_ids.pop(0):
                raise UnavailableError("the next server went on with another token")
            if choice.get("logprobs"):
                del choice["logprobs"]["content"][0]

    def _restate(self, usage: Json, resumption: Resumption) -> None:
        usage["prompt_tokens"] = resumption.prompt_tokens
        usage["completion_tokens"] += len(resumption.output.ids)
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        if details := usage.get("completion_tokens_details"):
            details["reasoning_tokens"] = self._all_reasoning_tokens(details.get("reasoning_tokens") or 0)
        if resumption.cached_tokens is None:
            usage.pop("prompt_tokens_details", None)
        elif details := usage.get("prompt_tokens_details"):
            details["cached_tokens"] = resumption.cached_tokens
            if "created_cache_tokens" in details:
                details["created_cache_tokens"] = resumption.created_tokens
