"""The gRPC front end: router.proto."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from grpc_health.v1 import health
from msgspec.structs import replace

from warmroute_host.sockets import join_address, listen
from warmroute_proto.errors import LimitError, ServingError, StartError, UnauthenticatedError
from warmroute_proto.grpc_options import server_options
from warmroute_proto.replies import to_message
from warmroute_proto.token_ids import count_ids
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_router.front.access import Access
from warmroute_router.front.errors import meaning_of
from warmroute_router.front.grpc_reading import MessageReader, Refusal, handlers_of
from warmroute_router.front.grpc_requests import decode_detokenize, decode_prompts, decode_request, message_parser
from warmroute_router.front.grpc_standard import standard_services
from warmroute_router.front.id_prompts import ProtobufLifter
from warmroute_router.front.large_protobuf import encode_prompts, encode_text
from warmroute_router.front.limit_headers import refusal_headers, standing_headers
from warmroute_router.front.overview import Overview
from warmroute_router.loop_budget import SMALL_IDS, spare_the_loop
from warmroute_router.observing.observer import Observer
from warmroute_router.observing.records import Outcome
from warmroute_router.observing.trace import ID_HEADER, Trace, as_text
from warmroute_router.request import PackedIds, Request
from warmroute_router.router import Router
from warmroute_router.tenants import Tenant

_SERVICE = pb.DESCRIPTOR.services_by_name["Router"]
SERVICE_NAME = _SERVICE.full_name
_RECORDED_METHODS = (f"/{SERVICE_NAME}/Generate", f"/{SERVICE_NAME}/GenerateStream")
_INLINE_BYTES = 2**16
_CONVERTERS: dict[str, Callable[[Any, Tenant], Any]] = {
    **dict.fromkeys(("Generate", "GenerateStream", "Explain"), decode_request),
    "Tokenize": lambda message, tenant: Request(decode_prompts(message.prompts), model=message.model, tenant=tenant),
    "Detokenize": decode_detokenize,
    **dict.fromkeys(("ExplainPast", "GetStatus"), lambda message, _: message),
}
"""By method, what makes its handler's argument of its message."""

Metadata = tuple[tuple[str, str], ...]
_Context = grpc.aio.ServicerContext[Any, Any]


def grpc_server(
    host: str,
    port: int,
    purpose: str,
    credentials: grpc.ServerCredentials | None = None,
    interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
    *,
    shares_port: bool = False,
) -> tuple[grpc.aio.Server, int]:
    """A server that is bound but not started, and its port. Raises StartError."""
    listen(host, port, purpose, is_shared=shares_port).close()  # gRPC's own error does not say why a bind failed.
    server = grpc.aio.server(interceptors=interceptors, options=server_options(shares_port=shares_port))
    address = join_address(host, port)
    try:
        bound_port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError:
        raise StartError(f"cannot listen for {purpose} on {address}") from None
    return server, bound_port


class KeyCheck(grpc.aio.ServerInterceptor):
    """Refuses every call without a key, reflection included, before its message is read. Health checks pass."""

    def __init__(self, access: Access, observer: Observer) -> None:
        self._access = access
        self._observer = observer

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        try:
            if not details.method.startswith(f"/{health.SERVICE_NAME}/"):
                self._access.identify(details.invocation_metadata)
        except UnauthenticatedError as error:
            if details.method in _RECORDED_METHODS:
                with self._observer.trace(details.method, details.invocation_metadata, is_recorded=True) as trace:
                    trace.end(Outcome.UNAUTHENTICATED)
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, error))
        return await continuation(details)


async def _refuse(error: ServingError, _requests: object, context: _Context) -> None:
    await context.abort(meaning_of(error).grpc_code, str(error))


def add_grpc_front(server: grpc.aio.Server, router: Router, access: Access, trailers: Metadata) -> None:
    """`trailers` end every reply."""
    reader = MessageReader()
    service = _RouterService(router, access, trailers, reader)
    handlers = handlers_of(_SERVICE, {method.name: service.handler_of(method) for method in _SERVICE.methods})
    server.add_generic_rpc_handlers([handlers, *standard_services(router, reader)])


class _RouterService:
    """When a caller cancels or its deadline passes, gRPC cancels the handler, which stops the workers."""

    def __init__(self, router: Router, access: Access, trailers: Metadata, reader: MessageReader) -> None:
        self._router = router
        self._access = access
        self._trailers = trailers
        self._id_lifter = ProtobufLifter()
        self._reader = reader

    def handler_of(self, method: MethodDescriptor) -> Callable[[_Context], Awaitable[Any]]:
        route = f"/{SERVICE_NAME}/{method.name}"
        serve = getattr(self, method.name)
        parse = message_parser(method.input_type)
        is_recorded = route in _RECORDED_METHODS
        convert = _CONVERTERS[method.name]

        async def read(data: bytes, tenant: Tenant) -> Any:
            if is_recorded and (lifted := self._id_lifter.lift(data, tenant)):
                return decode_request(lifted[0], tenant, lifted[1])
            if len(data) <= _INLINE_BYTES:
                return convert(parse(data), tenant)
            with self._router.admission.admit(stake=tenant.stake) as permit:
                permit.hold(len(data))
                return await spare_the_loop(lambda: convert(parse(data), tenant), is_small=False)

        async def answer(context: _Context) -> Any:
            data = await self._reader.read_only(context)
            headers = context.invocation_metadata() or ()
            with self._router.observer.trace(route, headers, is_recorded=is_recorded) as trace:
                try:
                    context.set_trailing_metadata(((ID_HEADER, trace.id), *self._trailers))
                    trace.tenant = self._access.identify(headers)
                    trace.check_id()
                    reply = await serve(await read(data, trace.tenant), context, trace)
                except ServingError as error:
                    trace.end(meaning_of(error).outcome)
                    if isinstance(error, LimitError):
                        context.set_trailing_metadata(
                            ((ID_HEADER, trace.id), *self._trailers, *_limit_trailers(error, trace))
                        )
                    return Refusal(meaning_of(error).grpc_code, str(error))
                trace.end(Outcome.OK)
                return reply

        return answer

    async def Generate(self, request: Request, context: _Context, trace: Trace) -> pb.GenerateResponse:
        with await self._router.generate(request, trace) as reply:
            return await reply.render(to_message, await reply.whole(), pb.GenerateResponse)

    async def GenerateStream(self, request: Request, context: _Context, trace: Trace) -> None:
        with await self._router.generate(replace(request, is_streamed=True), trace) as reply:
            async for chunk in reply.chunks():
                await _write(context, await reply.render(to_message, chunk, pb.GenerateResponse), trace)

    async def Explain(self, request: Request, context: _Context, trace: Trace) -> pb.ExplainResponse:
        explanation = await self._router.explain(request)
        is_small = len(explanation.prompts) == 1
        return await spare_the_loop(lambda: to_message(explanation, pb.ExplainResponse), is_small=is_small)

    async def ExplainPast(
        self, request: pb.ExplainPastRequest, context: _Context, trace: Trace
    ) -> pb.ExplainPastResponse:
        assert trace.tenant is not None
        past = await Overview(self._router).explain_request(trace.tenant, request.request_id)
        return to_message(past, pb.ExplainPastResponse)

    async def GetStatus(self, request: pb.GetStatusRequest, context: _Context, trace: Trace) -> pb.GetStatusResponse:
        assert trace.tenant is not None
        return to_message(await Overview(self._router).status(trace.tenant), pb.GetStatusResponse)

    async def Tokenize(self, request: Request, context: _Context, trace: Trace) -> bytes:
        prompts = await self._router.tokenize(request)
        return await spare_the_loop(
            partial(encode_prompts, prompts), is_small=sum(map(count_ids, prompts)) <= SMALL_IDS
        )

    async def Detokenize(
        self, request: tuple[str, Sequence[int] | PackedIds], context: _Context, trace: Trace
    ) -> bytes:
        assert trace.tenant is not None
        name, token_ids = request
        text = await self._router.pick_for(trace.tenant, name).detokenize(token_ids)
        return await spare_the_loop(partial(encode_text, text), is_small=len(text) <= _INLINE_BYTES)


def _limit_trailers(error: LimitError, trace: Trace) -> Metadata:
    assert trace.reservation is not None
    headers = refusal_headers(error) + standing_headers(trace.reservation.standing)
    return tuple((as_text(name), as_text(value)) for name, value in headers)


async def _write(context: _Context, message: pb.GenerateResponse, trace: Trace) -> None:
    try:
        await context.write(message)
    except Exception:  # A caller that goes away during a write shows as an error of gRPC's own.
        trace.end(Outcome.CANCELLED)
        raise
