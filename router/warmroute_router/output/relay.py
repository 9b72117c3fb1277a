"""Where a server's reply to a forwarded request waits for the caller. It passes unchanged but for `usage.prompts`."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from warmroute_proto.errors import ServingError, SlowReaderError, UnavailableError, UpstreamError
from warmroute_proto.link.jobs import Relayed, Update
from warmroute_proto.link.sse import EventSplitter, split_event
from warmroute_proto.replies import PromptUsage, Usage
from warmroute_router.apis.forwarded import find_usage, is_failure, with_usage_field
from warmroute_servers.usage import ServerUsage

MAX_UNREAD_BYTES = 64 * 2**20
"""How far a stream's reader may fall behind."""


class Relay:
    """Read it once: by `events` and then `last_events`, or by `whole`. All raise the request's ServingError."""

    def __init__(self, *, hides_usage: bool, on_started: Callable[[], None], on_output: Callable[[], None]) -> None:
        self._on_started = on_started
        self._on_output = on_output
        self.server_usage: ServerUsage | None = None
        """Known once it has been read."""
        self.server_error: UpstreamError | None = None
        """One inside the stream. The caller gets it as the server sent it."""
        self._passed_events = 0
        self._is_prefilled = False
        self._hides_usage = hides_usage
        self._head = Relayed(b"")
        self._unread = bytearray()
        self._has_begun = False
        self._held: list[bytes] = []
        self._outcome: Usage | ServingError | None = None
        self._news = asyncio.Event()

    @property
    def _is_stream(self) -> bool:
        return self._head.status == 200 and self._head.content_type.startswith("text/event-stream")

    def take(self, _prompt_index: int, update: Update) -> None:
        """Raises ServingError."""
        if update.deltas:
            self._is_prefilled = True
            self._on_started()
        if (piece := update.relayed) is None:
            return
        if piece.status:  # A second head is another worker's, which starts from the beginning.
            if self._has_begun:
                raise UnavailableError("the worker was lost in the middle of its reply")
            self._head, self._unread = piece, bytearray()
        self._unread += piece.body
        if not self._is_stream:
            return
        if piece.body:
            self._on_output()
        self._news.set()
        if len(self._unread) > MAX_UNREAD_BYTES:
            raise SlowReaderError(f"more than {MAX_UNREAD_BYTES} bytes of the stream were left unread")

    def end(self, outcome: Usage | ServingError) -> None:
        self._outcome = outcome
        self._news.set()

    async def turns_out_a_stream(self, patience_seconds: float | None) -> bool:
        """Wait until that is clear, or take it for one when patience runs out."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_seconds):
                while not self._is_stream and self._outcome is None:
                    await self._next_news()
                return self._is_stream
        return True

    def whole(self) -> Relayed:
        self._raise_if_failed()
        body = bytes(self._unread)
        if self._head.status == 200 and (usage := find_usage(body, is_event=False)):
            body = self._annotate(body, usage)
        return Relayed(body, self._head.status, self._head.content_type)

    async def events(self) -> AsyncIterator[bytes]:
        """Whole events only, so that a comment may go between any two.

        Those from the usage on are left for `last_events`: a caller takes them as the cue for its next turn, and by
        the job's end this turn is in the index.
        """
        splitter = EventSplitter()
        while self._outcome is None or (self._unread and self._is_stream):
            if not (self._unread and self._is_stream):
                await self._next_news()
                continue
            unread, self._unread, self._has_begun = bytes(self._unread), bytearray(), True
            ready: list[bytes] = []
            for event in splitter.push(unread):
                data = split_event(event)[1]
                if is_failure(data):
                    self.server_error = UpstreamError.from_body(data)
                self.server_usage = find_usage(data, is_event=True) or self.server_usage
                (self._held if self.server_usage else ready).append(event)
                self._passed_events += not (self.server_usage or self.server_error or data in (b"", b"[DONE]"))
            if ready:
                yield _join(ready)

    def last_events(self) -> bytes:
        self._raise_if_failed()
        if not self._is_stream:
            raise UpstreamError.from_body(bytes(self._unread), self._head.status)
        events = []
        for event in self._held:
            head, data = split_event(event)
            if usage := find_usage(data, is_event=True):
                event = b"%bdata: %b" % (head, self._annotate(data, usage))
            if not (usage and self._hides_usage):
                events.append(event)
        return _join(events)

    def final_usage(self, placed: PromptUsage, rendered_tokens: int) -> Usage | None:
        """None if the server did no work. A reply that broke off has no usage, so each event counts as a token."""
        if usage := self.server_usage:
            prompt, output_tokens = _as_served(placed, usage), usage.completion_tokens or usage.output_tokens or 0
        elif self._head.status in (0, 200) and (self._is_prefilled or self._passed_events):
            prompt, output_tokens = PromptUsage(rendered_tokens, None, 0, placed.worker), self._passed_events
        else:
            return None
        total_tokens = prompt.prompt_tokens + output_tokens
        return Usage(prompt.prompt_tokens, output_tokens, total_tokens, prompt.cached_tokens, [prompt])

    def _annotate(self, data: bytes, usage: ServerUsage) -> bytes:
        assert isinstance(self._outcome, Usage)
        self.server_usage = usage
        return with_usage_field(data, "prompts", [_as_served(self._outcome.prompts[0], usage)])

    async def _next_news(self) -> None:
        self._news.clear()
        await self._news.wait()

    def _raise_if_failed(self) -> None:
        if isinstance(self._outcome, ServingError):
            raise self._outcome


def _as_served(placed: PromptUsage, usage: ServerUsage) -> PromptUsage:
    tokens = usage.all_prompt_tokens
    return PromptUsage(tokens, usage.cached_tokens, min(placed.predicted_cached_tokens, tokens), placed.worker)


def _join(events: list[bytes]) -> bytes:
    return b"".join([event + b"\n\n" for event in events])
