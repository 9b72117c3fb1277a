"""The output of a forwarded request: a server's reply, which passes as it was sent but for `usage.prompts`.

A stream outlives its server. The reply is billed as on the server that sent its first text, whoever ends it.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from enum import Enum, auto
from http import HTTPStatus

from msgspec.structs import replace

from warmroute_proto.errors import ServingError, SlowReaderError, UnavailableError, UpstreamError
from warmroute_proto.link.jobs import Relayed, Sample, Update
from warmroute_proto.link.sse import EventSplitter
from warmroute_proto.replies import Usage
from warmroute_proto.token_ids import pack_ids
from warmroute_router.apis.forwarded import CHAT, COMPLETIONS, MESSAGES, RESPONSES, find_usage, with_usage_field
from warmroute_router.output.bill import Bill
from warmroute_router.output.cache_writes import with_cache_writes
from warmroute_router.output.delivery import CannotResume, Remainder
from warmroute_router.output.interface import Accounts
from warmroute_router.output.streams.chat import ChatStream
from warmroute_router.output.streams.completions import CompletionStream
from warmroute_router.output.streams.messages import MessagesStream
from warmroute_router.output.streams.responses import ResponsesStream
from warmroute_router.output.streams.resuming import Sequel, write_sequel
from warmroute_router.output.streams.stream import Stream
from warmroute_router.placement.offers import Offer
from warmroute_router.request import ForwardedPrompt, Relaying
from warmroute_router.text.tokenizer import TextTokenizer
from warmroute_servers.connection import is_stream
from warmroute_servers.usage import ServerUsage

MAX_UNREAD_BYTES = 64 * 2**20
"""How far a stream's reader may fall behind."""
HEARTBEAT_SECONDS = 10.0
"""While a tool call is held back."""

_STREAMS: dict[str, Callable[[Relaying], Stream]] = {
    CHAT.name: ChatStream,
    COMPLETIONS.name: CompletionStream,
    RESPONSES.name: ResponsesStream,
    MESSAGES.name: MessagesStream,
}


class _Answer(Enum):
    """That of the present attempt."""

    AWAITED = auto()
    WHOLE = auto()
    """It is no stream, and is collected until its end."""
    STREAM = auto()


class Relay:
    """Read it once: by `events` and then `last_events`, or by `whole`. Both ways raise the request's ServingError."""

    def __init__(self, forwarded: ForwardedPrompt, tokenizer: TextTokenizer, accounts: Accounts) -> None:
        self.is_streamed = forwarded.relaying.is_streamed
        """Whether the caller asked for a stream."""
        self.stream = _STREAMS[forwarded.relaying.api](forwarded.relaying)
        self.retry_after: int | None = None
        self._forwarded = forwarded
        self._tokenizer = tokenizer
        self._accounts = accounts
        self._bill = Bill(forwarded)
        self._answer = _Answer.AWAITED
        self._is_sent = False
        self._has_streamed = False
        self._sequel: Sequel | None = None  # Of the last remainder.
        self._whole_usage: ServerUsage | None = None
        self._prefill_usage: ServerUsage | None = None
        self._unread = bytearray()
        self._heartbeat_at: float | None = None
        self._ending: asyncio.Future[ServingError | None] = asyncio.get_running_loop().create_future()
        self._news = asyncio.Event()
        self._shortcut: Callable[[bytes], bool] | None = None  # Set only while the reader waits.

    def begin(self, prompt_index: int, offer: Offer) -> None:
        self._offer = offer
        self._is_sent = True
        self._answer = _Answer.AWAITED
        self._head = Relayed(b"")
        self._whole = bytearray()
        self._splitter = EventSplitter()
        sequel, self._sequel = self._sequel, None
        self.stream.restart(self._bill.carry_over(sequel, self._prompt_usage) if sequel else None)
        self._prefill_usage = None

    def note_prefill(self, usage: ServerUsage) -> None:
        self._prefill_usage = usage
        self.stream.written_tokens = usage.written_tokens

    def correct_offer(self, offer: Offer) -> None:
        self._offer = offer

    def take(self, prompt_index: int, update: Update) -> bool:
        if update.relayed:
            self._take_piece(update.relayed)
        if not update.deltas:
            return False
        self._accounts.permit.leave()
        self.retry_after = update.retry_after
        if self._head.status in (0, HTTPStatus.OK):
            self._bill.start_on(self._offer)
        if update.deltas[-1].finish_reason is None:
            return False
        self._check_end()
        return True

    def pass_on(self, piece: bytes) -> bool:
        shortcut = self._shortcut
        stream = self.stream
        if shortcut is None or self._answer is not _Answer.STREAM or stream.splice or stream.is_holding:
            return False
        if self._splitter.rest:  # The event may prove too long, and nothing may be raised from here.
            return False
        if not shortcut(b"".join(map(stream.take, self._split(piece)))):
            self._shortcut = None
            self._news.set()
        return True

    def remainder(self, prompt_index: int) -> Remainder | CannotResume:
        prompt = self._forwarded.prompt
        stream = self.stream
        if stream.is_whole and not stream.failure:
            return Remainder(prompt, (), starts_over=True)
        if not stream.said and not stream.bar:
            return Remainder(prompt, tuple(map(Sample, range(prompt.samples))), starts_over=True)
        sequel = write_sequel(self._forwarded, stream, self._tokenizer, self._offer.worker.member.context_tokens)
        if isinstance(sequel, CannotResume):
            return sequel
        self._sequel = sequel
        assert prompt.forward is not None
        prompt = replace(prompt, forward=replace(prompt.forward, body=sequel.body), is_resumed=True)
        return Remainder(prompt, (Sample(0, pack_ids(sequel.output.ids)),), starts_over=stream.is_holding)

    def end(self, error: ServingError | None) -> None:
        self._ending.set_result(error)
        self._shortcut = None
        self._news.set()

    def close(self) -> Usage:
        """A reply that did not reach its end is billed for what the caller was sent."""
        stream = self.stream
        if self._is_sent and not self._head.status and not self._ending.done():  # The server may be well into it.
            self._bill.start_on(self._offer)
        has_ended = self._ending.done() and not self._ending.result()
        if has_ended and (usage := self._whole_usage or stream.usage):
            return self._bill.settle(usage, self._accounts)
        output_tokens = stream.said.count_tokens(self._tokenizer) + stream.unknown_events
        return self._bill.estimate(self._prompt_usage, output_tokens, self._accounts)

    async def turns_out_a_stream(self, patience_seconds: float | None) -> bool:
        """Wait until that is clear, or take it for one when patience runs out."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_seconds):
                while not self._has_streamed and not self._ending.done():
                    await self._next_news()
                return self._has_streamed
        return True

    def whole(self) -> Relayed:
        self._raise_if_failed()
        body = with_cache_writes(bytes(self._whole), self.stream.written_tokens)
        if self._head.status == HTTPStatus.OK and (usage := find_usage(body, is_event=False)):
            self._whole_usage = usage
            body = with_usage_field(body, "prompts", [self._bill.as_served(usage)])
        return Relayed(body, self._head.status, self._head.content_type)

    async def events(self, shortcut: Callable[[bytes], bool]) -> AsyncIterator[bytes]:
        """Whole events only, so that a comment may go between any two.

        While the reader waits, they go to `shortcut` instead, which saves waking a task for each. Once that returns
        False, the next events come here at once, even if there are none.
        """
        while self._unread or not self._ending.done():
            if not self._unread:
                self._shortcut = shortcut
                await self._next_news()
                self._shortcut = None
            if self._unread:
                events = bytes(self._unread)
                self._unread.clear()
                yield events
            elif not self._ending.done():
                yield b""

    def last_events(self) -> bytes:
        self._raise_if_failed()
        if self._answer is not _Answer.STREAM:
            raise UpstreamError.from_body(bytes(self._whole), self._head.status)
        usage = self.stream.usage
        return self.stream.ending(self._bill.as_served(usage) if usage else None)

    @property
    def _prompt_usage(self) -> ServerUsage | None:
        """What is known of the prompt before the reply's end."""
        return self._prefill_usage or self.stream.prompt_usage

    def _take_piece(self, piece: Relayed) -> None:
        if piece.status:
            self._take_head(piece)
        if self._answer is _Answer.WHOLE:
            self._whole += piece.body
            return
        try:
            for event in self._split(piece.body):
                self._unread += self.stream.take(event)
        finally:
            self._beat()
            self._flush()

    def _split(self, piece: bytes) -> list[bytes]:
        """Only a whole event counts as output. One that trickles in must not keep its request on a stalled server."""
        events = self._splitter.push(piece)
        if events:
            self._accounts.trace.note_output()
        return events

    def _take_head(self, head: Relayed) -> None:
        self._head = head
        self._answer = _Answer.STREAM if is_stream(head.status, head.content_type) else _Answer.WHOLE
        self._has_streamed |= self._answer is _Answer.STREAM
        if head.status == HTTPStatus.OK:
            self._bill.start_on(self._offer)
        elif not self._has_streamed:
            self._bill.void()

    def _beat(self) -> None:
        if not self.stream.is_holding:
            return
        now = time.monotonic()
        if self._heartbeat_at is not None and now < self._heartbeat_at:
            return
        if self._heartbeat_at is not None:
            self._unread += self.stream.heartbeat
        self._heartbeat_at = now + HEARTBEAT_SECONDS

    def _flush(self) -> None:
        if self._shortcut and self._unread:
            events = bytes(self._unread)
            self._unread.clear()
            if not self._shortcut(events):
                self._shortcut = None
        if not self._shortcut:
            self._news.set()
        if len(self._unread) > MAX_UNREAD_BYTES:
            raise SlowReaderError(f"more than {MAX_UNREAD_BYTES} bytes of the stream were left unread")

    def _check_end(self) -> None:
        """Raises UnavailableError if a stream has ended short of its reply, through no fault of the request."""
        stream = self.stream
        if self._answer is _Answer.WHOLE and stream.said:
            refusal = UpstreamError.from_body(bytes(self._whole), self._head.status)
            raise UnavailableError(f"the next server would not carry the reply on: {refusal}")
        if stream.failure and stream.failure.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise UnavailableError(f"its server failed: {stream.failure}")
        if self._answer is _Answer.STREAM and not (stream.is_whole or stream.failure):
            raise UnavailableError("its server's stream ended early")

    async def _next_news(self) -> None:
        self._news.clear()
        await self._news.wait()

    def _raise_if_failed(self) -> None:
        if error := self._ending.result():
            raise error
