"""HTTP calls to one outside server, over connections that are kept for the next call."""

import asyncio
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Protocol
from urllib.parse import urlsplit

import msgspec

from warmroute_host.open_files import RESERVE_FOR_REFUSALS, file_limit, has_files_beyond, is_for_lack_of_files
from warmroute_host.tls import describe_failure, https_context
from warmroute_proto.errors import OutOfFilesError, UpstreamError, one_line
from warmroute_servers.backend import HttpCall, Server
from warmroute_servers.connection import Connection, Head, Reader

_IDLE_SECONDS = 4.5
"""vLLM closes a connection after 5 idle seconds."""
_CONNECT_SECONDS = 5.0
_ASK_SECONDS = 10.0
_NO_FILES_SECONDS = 0.1


class ServerLostError(Exception):
    """No answer came, or it broke off."""


class ServerLateError(ServerLostError):
    """No answer came in time, though the server may well be serving others."""


class CallReader(Reader, Protocol):
    def on_unsent(self, error: OutOfFilesError) -> None:
        """The server never heard of the call."""


class Upstream:
    def __init__(self, server: Server) -> None:
        self.server = server
        url = urlsplit(server.url)
        self._host = url.hostname
        self._port = url.port or (443 if url.scheme == "https" else 80)
        self._tls = https_context(server.authorities) if url.scheme == "https" else None
        self._path = url.path
        self._headers = f"Host: {url.netloc}\r\nContent-Type: application/json\r\n"
        if server.api_key:
            self._headers += f"Authorization: Bearer {server.api_key}\r\n"
        self._idle_since: dict[Connection, float] = {}  # The last to be used comes last.
        self._is_closed = False
        self.may_want_tls = not self._tls
        """Until it has answered a question without."""

    def close(self) -> None:
        """Calls that are under way run to their end."""
        self._is_closed = True
        self._close_idle()

    def call(self, call: HttpCall, reader: CallReader, *, is_new_work: bool = False) -> "RunningCall":
        """POST if there is a body. The reader hears nothing before this returns.

        New work leaves the last open files alone. A job that has moved may take one, as it has just closed one.
        """
        target, body, headers = call
        own_headers = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        if body:
            own_headers += f"Content-Length: {len(body)}\r\n"
        head = f"{'POST' if body else 'GET'} {self._path}{target} HTTP/1.1\r\n{self._headers}{own_headers}\r\n"
        return RunningCall(self, head.encode(), body, reader, is_new_work)

    async def ask(
        self, target: str, fields: Mapping[str, Any] | None = None, headers: Mapping[str, str] | None = None
    ) -> bytes:
        """A whole reply, in bounded time once a file can be opened. Raises ServerLostError and UpstreamError."""
        call = HttpCall(target, b"" if fields is None else msgspec.json.encode(fields), headers or {})
        while True:
            with suppress(OutOfFilesError):  # Any error here would be held against the server.
                return await self._ask_once(call)
            await asyncio.sleep(_NO_FILES_SECONDS)

    async def _ask_once(self, question: HttpCall) -> bytes:
        reply = _WholeReply()
        call = self.call(question, reply)
        try:
            async with asyncio.timeout(_ASK_SECONDS):
                await reply.ended.wait()
        except TimeoutError:
            raise ServerLateError(f"no answer to {question.target} in {_ASK_SECONDS:g} s") from None
        finally:
            call.cancel()
        body = reply.body()
        self.may_want_tls = False
        return body

    def take_idle(self) -> Connection | None:
        if self._idle_since:
            connection, since = self._idle_since.popitem()
            if time.monotonic() - since < _IDLE_SECONDS:
                return connection
            connection.close()
            self._close_idle()
        return None

    async def connect(self) -> Connection:
        """Raises OSError."""
        connection = Connection(self._keep, on_closed=self._forget)
        async with asyncio.timeout(_CONNECT_SECONDS):
            loop = asyncio.get_running_loop()
            await loop.create_connection(lambda: connection, self._host or "", self._port, ssl=self._tls)
        return connection

    def _keep(self, connection: Connection) -> None:
        if self._is_closed:
            connection.close()
        else:
            self._idle_since[connection] = time.monotonic()

    def _forget(self, connection: Connection) -> None:
        self._idle_since.pop(connection, None)

    def _close_idle(self) -> None:
        while self._idle_since:
            self._idle_since.popitem()[0].close()


class RunningCall:
    """A server may close an idle connection just as we write to it. The request then goes again, on a new one."""

    def __init__(self, upstream: Upstream, head: bytes, body: bytes, reader: CallReader, is_new_work: bool) -> None:
        self._is_new_work = is_new_work
        self._upstream = upstream
        self._request = (head, body)
        self._reader = reader
        self.on_head = reader.on_head
        self.on_body = reader.on_body
        self._connecting: asyncio.Task[None] | None = None
        self._connection = upstream.take_idle()
        if self._connection:
            self._connection.send(head, body, self)
        else:
            self._connecting = asyncio.create_task(self._send_on_new_connection())

    def cancel(self) -> None:
        """Abort the request, unless it is over. The reader hears no more."""
        if self._connection:
            self._connection.close()
            self._connection = None
        elif self._connecting:
            self._connecting.cancel()

    def on_end(self) -> None:
        self._connection = None
        self._reader.on_end()

    def on_lost(self, problem: str) -> None:
        connection, self._connection = self._connection, None
        if connection and connection.has_answered:
            self._reader.on_lost(problem)
        elif self._connecting:
            self._reader.on_lost(problem + "; if it has TLS, write https://" * self._upstream.may_want_tls)
        else:
            self._connecting = asyncio.create_task(self._send_on_new_connection())

    async def _send_on_new_connection(self) -> None:
        if self._is_new_work and not has_files_beyond(RESERVE_FOR_REFUSALS):
            self._reader.on_unsent(OutOfFilesError.at(file_limit()))
            return
        try:
            self._connection = await self._upstream.connect()
        except TimeoutError:
            self._reader.on_lost(f"no connection in {_CONNECT_SECONDS:g} s")
        except ssl.SSLError as error:
            is_distrust = isinstance(error, ssl.SSLCertVerificationError)
            cure = "check its name and --server-tls-ca" if is_distrust else "if it has no TLS, write http://"
            self._reader.on_lost(f"{describe_failure(error)}; {cure}")
        except (OSError, UnicodeError) as error:
            if is_for_lack_of_files(error):
                self._reader.on_unsent(OutOfFilesError.at(file_limit()))
            else:
                self._reader.on_lost(one_line(error))
        else:
            self._connection.send(*self._request, self)


class _WholeReply:
    def __init__(self) -> None:
        self.ended = asyncio.Event()
        self._status = 0
        self._pieces: list[bytes] = []
        self._error: Exception | None = None

    def body(self) -> bytes:
        if self._error:
            raise self._error
        body = b"".join(self._pieces)
        if self._status != 200:
            raise UpstreamError.from_body(body, self._status)
        return body

    def on_head(self, head: Head) -> None:
        self._status = head.status

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_end(self) -> None:
        self.ended.set()

    def on_lost(self, problem: str) -> None:
        self._error = ServerLostError(problem)
        self.ended.set()

    def on_unsent(self, error: OutOfFilesError) -> None:
        self._error = error
        self.ended.set()
