"""A worker's endpoint: the port that routers call, and the connection to the index that tells them of it.

It opens in two steps. `open_endpoint` makes the quick checks and binds the port, before the model loads.
`Endpoint.serve` then joins the cluster, and answers routers and health probes on that port.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from warmroute_host.inner_links import accept_within
from warmroute_host.sockets import is_loopback, join_address, listen
from warmroute_host.tls import CertificateFiles, Identity
from warmroute_index.errors import IndexStoreError
from warmroute_index.store import IndexStore
from warmroute_proto.errors import StartError
from warmroute_proto.link import wire
from warmroute_proto.link.channel import Channel
from warmroute_proto.link.outbox import Outbox
from warmroute_workers.progress import Engine
from warmroute_workers.serving.service import HANDSHAKE_SECONDS, WorkerService

_WILDCARD_HOSTS = ("0.0.0.0", "::", "")

_SILENT_SECONDS = 30
"""How long a router may be silent. Dropping its jobs helps none of its callers, so a worker is the more patient."""

_STRANGER_BYTES = 1024
"""All that a caller may send until it has been admitted. So no frame's length can be read as the letters of a GET."""

_HEALTHY = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"


@dataclass(frozen=True)
class Endpoint:
    """A bound port and a reachable index, for whatever runs the jobs: our engine or a bridge."""

    store: IndexStore
    listener: socket.socket
    port: int
    address: str
    identity: Identity | None
    """With one, the port speaks only TLS, to health probes too."""

    @asynccontextmanager
    async def serve(
        self, service: WorkerService, engine: Engine, *, is_beside_router: bool = False
    ) -> AsyncIterator[None]:
        """Be a member of the cluster until the block is left. Raises StartError."""
        service.engine = engine
        async with AsyncExitStack() as stack:
            stack.push_async_callback(service.publisher.stop)
            try:
                await service.publisher.start()
            except IndexStoreError as error:
                raise StartError(str(error)) from None
            for task in service.publisher.tasks:
                service.depend_on(task)
            # The port is open while the model loads, but answers only now. It closes first, so routers hear first.
            connect = await stack.enter_async_context(_accept_routers(self.listener, service, self.identity))
            if is_beside_router and not self.identity:
                stack.enter_context(accept_within(self.address, connect))
            yield


@asynccontextmanager
async def open_endpoint(
    redis_url: str,
    cluster: str,
    secret: str,
    host: str,
    port: int,
    certificate: CertificateFiles | None,
    beside: IndexStore | None = None,
) -> AsyncIterator[Endpoint]:
    """Check Redis and bind the port, without joining yet. Raises StartError."""
    if host in _WILDCARD_HOSTS:
        raise StartError(f"a worker's --host is the address that routers call, so it cannot be {host!r}")
    if not secret and not is_loopback(join_address(host, port)):
        raise StartError(f"a worker on {host} needs --cluster-secret, or anyone who can connect could use it")
    identity = certificate.load() if certificate else None
    async with AsyncExitStack() as stack:
        try:
            store = IndexStore(redis_url, cluster, beside=beside)
            stack.push_async_callback(store.close)
            await store.check()
        except IndexStoreError as error:
            raise StartError(str(error)) from None
        listener = stack.enter_context(listen(host, port, "routers (--port)"))
        port = listener.getsockname()[1]
        yield Endpoint(store, listener, port, join_address(host, port), identity)


@asynccontextmanager
async def _accept_routers(
    listener: socket.socket, service: WorkerService, identity: Identity | None
) -> AsyncIterator[Callable[[], Channel[wire.ToWorker]]]:
    """Hand each connection to the service. Leaving the block closes the port and every connection."""
    tasks: set[asyncio.Task[None]] = set()
    is_open = True

    def begin(connection: _Connection) -> None:
        if not is_open:  # Its TLS handshake has outlasted the port.
            connection.close()
            return
        task = asyncio.create_task(service.serve(connection, identity.certificate if identity else b""))
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        task.add_done_callback(lambda _: connection.close())

    connect = partial(_Connection, begin)
    server = await asyncio.get_running_loop().create_server(
        connect,
        sock=listener.dup(),
        ssl=identity.context if identity else None,
        ssl_handshake_timeout=HANDSHAKE_SECONDS if identity else None,
    )
    listener.close()
    try:
        yield connect
    finally:
        is_open = False
        server.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class _Connection(Channel[wire.ToWorker]):
    """One connection to the port: a router, a health probe, or a stranger that has yet to be admitted."""

    def __init__(self, on_connected: Callable[["_Connection"], None]) -> None:
        super().__init__(wire.TO_WORKER, max_frame_bytes=_STRANGER_BYTES, patience_seconds=_SILENT_SECONDS)
        self._on_connected = on_connected
        self._received_bytes = 0

    def begin(self, transport: asyncio.Transport, outbox: Outbox) -> None:
        super().begin(transport, outbox)
        # asyncio does this only if a listening socket names its protocol. Otherwise tokens would go in 40 ms bursts.
        with suppress(OSError):
            if tcp := transport.get_extra_info("socket"):
                tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._on_connected(self)

    def data_received(self, data: bytes) -> None:
        is_probe = not self._received_bytes and data.startswith(b"GET ")
        is_stranger = self.max_frame_bytes == _STRANGER_BYTES
        self._received_bytes += len(data)
        if is_probe and self._transport:
            self._transport.write(_HEALTHY)
            self.close()
        elif is_stranger and self._received_bytes > _STRANGER_BYTES:
            self.close()
        else:
            super().data_received(data)
