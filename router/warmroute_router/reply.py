"""Where the workers' streams for one request merge, and wait for the caller."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from warmroute_proto.errors import ServingError, SlowReaderError
from warmroute_proto.jobs import Delta
from warmroute_proto.replies import Choice, Generation, GenerationChunk, Usage

MAX_UNREAD_TOKENS = 2**18
"""How far a stream's reader may fall behind. The router never makes a worker wait for one caller."""


@dataclass
class _Unread:
    prompt_index: int
    texts: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None


class Reply:
    """Read it once: by `chunks` if it is `streamed`, else by `whole`. Both raise the request's ServingError."""

    def __init__(self, *, streamed: bool) -> None:
        self._streamed = streamed
        self._unread: dict[int, _Unread] = {}
        self._unread_tokens = 0
        self._outcome: Usage | ServingError | None = None
        self._news = asyncio.Event()

    def add(self, index: int, prompt_index: int, delta: Delta) -> None:
        """Raises SlowReaderError."""
        unread = self._unread.get(index) or self._unread.setdefault(index, _Unread(prompt_index))
        unread.texts.append(delta.text)
        unread.token_ids += delta.token_ids
        unread.finish_reason = delta.finish_reason
        if self._streamed:
            self._news.set()
            self._unread_tokens += len(delta.token_ids)
            if self._unread_tokens > MAX_UNREAD_TOKENS:
                raise SlowReaderError(f"more than {MAX_UNREAD_TOKENS} tokens of the stream were left unread")

    def end(self, outcome: Usage | ServingError) -> None:
        self._outcome = outcome
        self._news.set()

    async def whole(self) -> Generation:
        await self._news.wait()
        return Generation(self._take(), self._usage())

    async def chunks(self) -> AsyncIterator[GenerationChunk]:
        while self._unread or self._outcome is None:
            if self._unread:
                yield GenerationChunk(self._take(), None)
            else:
                self._news.clear()
                await self._news.wait()
        yield GenerationChunk([], self._usage())

    def _take(self) -> list[Choice]:
        unread, self._unread, self._unread_tokens = self._unread, {}, 0
        return [
            Choice(index, part.prompt_index, "".join(part.texts), part.token_ids, part.finish_reason)
            for index, part in sorted(unread.items())
        ]

    def _usage(self) -> Usage:
        assert self._outcome is not None
        if isinstance(self._outcome, ServingError):
            raise self._outcome
        return self._outcome
