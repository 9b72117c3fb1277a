"""uvicorn's HTTP/1.1, with a bound on heads, and mended so that an offer of an upgrade loses no body.

`curl --http2` and Java's client offer HTTP/2 with each plain request. A server may pass over the offer, but uvicorn's
parser takes all that follows the head for the new protocol. So such a head is parsed again, without the offer.
"""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 2**19

CROWDED = "is_crowded"
"""In the `state` of a request whose connection took one of the last open files."""


class HttpProtocol(HttpToolsProtocol):
    """It uses private parts of uvicorn, whose version pyproject.toml bounds."""

    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """A connection counts as idle until a whole head has come. uvicorn would wait for one without end."""
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def connection_lost(self, exc: Exception | None) -> None:
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def on_headers_complete(self) -> None:
        self._unset_keepalive_if_required()
        super().on_headers_complete()

    def close_if_idle(self, seconds: float) -> None:
        """Only between two requests. A caller that has yet to send its first, or has begun one, would lose it."""
        timer = self.timeout_keep_alive_task if self.cycle and not self._head_bytes else None
        if timer and self.loop.time() - (timer.when() - self.timeout_keep_alive) > seconds:
            self.transport.close()

    def data_received(self, data: bytes) -> None:
        self._feed(data)
        is_within_head = self.cycle is None or self.cycle.scope is not self.scope
        self._head_bytes = self._head_bytes + len(data) if is_within_head else 0
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers exceed {MAX_HEAD_BYTES} bytes.")

    def _feed(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
                return
            except httptools.HttpParserUpgrade as offer:
                if not self._should_upgrade():
                    return
                data = self._head_without_offer() + data[offer.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's own has.

    def _should_upgrade(self) -> bool:
        """uvicorn starts no request for a head of which this is true. CONNECT is an upgrade with any headers."""
        return self.parser.get_method() != b"CONNECT"

    def _head_without_offer(self) -> bytes:
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%b: %b" % (name, value) for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join([start, *headers, b"", b""])
