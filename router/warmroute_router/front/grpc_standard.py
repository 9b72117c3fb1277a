"""gRPC's standard services: health and reflection."""

from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from warmroute_proto.v1 import router_pb2 as pb
from warmroute_router.front.grpc_reading import MessageReader, Refusal, handlers_of
from warmroute_router.router import Router

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Router"].full_name
_MAX_BYTES = 2**16

_Context = grpc.aio.ServicerContext[Any, Any]
_Request = TypeVar("_Request", bound=Message)


def standard_services(router: Router, reader: MessageReader) -> list[grpc.GenericRpcHandler]:
    checks = _HealthService(router, reader)
    return [
        handlers_of(health_pb2.DESCRIPTOR.services_by_name["Health"], {"Check": checks.Check, "Watch": checks.Watch}),
        handlers_of(
            reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"],
            {"ServerReflectionInfo": partial(_reflect, reader)},
        ),
    ]


async def _reflect(reader: MessageReader, context: _Context) -> Refusal | None:
    servicer: Any = reflection.ReflectionServicer((SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME))
    while (data := await reader.read(context)) is not None:
        request = _parse(reflection_pb2.ServerReflectionRequest, data)
        if isinstance(request, Refusal):
            return request
        for reply in servicer.ServerReflectionInfo([request], context):
            await context.write(reply)
    return None


def _parse(kind: type[_Request], data: bytes) -> _Request | Refusal:
    if len(data) <= _MAX_BYTES:
        with suppress(DecodeError):
            return kind.FromString(data)
    problem = f"the request is not a {kind.__name__} of at most {_MAX_BYTES} bytes"
    return Refusal(grpc.StatusCode.INVALID_ARGUMENT, problem)


class _HealthService:
    """SERVING while a worker can serve, for the router's service and for the server as a whole."""

    def __init__(self, router: Router, reader: MessageReader) -> None:
        self._router = router
        self._reader = reader

    async def Check(self, context: _Context) -> health_pb2.HealthCheckResponse | Refusal:
        request = _parse(health_pb2.HealthCheckRequest, await self._reader.read_only(context))
        if isinstance(request, Refusal):
            return request
        response = self._health_of(request.service)
        if response.status == response.SERVICE_UNKNOWN:
            return Refusal(grpc.StatusCode.NOT_FOUND, f"the only service here is {SERVICE_NAME}")
        return response

    async def Watch(self, context: _Context) -> Refusal | None:
        request = _parse(health_pb2.HealthCheckRequest, await self._reader.read_only(context))
        if isinstance(request, Refusal):
            return request
        while True:
            response = self._health_of(request.service)
            await context.write(response)
            if self._router.is_draining:  # A watcher must not keep the router from stopping.
                return None
            while response == self._health_of(request.service) and not self._router.is_draining:
                await self._router.catalog.changed()

    def _health_of(self, service: str) -> health_pb2.HealthCheckResponse:
        if service not in ("", SERVICE_NAME):
            return health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        return health_pb2.HealthCheckResponse(status="SERVING" if self._router.is_ready else "NOT_SERVING")
