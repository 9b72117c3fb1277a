"""The HTTP end of forwarding: a request goes whole to an outside server, and its reply comes back."""

from http import HTTPStatus

from warmroute_router.apis.chats import Fields
from warmroute_router.apis.forwarded import Api
from warmroute_router.front.errors import meaning_of, meaning_of_status, wait_headers
from warmroute_router.front.exchange import KEEP_ALIVE_SECONDS, Exchange
from warmroute_router.intake.forwarded import ForwardedRequest
from warmroute_router.output.relay import Relay
from warmroute_router.router import Router

_PASSED_HEADERS = (b"anthropic-", b"openai-", b"traceparent", b"tracestate", b"x-request-id", b"x-session-id")
"""By how they start. A caller's credentials are not among them: the server gets its own key."""


def forwarded_request(api: Api, exchange: Exchange, body: bytes, fields: Fields) -> ForwardedRequest:
    """`fields` are the body, skimmed."""
    headers = tuple(
        (name.decode(), value.decode())
        for name, value in exchange.header_pairs
        if name.startswith(_PASSED_HEADERS) and (name + value).isascii()
    )
    return ForwardedRequest(api, exchange.query, headers, body, fields, fields.get("model") or "", exchange.tenant)


async def forward(router: Router, exchange: Exchange, request: ForwardedRequest) -> None:
    """Raises ServingError."""
    await exchange.until_disconnect(_answer(router, request, exchange))


async def _answer(router: Router, request: ForwardedRequest, exchange: Exchange) -> None:
    with await router.forward(request, exchange.trace) as relay:
        is_stream = await relay.turns_out_a_stream(KEEP_ALIVE_SECONDS if relay.is_streamed else None)
        if is_stream:
            await _pass_events(relay, exchange)
            ending = relay.last_events()
            if relay.stream.failure:
                exchange.trace.end(meaning_of(relay.stream.failure).outcome)
        else:
            whole = relay.whole()
    if is_stream:
        await exchange.send_bytes(ending, is_last=True)
        return
    if whole.status >= HTTPStatus.BAD_REQUEST:
        exchange.trace.end(meaning_of_status(whole.status).outcome)
    content_type = whole.content_type or "application/json"
    await exchange.respond(whole.body, whole.status, content_type, wait_headers(relay.retry_after))


async def _pass_events(relay: Relay, exchange: Exchange) -> None:
    try:
        async with exchange.event_stream():
            async for events in relay.events(exchange.send_soon):
                await exchange.send_bytes(events)
    finally:
        exchange.next_sequence_number = relay.stream.next_sequence_number
