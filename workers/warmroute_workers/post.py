"""A worker's place in a cluster, whatever runs its jobs: its port for routers, and its connection to the index."""

import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from warmroute_index.errors import IndexStoreError
from warmroute_index.store import IndexStore
from warmroute_proto.errors import StartError
from warmroute_proto.transport import is_loopback, join_address, listen
from warmroute_workers.port import accept_routers
from warmroute_workers.service import Engine, WorkerService

_WILDCARD_HOSTS = ("0.0.0.0", "::", "")


@dataclass(frozen=True)
class Post:
    store: IndexStore
    listener: socket.socket
    port: int
    address: str

    @asynccontextmanager
    async def serve(self, service: WorkerService, engine: Engine) -> AsyncIterator[None]:
        """Be a member of the cluster until the block is left. Raises StartError."""
        service.engine = engine
        async with AsyncExitStack() as stack:
            stack.push_async_callback(service.publisher.stop)
            try:
                await service.publisher.start()
            except IndexStoreError as error:
                raise StartError(str(error)) from None
            # The port is open while the model loads, but answers only now. It closes first, so routers hear first.
            await stack.enter_async_context(accept_routers(self.listener, service.serve))
            yield


@asynccontextmanager
async def open_post(redis_url: str, cluster: str, secret: str, host: str, port: int) -> AsyncIterator[Post]:
    """Check Redis and bind the port, without joining yet. Raises StartError."""
    if host in _WILDCARD_HOSTS:
        raise StartError(f"a worker's --host is the address that routers call, so it cannot be {host!r}")
    if not secret and not is_loopback(join_address(host, port)):
        raise StartError(f"a worker on {host} needs --cluster-secret, or anyone who can connect could use it")
    async with AsyncExitStack() as stack:
        try:
            store = IndexStore(redis_url, cluster)
            stack.push_async_callback(store.close)
            await store.roster()
        except IndexStoreError as error:
            raise StartError(str(error)) from None
        listener = stack.enter_context(listen(host, port, "routers (--port)"))
        port = listener.getsockname()[1]
        yield Post(store, listener, port, join_address(host, port))
