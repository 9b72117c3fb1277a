"""The line between a router process and its parent, on which each asks the other questions.

Only those two hold the socket, and they run the same code, so messages are pickled.
"""

import asyncio
import itertools
import pickle
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_LENGTH_BYTES = 4


@dataclass(frozen=True)
class _Message:
    number: int
    content: Any
    is_answer: bool


class Line:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[Any]] = {}

    async def ask(self, question: object) -> Any:
        """The answer, or None if the line closes first. `serve` must be running."""
        if self._writer.is_closing():
            return None
        number = next(self._numbers)
        answer = asyncio.get_running_loop().create_future()
        self._awaited[number] = answer
        self._send(_Message(number, question, is_answer=False))
        return await asyncio.shield(answer)

    async def serve(self, answer: Callable[[Any], Awaitable[object]]) -> None:
        """Answer questions, several at a time, until the other end closes."""

        async def reply_to(question: _Message) -> None:
            self._send(_Message(question.number, await answer(question.content), is_answer=True))

        replies: set[asyncio.Task[None]] = set()
        try:
            while message := await self._receive():
                if message.is_answer:
                    self._awaited.pop(message.number).set_result(message.content)
                else:
                    reply = asyncio.create_task(reply_to(message))
                    replies.add(reply)
                    reply.add_done_callback(replies.discard)
        finally:
            self._writer.close()
            for reply in replies:
                reply.cancel()
            for awaited in self._awaited.values():
                awaited.set_result(None)

    async def _receive(self) -> _Message | None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            message: _Message = pickle.loads(await self._reader.readexactly(length))
            return message
        return None

    def _send(self, message: _Message) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)
