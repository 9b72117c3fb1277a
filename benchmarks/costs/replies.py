"""What came back. It is only kept while a round runs, and read afterwards."""

from dataclasses import dataclass, field
from functools import cached_property

import click
import msgspec

from costs.agent_bodies import Json
from costs.apis import Api
from warmroute_proto.link.sse import EventSplitter, split_event
from warmroute_servers.usage import ServerUsage


class CheckError(click.ClickException):
    """The work was not what the row claims to measure, so the row has no figure."""


def check(holds: bool, problem: str) -> None:
    if not holds:
        raise CheckError(problem)


@dataclass(frozen=True)
class Counts:
    prompt_tokens: int
    cached_tokens: int


def read_counts(usage: Json) -> Counts:
    given = msgspec.convert(usage, ServerUsage)
    if given.cached_tokens is None:
        raise CheckError(f"this usage has no cached tokens: {usage}")
    return Counts(given.all_prompt_tokens, given.cached_tokens)


@dataclass
class Stream:
    api: Api
    sent_at: float = 0.0
    pieces: list[tuple[float, bytes]] = field(default_factory=list)
    """Each read of the socket, and when it came."""

    @cached_property
    def token_moments(self) -> list[float]:
        return [moment for moment, event in self._events if self.api.is_token(event)]

    @property
    def reply_id(self) -> str:
        _, first = self._events[0]
        return str((first.get("response") or first.get("message") or first)["id"])

    @property
    def counts(self) -> Counts:
        for _, event in reversed(self._events):
            if usage := event.get("response", event).get("usage"):
                return read_counts(usage)
        raise CheckError("a stream ended without its usage")

    @cached_property
    def _events(self) -> list[tuple[float, Json]]:
        splitter = EventSplitter()
        events = []
        for moment, piece in self.pieces:
            for event in splitter.push(piece):
                _, data = split_event(event)
                if data.startswith(b"{"):
                    events.append((moment, msgspec.json.decode(data)))
        for _, event in events:
            check(not event.get("error"), f"a stream failed: {event.get('error')}")
        return events
