"""Python clients for a router's gRPC service."""

from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypedDict, Unpack

import grpc

from warmroute_proto.replies import Explanation, Generation, GenerationChunk, Status, from_message
from warmroute_proto.transport import channel_options
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_proto.v1.router_pb2_grpc import RouterStub

DEFAULT_ADDRESS = "127.0.0.1:50051"

Prompts = str | Sequence[int] | Sequence[str | Sequence[int]]
"""One prompt, as text or token ids, or a list of prompts."""


class Options(TypedDict, total=False):
    """The fields of `Sampling` in router.proto, and the request's `model` and `cache_salt`. None is unset."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    n: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    model: str | None
    cache_salt: str | None


class RequestError(grpc.RpcError):
    """A call failed. As with any gRPC error, `code()` is its status and `details()` names the cause."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(code, details)
        self._code, self._details = code, details

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details

    def __str__(self) -> str:
        return f"{self._code.name}: {self._details}"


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
        request = pb.GenerateRequest(**_request_fields(prompts, options))
        with _plain_errors():
            return from_message(self._stub.Generate(request, timeout=timeout), Generation)

    def stream(
        self, prompts: Prompts, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[GenerationChunk, None, None]:
        """Yield output as it comes, then a last chunk with the usage. Closing the generator stops the workers."""
        call = self._stub.GenerateStream(pb.GenerateRequest(**_request_fields(prompts, options)), timeout=timeout)
        try:
            with _plain_errors():
                for message in call:
                    yield from_message(message, GenerationChunk)
        finally:
            call.cancel()

    def explain(self, prompts: Prompts, *, timeout: float | None = None, **options: Unpack[Options]) -> Explanation:
        """Say where `generate` would send each prompt now, and why. Nothing runs."""
        request = pb.ExplainRequest(**_request_fields(prompts, options))
        with _plain_errors():
            return from_message(self._stub.Explain(request, timeout=timeout), Explanation)

    def status(self, *, timeout: float | None = None) -> Status:
        with _plain_errors():
            return from_message(self._stub.GetStatus(pb.GetStatusRequest(), timeout=timeout), Status)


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
        request = pb.GenerateRequest(**_request_fields(prompts, options))
        with _plain_errors():
            return from_message(await self._stub.Generate(request, timeout=timeout), Generation)

    async def stream(
        self, prompts: Prompts, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[GenerationChunk, None]:
        call = self._stub.GenerateStream(pb.GenerateRequest(**_request_fields(prompts, options)), timeout=timeout)
        try:
            with _plain_errors():
                async for message in call:
                    yield from_message(message, GenerationChunk)
        finally:
            call.cancel()

    async def explain(
        self, prompts: Prompts, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Explanation:
        request = pb.ExplainRequest(**_request_fields(prompts, options))
        with _plain_errors():
            return from_message(await self._stub.Explain(request, timeout=timeout), Explanation)

    async def status(self, *, timeout: float | None = None) -> Status:
        with _plain_errors():
            return from_message(await self._stub.GetStatus(pb.GetStatusRequest(), timeout=timeout), Status)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise RequestError(error.code(), error.details() or "") from None


@contextmanager
def _encoding(field: str) -> Iterator[None]:
    """A value that does not even fit its message is refused as the router would refuse it."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, f"{field}: {error}") from None


def _request_fields(prompts: Prompts, options: Options) -> dict[str, Any]:
    fields: dict[str, Any] = {"prompts": _encode_prompts(prompts), "sampling": pb.Sampling()}
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise TypeError(f"unknown option {name!r}; there are {', '.join(Options.__annotations__)}")
        given: dict[str, Any] = {name: [value] if name == "stop" and isinstance(value, str) else value}
        if name in pb.Sampling.DESCRIPTOR.fields_by_name:
            with _encoding(f"sampling.{name}"):
                fields["sampling"].MergeFrom(pb.Sampling(**given))
        else:
            with _encoding(name):
                fields[name] = getattr(pb.GenerateRequest(**given), name)
    return fields


def _encode_prompts(prompts: Prompts) -> list[pb.Prompt]:
    with _encoding("prompts"):
        items: list[Any] = [prompts] if isinstance(prompts, str | bytes) else list(_as_python(prompts))
    if items and not isinstance(items[0], Iterable):
        items = [items]
    encoded = []
    for number, item in enumerate(items):
        if isinstance(item, str | bytes):
            with _encoding(f"prompts[{number}].text"):
                encoded.append(pb.Prompt(text=item))  # type: ignore[arg-type]
        else:
            with _encoding(f"prompts[{number}].token_ids"):
                encoded.append(pb.Prompt(token_ids=pb.TokenIds(ids=list(_as_python(item)))))
    return encoded


def _as_python(values: Any) -> Any:
    """Tokenizers often return numpy arrays or tensors."""
    return values.tolist() if hasattr(values, "tolist") else values
