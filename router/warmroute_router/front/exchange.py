"""One HTTP exchange over plain ASGI. A framework's layers would double the cost of a streamed chunk."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import quote

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from warmroute_proto.link.wire import MAX_MESSAGE_BYTES
from warmroute_router.admission import Admission
from warmroute_router.apis.fields import HttpError
from warmroute_router.apis.forwarded import MESSAGES
from warmroute_router.front.encodings import decompress, is_compressed
from warmroute_router.front.limit_headers import standing_headers
from warmroute_router.limits import LARGE_BYTES
from warmroute_router.loop_budget import spare_the_loop
from warmroute_router.observing.records import Outcome
from warmroute_router.observing.trace import ID_HEADER, Trace
from warmroute_router.tenants import Tenant

KEEP_ALIVE_SECONDS = 15.0
"""Proxies commonly cut a stream that has been silent for 60 s."""

_UPLOAD_PAUSE_SECONDS = 60.0

Scope = Mapping[str, Any]
Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[dict[str, Any]], Coroutine[Any, Any, None]]

_Result = TypeVar("_Result")


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, admission: Admission, trace: Trace) -> None:
        self.trace = trace
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.header_pairs: list[tuple[bytes, bytes]] = scope["headers"]
        self.tenant = Tenant()
        """Set by the front end before a route runs."""
        self.field_names: Mapping[str, str] = {}
        """What this route's errors call the fields of the request path. See `name_field`."""
        self.reply_headers: list[tuple[bytes, bytes]] = []
        """For any reply, whatever its status."""
        self.is_streaming = False
        self.next_sequence_number = 0
        """What an error event would carry, if it ended a Responses stream now. Set it before raising."""
        self._query_string: bytes = scope["query_string"]
        self._body_bytes = 0
        self._admission = admission
        self._receive = receive
        self._send = send
        self._cycle: RequestResponseCycle = send.__self__  # type: ignore[attr-defined]

    @property
    def query(self) -> str:
        return quote(self._query_string, safe="%&+,/:;=?@")

    def header(self, name: bytes) -> bytes:
        """Empty if the request lacks it. `name` is in lower case."""
        for given, value in self.header_pairs:
            if given == name:
                return value
        return b""

    async def read_body(self) -> bytes:
        """The body, if it is within the limit on size. Raises HttpError and OverloadedError."""
        declared = int(self.header(b"content-length") or 0)
        is_packed = is_compressed(self.header(b"content-encoding"))
        parts = []
        size = 0
        with self._admission.admit(stake=self.tenant.stake) as permit:
            while max(declared, size) <= MAX_MESSAGE_BYTES:
                message = await self._receive_part()
                parts.append(message.get("body", b""))
                permit.hold(len(parts[-1]))
                size += len(parts[-1])
                if size <= MAX_MESSAGE_BYTES and not message.get("more_body"):
                    break
            else:
                raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body exceeds {MAX_MESSAGE_BYTES} bytes")
            body = b"".join(parts) if size <= LARGE_BYTES else await asyncio.to_thread(b"".join, parts)
            body = await decompress(body) if is_packed else body
        self._body_bytes = len(body)
        return body

    async def digest(self, work: Callable[[], _Result], *, is_long: bool = False) -> _Result:
        """Do work that grows with the body. For a large one, a thread does it, for as long as the caller waits."""
        if self._body_bytes <= LARGE_BYTES and not is_long:
            return work()
        results = []

        async def run() -> None:
            results.append(await spare_the_loop(work, is_small=False))

        with self._admission.admit(stake=self.tenant.stake) as permit:
            permit.hold(self._body_bytes)
            await self.until_disconnect(run())
        if not results:
            self.trace.end(Outcome.CANCELLED)
            raise HttpError(HTTPStatus.BAD_REQUEST, "the caller has left")
        return results.pop()

    async def _receive_part(self) -> Mapping[str, Any]:
        try:
            async with asyncio.timeout(_UPLOAD_PAUSE_SECONDS):
                message = await self._receive()
        except TimeoutError:
            raise HttpError(HTTPStatus.REQUEST_TIMEOUT, f"the body paused for {_UPLOAD_PAUSE_SECONDS:g} s") from None
        if message["type"] == "http.disconnect":
            self.trace.end(Outcome.CANCELLED)
            raise HttpError(HTTPStatus.BAD_REQUEST, "the body was cut short")
        return message

    async def until_disconnect(self, work: Coroutine[Any, Any, None]) -> None:
        """Once the body is read, run `work`, and cancel it if the caller goes away."""
        task = asyncio.current_task()
        assert task is not None
        departure = asyncio.ensure_future(self._receive())
        is_working = True
        departure.add_done_callback(lambda _: is_working and task.cancel())
        try:
            await work
        except asyncio.CancelledError:
            if not departure.done() or task.uncancel():
                raise
        finally:
            is_working = False
            departure.cancel()

    async def respond(
        self,
        body: bytes,
        status: int = HTTPStatus.OK,
        content_type: str = "application/json",
        headers: Iterable[tuple[bytes, bytes]] = (),
    ) -> None:
        """For any status but OK, end the trace first."""
        await self._start(status, content_type, [(b"content-length", b"%d" % len(body)), *headers])
        await self._send({"type": "http.response.body", "body": body})
        self.trace.end(Outcome.OK)

    @asynccontextmanager
    async def event_stream(self) -> AsyncIterator[None]:
        """Answer with server-sent events. After the block, `send_bytes` must still send the last one."""
        await self._start(
            HTTPStatus.OK, "text/event-stream", [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
        )
        self.is_streaming = True
        comments = asyncio.create_task(self._keep_alive())
        try:
            yield
        finally:
            comments.cancel()

    def send_soon(self, body: bytes) -> bool:
        """Like `send_bytes`, from outside the request's task. Returns False if the caller has fallen behind.

        It writes to uvicorn's connection itself, since the way through ASGI would cost more than all else that a token
        needs. pyproject.toml bounds uvicorn's version for that reason.
        """
        cycle = self._cycle
        if body and not cycle.transport.is_closing():  # Behind a pipelined request, `disconnected` is never set.
            cycle.transport.write(b"%x\r\n%b\r\n" % (len(body), body))
        return not cycle.flow.write_paused

    async def send_bytes(self, body: bytes, *, is_last: bool = False) -> None:
        """First waits for a caller that has fallen behind."""
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
        if is_last:
            self.trace.end(Outcome.OK)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            await self._send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})

    async def _start(self, status: int, content_type: str, headers: list[tuple[bytes, bytes]]) -> None:
        headers = [(b"content-type", content_type.encode()), (ID_HEADER.encode(), self.trace.id.encode()), *headers]
        headers += self.reply_headers
        is_for_anthropic = self.path.startswith(MESSAGES.path)
        if self.trace.reservation:
            headers += standing_headers(self.trace.reservation.standing, is_for_anthropic=is_for_anthropic)
        if is_for_anthropic:  # Anthropic's clients look for the id under this name.
            headers.append((b"request-id", self.trace.id.encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
