"""The output of a forwarded request: a server's reply, which passes unchanged but for `usage.prompts`."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from enum import Enum, auto

from warmroute_proto.errors import ServingError, SlowReaderError, UpstreamError
from warmroute_proto.link.jobs import Relayed, Sample, Update
from warmroute_proto.link.sse import EventSplitter, split_event
from warmroute_proto.replies import PromptUsage, Usage
from warmroute_proto.token_ids import count_ids
from warmroute_router.apis.forwarded import find_usage, is_failure, may_end_stream, with_usage_field
from warmroute_router.output.delivery import CannotResume, Remainder
from warmroute_router.output.interface import Accounts
from warmroute_router.output.usage import add_to_totals, sum_usage
from warmroute_router.placement.offers import Offer
from warmroute_router.request import ForwardedPrompt
from warmroute_servers.usage import ServerUsage

MAX_UNREAD_BYTES = 64 * 2**20
"""How far a stream's reader may fall behind."""


class _State(Enum):
    """WAITING leads to WHOLE, or to the other three in their order. A new attempt starts again from WAITING."""

    WAITING = auto()
    """The server has not answered."""
    WHOLE = auto()
    """Its answer is no stream, and is collected until the end."""
    OPEN = auto()
    """A stream has begun, with no whole event so far."""
    PASSING = auto()
    """Events go to the caller, so no other server can take over."""
    HOLDING = auto()
    """Events from the usage on wait for the job's end. A caller takes them as the cue for its next turn, and by
    then this turn is in the index."""


_STREAMING = (_State.OPEN, _State.PASSING, _State.HOLDING)


class Relay:
    """Read it once: by `events` and then `last_events`, or by `whole`. Both ways raise the request's ServingError."""

    def __init__(self, forwarded: ForwardedPrompt, accounts: Accounts) -> None:
        self.is_streamed = forwarded.relaying.is_streamed
        """Whether the caller asked for a stream."""
        self.server_error: UpstreamError | None = None
        """One inside the stream. The caller gets it as the server sent it."""
        self._forwarded = forwarded
        self._accounts = accounts
        self._offer: Offer | None = None
        self._state = _State.WAITING
        self._head = Relayed(b"")
        self._unread = bytearray()
        self._held: list[bytes] = []
        self._server_usage: ServerUsage | None = None
        self._output_events: int | None = None  # None until the server is known to have run the prompt.
        self._ending: asyncio.Future[ServingError | None] = asyncio.get_running_loop().create_future()
        self._news = asyncio.Event()
        self._shortcut: Callable[[bytes], bool] | None = None  # Set only while the reader waits.

    def begin(self, prompt_index: int, offer: Offer) -> None:
        self._offer = offer
        self._state = _State.WAITING
        self._head = Relayed(b"")
        self._splitter = EventSplitter()
        self._unread.clear()

    def take(self, prompt_index: int, update: Update) -> bool:
        if update.relayed:
            self._take_piece(update.relayed)
        if not update.deltas:
            return False
        self._output_events = self._output_events or 0
        self._accounts.permit.leave()
        return update.deltas[-1].finish_reason is not None

    def pass_on(self, piece: bytes) -> bool:
        shortcut = self._shortcut
        if shortcut is None or self._state is not _State.PASSING or self._splitter.rest or self.server_error:
            return False
        if not piece.endswith(b"\n\n") or may_end_stream(piece):
            return False
        self._accounts.trace.note_output()
        self._output_events = (self._output_events or 0) + piece.startswith(b"data:") + piece.count(b"\ndata:")
        if not shortcut(piece):
            self._shortcut = None
            self._news.set()
        return True

    def remainder(self, prompt_index: int) -> Remainder | CannotResume:
        if self._state in (_State.PASSING, _State.HOLDING):
            return CannotResume("the worker was lost in the middle of its reply")
        prompt = self._forwarded.prompt
        return Remainder(prompt, tuple(map(Sample, range(prompt.samples))), starts_over=True)

    def end(self, error: ServingError | None) -> None:
        self._ending.set_result(error)
        self._shortcut = None
        self._news.set()

    def close(self) -> Usage:
        """A reply that broke off has no usage, so each of its events counts as a token."""
        prompt = self._forwarded.prompt
        assert prompt.forward is not None
        if self._offer is None or not prompt.sampling.max_tokens:  # Without `max_tokens`, the route runs no prompt.
            return sum_usage([], 0)
        if usage := self._server_usage:
            used = self._as_served(usage)
            output_tokens = usage.completion_tokens or usage.output_tokens or 0
        elif self._head.status in (0, 200) and self._output_events is not None:
            rendered_tokens = count_ids(prompt.forward.rendered_ids(prompt.token_ids))
            used = PromptUsage(rendered_tokens, None, 0, self._offer.worker.member.name)
            output_tokens = self._output_events
        else:
            return sum_usage([], 0)
        add_to_totals(self._accounts.totals, used, by_messages=self._forwarded.is_placed_by_messages)
        self._accounts.trace.is_estimate = usage is None
        self._accounts.trace.saved_seconds = self._offer.worker.prefill_seconds(used.cached_tokens or 0)
        return sum_usage([used], output_tokens)

    async def turns_out_a_stream(self, patience_seconds: float | None) -> bool:
        """Wait until that is clear, or take it for one when patience runs out."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_seconds):
                while self._state not in _STREAMING and not self._ending.done():
                    await self._next_news()
                return self._state in _STREAMING
        return True

    def whole(self) -> Relayed:
        self._raise_if_failed()
        body = bytes(self._unread)
        if self._head.status == 200 and (usage := find_usage(body, is_event=False)):
            self._server_usage = usage
            body = with_usage_field(body, "prompts", [self._as_served(usage)])
        return Relayed(body, self._head.status, self._head.content_type)

    async def events(self, shortcut: Callable[[bytes], bool]) -> AsyncIterator[bytes]:
        """Whole events only, so that a comment may go between any two.

        While the reader waits, they go to `shortcut` instead, which saves waking a task for each. Once that returns
        False, the next events come here at once, even if there are none.
        """
        while self._streamed_bytes or not self._ending.done():
            if not self._streamed_bytes:
                self._shortcut = shortcut
                await self._next_news()
                self._shortcut = None
            if self._streamed_bytes:
                events = bytes(self._unread)
                self._unread.clear()
                yield events
            elif not self._ending.done():
                yield b""

    @property
    def _streamed_bytes(self) -> int:
        return len(self._unread) if self._state in _STREAMING else 0

    def last_events(self) -> bytes:
        self._raise_if_failed()
        if self._state not in _STREAMING:
            raise UpstreamError.from_body(bytes(self._unread), self._head.status)
        events = []
        for event in self._held:
            head, data = split_event(event)
            usage = find_usage(data, is_event=True)
            if usage is None:
                events.append(event)
            elif not self._forwarded.relaying.hides_usage:
                events.append(b"%bdata: %b" % (head, with_usage_field(data, "prompts", [self._as_served(usage)])))
        return b"".join([event + b"\n\n" for event in events])

    def _take_piece(self, piece: Relayed) -> None:
        if piece.status:
            self._head = piece
            is_stream = piece.status == 200 and piece.content_type.startswith("text/event-stream")
            self._state = _State.OPEN if is_stream else _State.WHOLE
        if self._state is _State.WHOLE:
            self._unread += piece.body
            return
        if piece.body:
            self._accounts.trace.note_output()
        for event in self._splitter.push(piece.body):
            self._take_event(event)
        if self._shortcut and self._unread:
            events = bytes(self._unread)
            self._unread.clear()
            if not self._shortcut(events):
                self._shortcut = None
        if not self._shortcut:
            self._news.set()
        if len(self._unread) > MAX_UNREAD_BYTES:
            raise SlowReaderError(f"more than {MAX_UNREAD_BYTES} bytes of the stream were left unread")

    def _take_event(self, event: bytes) -> None:
        data = split_event(event)[1]
        if is_failure(data):
            self.server_error = UpstreamError.from_body(data)
        self._server_usage = find_usage(data, is_event=True) or self._server_usage
        if self._server_usage:
            self._state = _State.HOLDING
            self._held.append(event)
            return
        self._state = _State.PASSING
        self._unread += event + b"\n\n"
        if not self.server_error and data not in (b"", b"[DONE]"):
            self._output_events = (self._output_events or 0) + 1

    def _as_served(self, usage: ServerUsage) -> PromptUsage:
        assert self._offer is not None
        tokens = usage.all_prompt_tokens
        predicted_tokens = min(self._offer.known_tokens, tokens)
        return PromptUsage(tokens, usage.cached_tokens, predicted_tokens, self._offer.worker.member.name)

    async def _next_news(self) -> None:
        self._news.clear()
        await self._news.wait()

    def _raise_if_failed(self) -> None:
        if error := self._ending.result():
            raise error
