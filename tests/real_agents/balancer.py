"""What stands in front of several routers. It gives them the requests in turn, and keeps what passed."""

import http.client
import itertools
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_OF_ONE_HOP = ("connection", "keep-alive", "transfer-encoding")


@dataclass
class Exchange:
    path: str
    request: bytes
    reply: bytearray = field(default_factory=bytearray)


class _Handler(BaseHTTPRequestHandler):
    """It speaks HTTP/1.0, so a reply ends when its connection does."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        exchange = Exchange(self.path, body)
        self.server.exchanges.append(exchange)
        with closing(http.client.HTTPConnection(next(self.server.routers))) as router, suppress(ConnectionError):
            router.request(self.command, self.path, body, dict(self.headers))
            response = router.getresponse()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() not in _OF_ONE_HOP:
                    self.send_header(name, value)
            self.end_headers()
            while piece := response.read1():
                exchange.reply += piece
                self.wfile.write(piece)

    do_GET = do_HEAD = do_POST  # noqa: N815


@contextmanager
def balance(url, router_urls):
    """Listens at `url`. Yields the list of exchanges, which grows."""
    address = urlsplit(url)
    with ThreadingHTTPServer((address.hostname, address.port), _Handler) as server:
        server.routers = itertools.cycle([urlsplit(each).netloc for each in router_urls])
        server.exchanges = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.exchanges
        finally:
            server.shutdown()
