"""A TCP proxy on loopback."""

import asyncio
from contextlib import asynccontextmanager, closing, suppress
from types import SimpleNamespace


@asynccontextmanager
async def run_proxy(target_port, *, accepts_with=None, calls_with=None):
    """Each new connection goes to `proxy.target_port`, and open ones stay where they are. The options are for TLS."""

    async def copy(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def connect(reader, writer):
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", proxy.target_port, ssl=calls_with)
        await asyncio.gather(copy(reader, their_writer), copy(their_reader, writer))

    with closing(await asyncio.start_server(connect, "127.0.0.1", 0, ssl=accepts_with)) as server:
        port = server.sockets[0].getsockname()[1]
        proxy = SimpleNamespace(target_port=target_port, port=port, address=f"127.0.0.1:{port}")
        yield proxy
