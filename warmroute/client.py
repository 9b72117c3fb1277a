"""Python clients for a router's gRPC service."""

from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Self, Unpack

import grpc

from warmroute.client_requests import Options, Prompts, RequestError, encode_prompts, encoding, request_fields
from warmroute_proto.replies import Explanation, Generation, GenerationChunk, Status, from_message
from warmroute_proto.transport import channel_options
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_proto.v1.router_pb2_grpc import RouterStub

DEFAULT_ADDRESS = "127.0.0.1:50051"


class Client:
    """A connection to a router, which threads may share. Every call may raise RequestError.

    `timeout` is a call's deadline in seconds. When it passes, the workers stop.
    """

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.insecure_channel(address, channel_options(address))
        self._stub = RouterStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def generate(self, prompts: Prompts, *, timeout: float | None = None, **options: Unpack[Options]) -> Generation:
        request = pb.GenerateRequest(**request_fields(prompts, options))
        with _plain_errors():
            return from_message(self._stub.Generate(request, timeout=_deadline(timeout)), Generation)

    def stream(
        self, prompts: Prompts, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[GenerationChunk, None, None]:
        """Yield output as it comes, then a last chunk with the usage. Closing the generator stops the workers."""
        call = self._stub.GenerateStream(
            pb.GenerateRequest(**request_fields(prompts, options)), timeout=_deadline(timeout)
        )
        try:
            with _plain_errors():
                for message in call:
                    yield from_message(message, GenerationChunk)
        finally:
            call.cancel()

    def explain(self, prompts: Prompts, *, timeout: float | None = None, **options: Unpack[Options]) -> Explanation:
        """Say where `generate` would send each prompt now, and why. Nothing runs."""
        request = pb.ExplainRequest(**request_fields(prompts, options))
        with _plain_errors():
            return from_message(self._stub.Explain(request, timeout=_deadline(timeout)), Explanation)

    def tokenize(self, prompts: Prompts, *, timeout: float | None = None) -> list[list[int]]:
        """For each prompt, the token ids that `generate` would run."""
        with _plain_errors():
            reply = self._stub.Tokenize(pb.TokenizeRequest(prompts=encode_prompts(prompts)), timeout=_deadline(timeout))
        return [list(prompt.ids) for prompt in reply.prompts]

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        with encoding("token_ids"):
            request = pb.DetokenizeRequest(token_ids=token_ids)
        with _plain_errors():
            return str(self._stub.Detokenize(request, timeout=_deadline(timeout)).text)

    def status(self, *, timeout: float | None = None) -> Status:
        with _plain_errors():
            return from_message(self._stub.GetStatus(pb.GetStatusRequest(), timeout=_deadline(timeout)), Status)


class AsyncClient:
    """`Client` for asyncio. Make it inside the event loop that will use it. Cancelling a task stops the workers."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.aio.insecure_channel(address, channel_options(address))
        self._stub = RouterStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def generate(
        self, prompts: Prompts, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generation:
        request = pb.GenerateRequest(**request_fields(prompts, options))
        with _plain_errors():
            return from_message(await self._stub.Generate(request, timeout=_deadline(timeout)), Generation)

    async def stream(
        self, prompts: Prompts, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[GenerationChunk, None]:
        call = self._stub.GenerateStream(
            pb.GenerateRequest(**request_fields(prompts, options)), timeout=_deadline(timeout)
        )
        try:
            with _plain_errors():
                async for message in call:
                    yield from_message(message, GenerationChunk)
        finally:
            call.cancel()

    async def explain(
        self, prompts: Prompts, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Explanation:
        request = pb.ExplainRequest(**request_fields(prompts, options))
        with _plain_errors():
            return from_message(await self._stub.Explain(request, timeout=_deadline(timeout)), Explanation)

    async def tokenize(self, prompts: Prompts, *, timeout: float | None = None) -> list[list[int]]:
        with _plain_errors():
            reply = await self._stub.Tokenize(
                pb.TokenizeRequest(prompts=encode_prompts(prompts)), timeout=_deadline(timeout)
            )
        return [list(prompt.ids) for prompt in reply.prompts]

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        with encoding("token_ids"):
            request = pb.DetokenizeRequest(token_ids=token_ids)
        with _plain_errors():
            return str((await self._stub.Detokenize(request, timeout=_deadline(timeout))).text)

    async def status(self, *, timeout: float | None = None) -> Status:
        with _plain_errors():
            return from_message(await self._stub.GetStatus(pb.GetStatusRequest(), timeout=_deadline(timeout)), Status)


def _deadline(timeout: float | None) -> float | None:
    """gRPC overflows on a huge timeout, and takes it for one that has passed."""
    return None if timeout is None else min(timeout, 1e8)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise RequestError(error.code(), error.details() or "") from None
