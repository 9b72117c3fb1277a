"""The HTTP end of forwarding. The router's own errors take the form that each API's clients expect."""

from warmroute_proto.errors import PromptTooLongError, ServingError
from warmroute_proto.replies import to_json
from warmroute_router.apis.fields import HttpError, name_field
from warmroute_router.apis.forwarded import APIS, COUNT_TOKENS, MESSAGES, RESPONSES, Api
from warmroute_router.front.exchange import KEEP_ALIVE_SECONDS, Exchange
from warmroute_router.front.openai_routes import as_http_error, send_error
from warmroute_router.intake.forwarded import Call
from warmroute_router.observing.records import outcome_of_error, outcome_of_status
from warmroute_router.router import Router

_PASSED_HEADERS = (b"anthropic-", b"openai-", b"traceparent", b"tracestate", b"x-request-id", b"x-session-id")
"""By how they start. A caller's credentials are not among them: the bridge has the server's key."""

_RESPONSE_RENAMES = {
    **dict.fromkeys(("prompt[0].chat", "prompt[0]", "messages"), "input"),
    "max_tokens": "max_output_tokens",
    "json_schema": "text.format",
}
_MESSAGE_RENAMES = {
    **dict.fromkeys(("prompt[0].chat", "prompt[0]"), "messages"),
    "stop[": "stop_sequences[",
    "json_schema": "output_config.format",
}
_ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


async def forward(router: Router, api: Api, exchange: Exchange) -> None:
    """Raises HttpError and ServingError."""
    headers = tuple(
        (name.decode(), value.decode())
        for name, value in exchange.header_pairs
        if name.startswith(_PASSED_HEADERS) and (name + value).isascii()
    )
    call = Call(api, exchange.query, headers, await exchange.read_body(), exchange.tenant)
    await exchange.until_disconnect(_relay(router, call, exchange))


async def _relay(router: Router, call: Call, exchange: Exchange) -> None:
    async with router.forward(call, exchange.trace) as (relay, is_streamed):
        if await relay.turns_out_a_stream(KEEP_ALIVE_SECONDS if is_streamed else None):
            async with exchange.event_stream():
                async for events in relay.events():
                    await exchange.send_bytes(events)
            ending = relay.last_events()
        else:
            whole = relay.whole()
    if exchange.is_streaming:
        await exchange.send_bytes(ending, is_last=True)
    else:
        await exchange.respond(whole.body, whole.status, whole.content_type or "application/json")


async def send_api_error(exchange: Exchange, fault: HttpError | ServingError) -> None:
    api, param, code = APIS.get(exchange.path), None, None
    if isinstance(fault, ServingError):
        exchange.trace.end(outcome_of_error(fault))
        param, text = name_field(fault, _RESPONSE_RENAMES if api is RESPONSES else _MESSAGE_RENAMES)
        if isinstance(fault, PromptTooLongError) and api is MESSAGES:
            text = f"prompt is too long: {text}"  # Claude Code knows by these words that it should compact.
        code, fault = fault.openai_code, as_http_error(fault, text)
    message = {"message": str(fault)}
    if api in (MESSAGES, COUNT_TOKENS):
        body = to_json({"type": "error", "error": {"type": _ANTHROPIC_TYPES.get(fault.status, "api_error"), **message}})
    elif api is RESPONSES and exchange.is_streaming:
        # The API has the message at the top, and its clients raise on an `error` object.
        body = to_json({"type": "error", "code": code, "param": param, **message, "error": message})
    else:
        return await send_error(exchange, fault, param, code)
    exchange.trace.end(outcome_of_status(fault.status))
    if exchange.is_streaming:
        return await exchange.send_bytes(b"event: error\ndata: %b\n\n" % body, is_last=True)
    return await exchange.respond(body, fault.status, headers=fault.headers)
