"""One connection to Redis, which all calls share without waiting for one another.

redis-py reads the URL and opens the connection, with its TLS and passwords. Its way of making a call costs more than
Redis spends on a lookup, so the socket is then taken over. Nothing is ever sent twice: a publisher has to know which
try Redis refused.

In a managed failover the primary becomes a replica, and its name moves on while its sockets stay open. So a connection
on which Redis answers as a replica is given up, and the next call looks the name up again.
"""

import asyncio
from collections import deque
from typing import Any, NamedTuple

import hiredis
import redis.asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

CALL_SECONDS = 3.0
"""The longest that any call may wait. A connection that is silent for this long is given up."""

_CHECK_SECONDS = 0.05
"""How often deadlines are checked. One timer serves all calls, so a deadline may be this late."""

_REPLICA_CODES = ("READONLY ", "MASTERDOWN ")

Command = tuple[bytes | str | int, ...]


class RefusedError(Exception):
    """Redis answered with an error. The message starts with its code."""


class _PendingReply(NamedTuple):
    """The place of a command that has been sent, and that Redis has not answered yet."""

    future: asyncio.Future[Any]
    asked_at: float
    timeout_seconds: float


class Pipe:
    def __init__(self, url: str) -> None:
        """Opens nothing yet. Raises TypeError, ValueError and RedisError for a bad URL."""
        # On Python 3.11, the `asyncio.wait_for` with which the client times its writes can swallow a cancellation.
        self._pool = redis.ConnectionPool.from_url(url, socket_timeout=None, retry=Retry(NoBackoff(), 0), protocol=2)
        self._connection = self._pool.make_connection()
        self._opening = asyncio.Lock()
        self._stream: _Stream | None = None

    async def call(self, command: Command, seconds: float = CALL_SECONDS) -> Any:
        """Sends a command and gives its reply. Raises RefusedError, TimeoutError, OSError and RedisError."""
        if self._stream is None or self._stream.transport.is_closing():
            async with asyncio.timeout(seconds), self._opening:
                await self._open()
        assert self._stream is not None
        return await self._stream.ask(command, seconds)

    async def close(self) -> None:
        async with self._opening:
            if self._stream:
                self._stream.transport.abort()
            await self._connection.disconnect(nowait=True)

    async def _open(self) -> None:
        if self._stream is None or self._stream.transport.is_closing():
            await self._connection.disconnect(nowait=True)
            await self._connection.connect()
            self._stream = _Stream(self._take_transport())

    def _take_transport(self) -> asyncio.WriteTransport:
        """The open socket. redis-py has no public way to it, so pyproject.toml bounds its version."""
        try:
            writer: asyncio.StreamWriter | None = self._connection._writer
        except AttributeError:
            raise redis.RedisError("this redis-py hides its socket; install a version that warmroute accepts") from None
        if writer is None or writer.is_closing():
            raise ConnectionResetError("Redis closed the connection")
        return writer.transport


class _Stream(asyncio.Protocol):
    """An open socket. Replies come in order, so a call that timed out keeps its place until its late reply comes."""

    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self.transport = transport
        self._loop = asyncio.get_running_loop()
        self._reader = hiredis.Reader(replyError=RefusedError, notEnoughData=...)
        self._pending: deque[_PendingReply] = deque()
        self._unsent: list[bytes] = []
        self._is_watched = False
        transport.set_protocol(self)

    def ask(self, command: Command, seconds: float) -> asyncio.Future[Any]:
        if not self._unsent:
            self._loop.call_soon(self._send)
        self._unsent.append(hiredis.pack_command(command))  # type: ignore[arg-type]
        future = self._loop.create_future()
        self._pending.append(_PendingReply(future, self._loop.time(), seconds))
        if not self._is_watched:
            self._is_watched = True
            self._loop.call_later(_CHECK_SECONDS, self._check_deadlines)
        return future

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        is_replica = False
        try:
            while (answer := self._reader.gets()) is not ...:
                future = self._pending.popleft().future
                if future.done():
                    continue
                if isinstance(answer, RefusedError):
                    future.set_exception(answer)
                    is_replica |= str(answer).startswith(_REPLICA_CODES)
                else:
                    future.set_result(answer)
        except (hiredis.ProtocolError, IndexError):
            self.transport.abort()
        if is_replica:
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        while self._pending:
            future = self._pending.popleft().future
            if not future.done():
                future.set_exception(ConnectionResetError(str(error or "Redis closed the connection")))

    def _send(self) -> None:
        """The commands of one turn of the event loop share a write, since each wakes Redis."""
        unsent, self._unsent = self._unsent, []
        if not self.transport.is_closing():
            self.transport.writelines(unsent)

    def _check_deadlines(self) -> None:
        now = self._loop.time()
        for reply in self._pending:
            if now - reply.asked_at >= reply.timeout_seconds and not reply.future.done():
                reply.future.set_exception(TimeoutError())
        if self._pending and now - self._pending[0].asked_at >= CALL_SECONDS:
            self.transport.abort()
        self._is_watched = bool(self._pending)
        if self._is_watched:
            self._loop.call_later(_CHECK_SECONDS, self._check_deadlines)
