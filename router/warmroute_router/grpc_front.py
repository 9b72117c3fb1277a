"""The gRPC front end: router.proto, with reflection and health."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any

import grpc
from google.protobuf.descriptor import Descriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from warmroute_proto.api_keys import Tenant
from warmroute_proto.errors import ServingError, UnauthenticatedError
from warmroute_proto.replies import to_message
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_proto.v1.router_pb2_grpc import RouterServicer
from warmroute_router.access import Access
from warmroute_router.grpc_requests import decode_prompts, decode_request, parse_message
from warmroute_router.request import Request
from warmroute_router.router import Router

_SERVICE = pb.DESCRIPTOR.services_by_name["Router"]
SERVICE_NAME = _SERVICE.full_name

_Context = grpc.aio.ServicerContext[Any, Any]


class KeyCheck(grpc.aio.ServerInterceptor):
    """Refuses every call without a key, reflection included, before its message is read. Health checks pass."""

    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        try:
            if not details.method.startswith(f"/{health.SERVICE_NAME}/"):
                self._access.identify(details.invocation_metadata)
        except UnauthenticatedError as error:
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, error))
        return await continuation(details)


async def _refuse(error: ServingError, _requests: object, context: _Context) -> None:
    await context.abort(grpc.StatusCode[error.code], str(error))


def add_grpc_front(server: grpc.aio.Server, router: Router, access: Access) -> None:
    service = _RouterService(router, access)
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
    for method in _SERVICE.methods:
        # With gRPC's own parsing, a bad message would end as UNKNOWN, and a bloated one would be parsed.
        kind = grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
        handle = partial(_handle, getattr(service, method.name), method.input_type)
        handlers[method.name] = kind(handle, response_serializer=methodcaller("SerializeToString"))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])
    health_pb2_grpc.add_HealthServicer_to_server(_HealthService(router), server)
    reflection.enable_server_reflection((SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), server)


class _RouterService(RouterServicer):
    """When a caller cancels or its deadline passes, gRPC cancels the handler, which stops the workers."""

    def __init__(self, router: Router, access: Access) -> None:
        self._router = router
        self._access = access

    def _tenant(self, context: _Context) -> Tenant:
        return self._access.identify(context.invocation_metadata() or ())

    def _decode(self, request: pb.GenerateRequest | pb.ExplainRequest, context: _Context) -> Request:
        decoded = decode_request(request)
        return decoded if self._access.is_open else replace(decoded, tenant=self._tenant(context))

    async def Generate(self, request: pb.GenerateRequest, context: _Context) -> pb.GenerateResponse:
        async with self._router.generate(self._decode(request, context), streamed=False) as reply:
            return await reply.render(to_message, await reply.whole(), pb.GenerateResponse)

    async def GenerateStream(self, request: pb.GenerateRequest, context: _Context) -> None:
        async with self._router.generate(self._decode(request, context), streamed=True) as reply:
            async for chunk in reply.chunks():
                await context.write(await reply.render(to_message, chunk, pb.GenerateResponse))

    async def Explain(self, request: pb.ExplainRequest, context: _Context) -> pb.ExplainResponse:
        return to_message(await self._router.explain(self._decode(request, context)), pb.ExplainResponse)

    async def GetStatus(self, request: pb.GetStatusRequest, context: _Context) -> pb.GetStatusResponse:
        return to_message(self._router.status(self._tenant(context)), pb.GetStatusResponse)

    async def Tokenize(self, request: pb.TokenizeRequest, context: _Context) -> pb.TokenizeResponse:
        prompts = await self._router.tokenize(Request(decode_prompts(request.prompts), model=request.model))
        return pb.TokenizeResponse(prompts=[pb.TokenIds(ids=token_ids) for token_ids in prompts])

    async def Detokenize(self, request: pb.DetokenizeRequest, context: _Context) -> pb.DetokenizeResponse:
        return pb.DetokenizeResponse(text=await self._router.detokenize(request.token_ids, request.model))


class _HealthService(health_pb2_grpc.HealthServicer):
    """SERVING while a worker can serve, for the router's service and for the server as a whole."""

    def __init__(self, router: Router) -> None:
        self._router = router

    async def Check(self, request: health_pb2.HealthCheckRequest, context: _Context) -> health_pb2.HealthCheckResponse:
        response = self._health_of(request.service)
        if response.status == response.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the only service here is {SERVICE_NAME}")
        return response

    async def Watch(self, request: health_pb2.HealthCheckRequest, context: _Context) -> None:
        while True:
            response = self._health_of(request.service)
            await context.write(response)
            if self._router.is_draining:  # A watcher must not keep the router from stopping.
                return
            while response == self._health_of(request.service) and not self._router.is_draining:
                await self._router.fleet.changed()

    def _health_of(self, service: str) -> health_pb2.HealthCheckResponse:
        if service not in ("", SERVICE_NAME):
            return health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        return health_pb2.HealthCheckResponse(status="SERVING" if self._router.is_ready else "NOT_SERVING")


async def _handle(
    method: Callable[[Any, _Context], Awaitable[Any]], kind: Descriptor, data: bytes, context: _Context
) -> Any:
    """The one place where errors get their gRPC status."""
    try:
        return await method(parse_message(data, kind), context)
    except ServingError as error:
        await _refuse(error, data, context)
