"""A worker's place in a cluster, whatever runs its jobs: its port for routers, and its connection to the index."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from warmroute_index.errors import IndexStoreError
from warmroute_index.store import IndexStore
from warmroute_proto.errors import StartError
from warmroute_proto.transport import grpc_server, is_loopback, join_address
from warmroute_proto.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from warmroute_workers.service import Engine, WorkerService

_WILDCARD_HOSTS = ("0.0.0.0", "::", "")


@dataclass(frozen=True)
class Post:
    store: IndexStore
    server: grpc.aio.Server
    port: int
    address: str

    @asynccontextmanager
    async def serve(self, service: WorkerService, engine: Engine) -> AsyncIterator[None]:
        """Be a member of the cluster until the block is left. Raises StartError."""
        service.engine = engine
        add_WorkerServicer_to_server(service, self.server)
        # For probes. The port is open while the model loads, but nothing answers until the server starts.
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), self.server)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(service.publisher.stop)
            try:
                await service.publisher.start()
            except IndexStoreError as error:
                raise StartError(str(error)) from None
            await self.server.start()
            stack.push_async_callback(self.server.stop, None)  # Routers must hear first that the worker is going.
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
        server, port = grpc_server(host, port, "routers (--port)")
        stack.push_async_callback(server.stop, None)
        yield Post(store, server, port, join_address(host, port))
