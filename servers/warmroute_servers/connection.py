"""One HTTP/1.1 connection to a server. A reply is handed over as it arrives, without waking a task."""

import asyncio
import math
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple, Protocol, cast

import httptools

from warmroute_proto.errors import one_line

MAX_WHOLE_BYTES = 2**30
"""Of a reply that is no stream, since it is kept until its end. That is 12,000 embeddings of 4,096 numbers."""

_NO_PARSER = httptools.HttpResponseParser(None)


class Head(NamedTuple):
    status: int
    content_type: str
    content_length: int | None
    retry_after: int | None = None
    """In seconds."""


def is_stream(status: int, content_type: str) -> bool:
    return status == HTTPStatus.OK and content_type.startswith("text/event-stream")


def is_stray_answer(status: int, content_type: str) -> bool:
    """Whether it comes from something in a server's place, such as a proxy that has lost its route, or a login page."""
    if status == HTTPStatus.OK:
        return content_type.startswith("text/html")
    is_redirect = HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.BAD_REQUEST
    return is_redirect or (
        status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED) and "json" not in content_type
    )


class Reader(Protocol):
    """Takes one reply. No method may raise."""

    def on_head(self, head: Head) -> None: ...

    def on_body(self, piece: bytes) -> None: ...

    def on_end(self) -> None: ...

    def on_lost(self, problem: str) -> None:
        """No answer came, or it broke off."""


class Connection(asyncio.Protocol):
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, on_idle: Callable[["Connection"], None], on_closed: Callable[["Connection"], None]) -> None:
        self.has_answered = False
        """Whether any of the reply to the last request has come."""
        self._on_idle = on_idle
        self._on_closed = on_closed
        self._reader: Reader | None = None
        self._headers: dict[bytes, bytes] = {}
        self._new_head: Head | None = None
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._is_complete = False
        self._is_reusable = False
        self._ends_by_closing = False
        self._room_bytes = math.inf
        self._parser = httptools.HttpResponseParser(self)

    def send(self, head: bytes, body: bytes, reader: Reader) -> None:
        self._reader = reader
        self.has_answered = self._is_complete = self._ends_by_closing = False
        if self._transport.is_closing():
            asyncio.get_running_loop().call_soon(self.connection_lost, None)
        else:
            self._transport.writelines((head, body))

    def close(self) -> None:
        """This aborts a request that is still running. Its reader hears no more."""
        self._reader = None
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._on_closed(self)
        self._parser = _NO_PARSER  # A parser and its connection would keep each other alive.
        reader, self._reader = self._reader, None
        if reader and self._ends_by_closing and not error:
            reader.on_end()
        elif reader:
            reader.on_lost(one_line(error) if error else "it closed the connection")

    def data_received(self, data: bytes) -> None:
        reader = self._reader
        if reader is None:
            self.close()
            return
        self.has_answered = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._give_up(reader, f"its answer is not HTTP ({one_line(error)})")
            return
        # A reader may close the connection in any of these calls.
        if head := self._new_head:
            self._new_head = None
            reader.on_head(head)
        if self._pieces and self._reader:
            piece = b"".join(self._pieces)
            self._pieces.clear()
            self._room_bytes -= len(piece)
            if self._room_bytes < 0:
                self._give_up(reader, f"its answer has more than {MAX_WHOLE_BYTES} bytes")
            else:
                reader.on_body(piece)
        if self._is_complete and self._reader:
            self._end_reply()
            reader.on_end()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        headers, self._headers = self._headers, {}
        status = self._parser.get_status_code()
        if status < 200:  # Such as early hints. The real reply follows.
            return
        length = headers.get(b"content-length")
        content_type = headers.get(b"content-type", b"").decode("latin-1")
        seconds = headers.get(b"retry-after", b"")
        retry_after = int(seconds) if seconds.isdigit() and len(seconds) < 9 else None
        self._new_head = Head(status, content_type, int(length) if length else None, retry_after)
        self._room_bytes = math.inf if is_stream(status, content_type) else MAX_WHOLE_BYTES
        self._ends_by_closing = not length and b"transfer-encoding" not in headers
        self._is_reusable = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._is_complete = self._parser.get_status_code() >= 200

    def _give_up(self, reader: Reader, problem: str) -> None:
        self.close()
        reader.on_lost(problem)

    def _end_reply(self) -> None:
        self._reader = None
        # A server may answer before it has read the request, whose rest would then pass for the next one.
        if self._is_reusable and not self._transport.get_write_buffer_size():
            self._on_idle(self)
        else:
            self.close()
