"""What the streams of the three APIs share: which events go to the caller at once, and which wait.

    opening   text   text   frame  frame   text   frame   call  call  finish  usage  end
    '- sent as they come -' '- deferred -' sent   '----------- held to the end -----------'

A frame opens or closes a part of the reply, and goes out with the next text. So the caller's copy always ends in the
middle of a text, which is where another server can carry on. What was deferred or held is then dropped, and so a tool
call arrives whole or not at all. The end is held for another reason too: a caller takes it as the cue for its next
turn, which must find this one in the index.
"""

from abc import ABC, abstractmethod
from typing import Any

import msgspec
from msgspec import Struct

from warmroute_proto.errors import UnavailableError, UpstreamError, one_line
from warmroute_proto.link.sse import split_event
from warmroute_proto.replies import PromptUsage
from warmroute_router.apis.forwarded import find_usage, is_failure, with_usage_field
from warmroute_router.output.cache_writes import with_cache_writes
from warmroute_router.output.streams.transcript import Kind, Tokens, Transcript
from warmroute_router.request import Relaying
from warmroute_servers.usage import ServerUsage

Json = dict[str, Any]
DONE = b"[DONE]"
UNREADABLE = (ValueError, RecursionError)


class Resumption(Struct, frozen=True):
    """How a later attempt differs from the caller's request."""

    prompt_tokens: int
    """The caller's. This and the next two are as on the server that began the reply."""
    cached_tokens: int | None
    created_tokens: int
    """Those that it added to its cache."""
    output: Tokens
    """What the new server gets as the end of its prompt. It will say what is unmatched again."""
    is_spent: bool = False
    """Whether the caller has had all the tokens that it allowed. The new server then only ends the reply."""

    def check_prompt(self, tokens: int | None) -> None:
        if tokens != self.prompt_tokens + len(self.output.ids):
            raise UnavailableError("the next server began the reply afresh; `warmroute status` may name the cause")


class Splice(ABC):
    """Turns a later attempt's events into those that the first server would have sent."""

    def __init__(self, resumption: Resumption | None, last_kind: Kind | None) -> None:
        """Without a resumption the attempt starts over, as the caller has had no more than the opening."""
        self.resumption = resumption
        self._last_kind = last_kind
        self._kind_to_check = last_kind
        self._repeat = resumption.output.unmatched_text if resumption else ""

    @abstractmethod
    def translate(self, fields: Json) -> list[Json]:
        """Raises UnavailableError if the attempt does not carry the reply on."""

    def _check_first_kind(self, kind: Kind) -> None:
        last_kind, self._kind_to_check = self._kind_to_check, None
        if last_kind is Kind.TEXT and kind is Kind.REASONING:
            raise UnavailableError("the next server took the answer for reasoning")

    def _without_repeat(self, text: str) -> str:
        repeated = self._repeat[: len(text)]
        if not text.startswith(repeated):
            raise UnavailableError("the next server went on with another word")
        self._repeat = self._repeat.removeprefix(repeated)
        return text.removeprefix(repeated)

    def _all_reasoning_tokens(self, reported_tokens: int) -> int:
        """vLLM counts a whole output as reasoning if the thought had ended in the prompt."""
        assert self.resumption is not None
        has_reasoned = self._last_kind is Kind.REASONING and not self.resumption.is_spent
        return self.resumption.output.reasoning_tokens + reported_tokens * has_reasoned


class Stream(ABC):
    """One reply, over all its attempts. Events come in without their blank line, and go out with it."""

    heartbeat = b""
    """An event that means nothing. Some clients give up on a stream that has only comments."""

    def __init__(self, relaying: Relaying) -> None:
        self.said = Transcript()
        self.bar: str | None = None
        """What the caller has been sent that no server can carry on from."""
        self.unknown_events = 0
        self.prompt_ids: msgspec.Raw | None = None
        self.prompt_usage: ServerUsage | None = None
        """The most that is known of the prompt from the server that began the reply."""
        self.next_sequence_number = 0
        self.splice: Splice | None = None
        self._relaying = relaying
        self._is_open = False
        self._forget_attempt()

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def restart(self, resumption: Resumption | None) -> None:
        self._forget_attempt()
        if resumption is None:
            self.prompt_usage = None
        if self._is_open or resumption:
            self.splice = self._new_splice(resumption)

    def take(self, event: bytes) -> bytes:
        """Returns what goes to the caller now. Only with a `splice` can it raise, and then UnavailableError."""
        head, data = split_event(event)
        if self.written_tokens is not None and (restated := with_cache_writes(data, self.written_tokens)) is not data:
            event, data = b"%bdata: %b" % (head, restated), restated
        if self.splice is None or not data.startswith(b"{"):
            return self._take(event, data)
        try:
            translated = self.splice.translate(msgspec.json.decode(data))
        except (*UNREADABLE, LookupError, TypeError, AttributeError) as error:
            raise UnavailableError(f"the next server's reply cannot be read ({one_line(error)})") from None
        events = []
        for fields in translated:
            data = msgspec.json.encode(fields)
            name = b"event: %b\n" % str(fields.get("type")).encode() if event.startswith(b"event:") else b""
            events.append(self._take(b"%bdata: %b" % (name, data), data))
        return b"".join(events)

    def ending(self, served: PromptUsage | None) -> bytes:
        """All that has waited. After a failure, only that and what followed it."""
        events = []
        for event in self._held[self._failed_at :] if self.failure else [*self._deferred, *self._held]:
            head, data = split_event(event)
            if served is None or find_usage(data, is_event=True) is None:
                events.append(event)
            elif not self._relaying.hides_usage:
                events.append(b"%bdata: %b" % (head, with_usage_field(data, "prompts", [served])))
        return b"".join([event + b"\n\n" for event in events])

    @abstractmethod
    def _take(self, event: bytes, data: bytes) -> bytes: ...

    @abstractmethod
    def _new_splice(self, resumption: Resumption | None) -> Splice: ...

    def _forget_attempt(self) -> None:
        self.usage: ServerUsage | None = None
        """The final one."""
        self.written_tokens: int | None = None
        """To the cache, by a prefill server."""
        self.failure: UpstreamError | None = None
        self.is_whole = False
        self._deferred: list[bytes] = []
        self._held: list[bytes] = []
        self._failed_at = 0

    def _open(self, event: bytes) -> bytes:
        self._is_open = True
        return self._send(event)

    def _send(self, event: bytes) -> bytes:
        if self._held:
            return self._hold(event)
        if not self._deferred:
            return event + b"\n\n"
        events = b"\n\n".join([*self._deferred, event, b""])
        self._deferred.clear()
        return events

    def _defer(self, event: bytes) -> bytes:
        (self._held or self._deferred).append(event)
        return b""

    def _hold(self, event: bytes) -> bytes:
        self._held.append(event)
        return b""

    def _fail(self, event: bytes, failure: UpstreamError) -> bytes:
        if self.failure is None:
            self.failure = failure
            self._failed_at = len(self._held)
        return self._hold(event)

    def _take_other(self, event: bytes, data: bytes) -> bytes:
        """A comment, a failure, the usage, or something that only the caller may understand."""
        if not data:
            return event + b"\n\n"
        usage = find_usage(data, is_event=True)
        if usage:
            self.usage = usage
            self.prompt_usage = usage
        if is_failure(data):
            return self._fail(event, UpstreamError.from_body(data))
        if usage or data == DONE or self._held:
            return self._hold(event)
        self.bar = "events of an unknown kind"
        self.unknown_events += 1
        return self._send(event)


def part_usage(data: bytes) -> tuple[bytes, bytes]:
    """For a last chunk that has the usage too: its event without that, and the data of the chunk that OpenAI sends."""
    fields: Json = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    usage = msgspec.json.encode(fields | {"choices": []})
    del fields["usage"]
    return b"data: " + msgspec.json.encode(fields), usage
