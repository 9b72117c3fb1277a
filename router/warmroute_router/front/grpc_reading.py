"""Takes a call's message from gRPC, without holding up other calls if it is large.

gRPC copies a message twice, in the last step of `context.read()`. The first copy keeps Python's lock, and nine tenths
of its time go to the first use of each page of memory. On the event loop, 64 MiB would stop all streams for 0.1 s.

Nothing tells a message's size before that step, but a large one takes a while to arrive. So for a message that was
slow, the step runs on a thread. That first uses and frees as much memory as the process has taken on while such
messages arrived, up to one message's limit. The process keeps that memory, and the first copy then takes about 10 ms.
"""

import asyncio
from collections.abc import Awaitable, Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import grpc
import psutil
from google.protobuf.message import Message

from warmroute_proto.link.wire import MAX_MESSAGE_BYTES

_PATIENCE_SECONDS = 0.004
_NOTABLE_BYTES = 2**22
_PIECE_BYTES = 2**16
"""The most that gRPC copies at once."""

_Reading = Generator[Any, None, Any]
_Context = grpc.aio.ServicerContext[Any, Any]
_Handler = Callable[[_Context], Awaitable[Any]]


class Refusal(NamedTuple):
    """A handler returns this to end its call in an error."""

    code: grpc.StatusCode
    problem: str


def handlers_of(service: Any, by_method: Mapping[str, _Handler]) -> grpc.GenericRpcHandler:
    """Each reads its own message, which gRPC allows only in a stream's handler. Callers see no difference.

    No method is *registered*, since a server keeps a task waiting for each, and goes through them all for every call.
    """
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
    for name, handle in by_method.items():
        streams_back = service.methods_by_name[name].server_streaming
        kind = grpc.stream_stream_rpc_method_handler if streams_back else grpc.stream_unary_rpc_method_handler
        handlers[name] = kind(partial(_run, handle), response_serializer=_serialize)
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


async def _run(handle: _Handler, _: object, context: _Context) -> Any:
    """gRPC keeps the frames that led to an abort until garbage is collected, so none of them may hold a message."""
    reply = await handle(context)
    return await context.abort(*reply) if isinstance(reply, Refusal) else reply


def _serialize(reply: Message | bytes) -> bytes:
    return reply if isinstance(reply, bytes) else reply.SerializeToString()


class MessageReader:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grpc messages")
        self._process = psutil.Process()
        self._used_bytes = 0
        self._last_piece = bytearray()
        """While this is in use, the C library keeps the freed memory below it."""

    async def read(self, context: _Context) -> bytes | None:
        """None if the caller has sent no more, or has gone."""
        # A reading that is never finished would leak its message.
        message = await asyncio.shield(self._read(context.read().__await__()))
        return message if isinstance(message, bytes) else None

    async def read_only(self, context: _Context) -> bytes:
        """The one message of a call."""
        if (message := await self.read(context)) is None:
            with suppress(grpc.aio.InternalError):  # The caller has gone.
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call has no message")
            raise asyncio.CancelledError
        return message

    async def _read(self, reading: _Reading) -> object:
        arrival = next(reading)
        for _ in range(2):  # One wait may run out merely because the loop was busy.
            await asyncio.wait([arrival], timeout=_PATIENCE_SECONDS)
            if arrival.done():
                return _finish(reading)
        bytes_before = self._process.memory_info().rss
        await asyncio.wait([arrival])
        grown_bytes = self._process.memory_info().rss - bytes_before
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._finish_aside, reading, grown_bytes)

    def _finish_aside(self, reading: _Reading, grown_bytes: int) -> object:
        if grown_bytes > _NOTABLE_BYTES:
            self._used_bytes = min(self._used_bytes + grown_bytes, MAX_MESSAGE_BYTES)
            self._last_piece = [bytearray(_PIECE_BYTES) for _ in range(self._used_bytes // _PIECE_BYTES)][-1]
        return _finish(reading)


def _finish(reading: _Reading) -> object:
    try:
        next(reading)
    except StopIteration as end:
        return end.value
    raise RuntimeError("this version of gRPC waits more than once for a message")
