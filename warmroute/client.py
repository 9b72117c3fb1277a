"""Python clients for a router's gRPC service."""

import os
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

import grpc

from warmroute.client_channels import Connections
from warmroute.client_requests import Options, Prompts, RequestError, encode_prompts, encoding, request_fields
from warmroute_host.sockets import is_loopback
from warmroute_proto.grpc_options import channel_options
from warmroute_proto.replies import Explanation, Generation, GenerationChunk, PastRequest, Status, from_message
from warmroute_proto.v1 import router_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:50051"

Tls = bool | str | os.PathLike[str]


class Client:
    """A connection to a router, which threads may share. Every call may raise RequestError.

    `timeout` is a call's deadline in seconds. When it passes, the workers stop. `tls` is True for a router whose
    certificate is publicly trusted, or the path of the PEM certificate to trust.
    """

    def __init__(self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls = False) -> None:
        options, credentials = channel_options(uses_proxy=not is_loopback(address)), _credentials(tls)
        self._metadata = _metadata(api_key)
        self._connections = Connections(
            partial(grpc.secure_channel, address, credentials, options)
            if credentials
            else partial(grpc.insecure_channel, address, options)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for channel in self._connections.close():
            channel.close()

    def generate(self, prompts: Prompts, *, timeout: float | None = None, **options: Unpack[Options]) -> Generation:
        request = pb.GenerateRequest(**request_fields(prompts, options))
        return from_message(self._call("Generate", request, timeout), Generation)

    def stream(
        self, prompts: Prompts, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[GenerationChunk, None, None]:
        """Yield output as it comes, then a last chunk with the usage. Closing the generator stops the workers."""
        connection = self._connections.next()
        call = connection.stub.GenerateStream(
            pb.GenerateRequest(**request_fields(prompts, options)), timeout=_deadline(timeout), metadata=self._metadata
        )
        try:
            with _plain_errors():
                for message in call:
                    yield from_message(message, GenerationChunk)
            self._connections.note_reply(connection, call.trailing_metadata())
        finally:
            call.cancel()

    def explain(self, prompts: Prompts, *, timeout: float | None = None, **options: Unpack[Options]) -> Explanation:
        """Say where `generate` would send each prompt now, and why. Nothing runs."""
        request = pb.ExplainRequest(**request_fields(prompts, options))
        return from_message(self._call("Explain", request, timeout), Explanation)

    def explain_request(self, request_id: str, *, timeout: float | None = None) -> PastRequest:
        """Say why a recent request hit or missed."""
        return from_message(self._call("ExplainPast", _past_request(request_id), timeout), PastRequest)

    def tokenize(self, prompts: Prompts, *, timeout: float | None = None) -> list[list[int]]:
        """For each prompt, the token ids that `generate` would run."""
        reply = self._call("Tokenize", pb.TokenizeRequest(prompts=encode_prompts(prompts)), timeout)
        return [list(prompt.ids) for prompt in reply.prompts]

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        with encoding("token_ids"):
            request = pb.DetokenizeRequest(token_ids=token_ids)
        return str(self._call("Detokenize", request, timeout).text)

    def status(self, *, timeout: float | None = None) -> Status:
        return from_message(self._call("GetStatus", pb.GetStatusRequest(), timeout), Status)

    def _call(self, method: str, request: object, timeout: float | None) -> Any:
        connection = self._connections.next()
        with _plain_errors():
            reply, call = getattr(connection.stub, method).with_call(request, _deadline(timeout), self._metadata)
        self._connections.note_reply(connection, call.trailing_metadata())
        return reply


class AsyncClient:
    """`Client` for asyncio. Make it inside the event loop that will use it. Cancelling a task stops the workers."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls = False) -> None:
        options, credentials = channel_options(uses_proxy=not is_loopback(address)), _credentials(tls)
        self._metadata = _metadata(api_key)
        self._connections = Connections(
            partial(grpc.aio.secure_channel, address, credentials, options)
            if credentials
            else partial(grpc.aio.insecure_channel, address, options)
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        for channel in self._connections.close():
            await channel.close()

    async def generate(
        self, prompts: Prompts, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generation:
        request = pb.GenerateRequest(**request_fields(prompts, options))
        return from_message(await self._call("Generate", request, timeout), Generation)

    async def stream(
        self, prompts: Prompts, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[GenerationChunk, None]:
        connection = self._connections.next()
        call = connection.stub.GenerateStream(
            pb.GenerateRequest(**request_fields(prompts, options)), timeout=_deadline(timeout), metadata=self._metadata
        )
        try:
            with _plain_errors():
                async for message in call:
                    yield from_message(message, GenerationChunk)
            self._connections.note_reply(connection, await call.trailing_metadata())
        finally:
            call.cancel()

    async def explain(
        self, prompts: Prompts, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Explanation:
        request = pb.ExplainRequest(**request_fields(prompts, options))
        return from_message(await self._call("Explain", request, timeout), Explanation)

    async def explain_request(self, request_id: str, *, timeout: float | None = None) -> PastRequest:
        return from_message(await self._call("ExplainPast", _past_request(request_id), timeout), PastRequest)

    async def tokenize(self, prompts: Prompts, *, timeout: float | None = None) -> list[list[int]]:
        reply = await self._call("Tokenize", pb.TokenizeRequest(prompts=encode_prompts(prompts)), timeout)
        return [list(prompt.ids) for prompt in reply.prompts]

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        with encoding("token_ids"):
            request = pb.DetokenizeRequest(token_ids=token_ids)
        return str((await self._call("Detokenize", request, timeout)).text)

    async def status(self, *, timeout: float | None = None) -> Status:
        return from_message(await self._call("GetStatus", pb.GetStatusRequest(), timeout), Status)

    async def _call(self, method: str, request: object, timeout: float | None) -> Any:
        connection = self._connections.next()
        with _plain_errors():
            call = getattr(connection.stub, method)(request, timeout=_deadline(timeout), metadata=self._metadata)
            reply = await call
        self._connections.note_reply(connection, await call.trailing_metadata())
        return reply


def _past_request(request_id: str) -> pb.ExplainPastRequest:
    with encoding("request_id"):
        return pb.ExplainPastRequest(request_id=request_id)


def _credentials(tls: Tls) -> grpc.ChannelCredentials | None:
    if isinstance(tls, bool):
        return grpc.ssl_channel_credentials() if tls else None
    return grpc.ssl_channel_credentials(Path(tls).read_bytes())


def _metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise ValueError("api_key must be printable ASCII")  # gRPC's own error would quote it.
    return (("authorization", f"Bearer {api_key}"),) if api_key else ()


def _deadline(timeout: float | None) -> float | None:
    """gRPC overflows on a huge timeout, and takes it for one that has passed."""
    return None if timeout is None else min(timeout, 1e8)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        if (error.code(), error.details()) == (grpc.StatusCode.CANCELLED, "CANCELLED"):
            # This is how gRPC ends the calls that reach a server just as it stops. Our own cancels have other words.
            raise RequestError(grpc.StatusCode.UNAVAILABLE, "the router stopped before it took the call") from None
        raise RequestError(error.code(), error.details() or "") from None
