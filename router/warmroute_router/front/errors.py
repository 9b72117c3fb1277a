"""What an error means to a caller and to the usage log: the one table of statuses, and each API's form of an error."""

from http import HTTPStatus
from typing import NamedTuple

from grpc import StatusCode

from warmroute_proto.errors import (
    LimitError,
    OutOfFilesError,
    PromptTooLongError,
    ServingError,
    SlowReaderError,
    UpstreamError,
)
from warmroute_proto.link.sse import frame_events
from warmroute_proto.replies import to_json
from warmroute_router.apis.fields import HttpError, name_field
from warmroute_router.apis.forwarded import APIS, COUNT_TOKENS, MESSAGES, RESPONSES, Api
from warmroute_router.apis.shapes import DONE
from warmroute_router.front.exchange import Exchange
from warmroute_router.front.limit_headers import refusal_headers
from warmroute_router.observing.records import Outcome


class Meaning(NamedTuple):
    grpc_code: StatusCode
    outcome: Outcome
    anthropic_type: str = "api_error"
    headers: tuple[tuple[bytes, bytes], ...] = ()


HANG_UP = (b"connection", b"close")

_ASK_FOR_KEY = ((b"www-authenticate", b"Bearer"),)
_ASK_TO_WAIT = ((b"retry-after", b"1"),)

_BY_STATUS = {
    200: Meaning(StatusCode.OK, Outcome.OK),
    400: Meaning(StatusCode.INVALID_ARGUMENT, Outcome.INVALID, "invalid_request_error"),
    401: Meaning(StatusCode.UNAUTHENTICATED, Outcome.UNAUTHENTICATED, "authentication_error", _ASK_FOR_KEY),
    404: Meaning(StatusCode.NOT_FOUND, Outcome.INVALID, "not_found_error"),
    413: Meaning(StatusCode.INVALID_ARGUMENT, Outcome.INVALID, "request_too_large"),
    422: Meaning(StatusCode.INVALID_ARGUMENT, Outcome.INVALID),
    429: Meaning(StatusCode.RESOURCE_EXHAUSTED, Outcome.OVERLOADED, "rate_limit_error", _ASK_TO_WAIT),
    502: Meaning(StatusCode.UNAVAILABLE, Outcome.ERROR),
    503: Meaning(StatusCode.UNAVAILABLE, Outcome.UNAVAILABLE, "overloaded_error"),
    504: Meaning(StatusCode.UNAVAILABLE, Outcome.ERROR),
}


def meaning_of_status(status: int) -> Meaning:
    outcome = Outcome.INVALID if 400 <= status < 500 else Outcome.ERROR
    return _BY_STATUS.get(status) or Meaning(StatusCode.INTERNAL, outcome)


def wait_headers(seconds: int | None) -> tuple[tuple[bytes, bytes], ...]:
    return () if seconds is None else ((b"retry-after", b"%d" % seconds),)


def meaning_of(error: ServingError) -> Meaning:
    meaning = meaning_of_status(error.status)
    if isinstance(error, LimitError):
        return meaning._replace(outcome=Outcome.LIMITED, headers=(*refusal_headers(error),))
    if isinstance(error, SlowReaderError):  # The caller has stopped reading. The router is not overloaded.
        return meaning._replace(outcome=Outcome.CANCELLED)
    if isinstance(error, UpstreamError) and error.status == HTTPStatus.UNAUTHORIZED:  # It is not the caller's key.
        return meaning._replace(grpc_code=StatusCode.INTERNAL, headers=())
    if isinstance(error, UpstreamError) and error.retry_after is not None:
        return meaning._replace(headers=wait_headers(error.retry_after))
    return meaning._replace(headers=(*error.headers,)) if isinstance(error, HttpError) else meaning


async def send_error(exchange: Exchange, error: ServingError) -> None:
    """Answer in the form that the route's clients expect. A stream that has begun gets a last event instead."""
    meaning = meaning_of(error)
    exchange.trace.end(meaning.outcome)
    api = APIS.get(exchange.path)
    body = to_json(_body_of(error, exchange, api))
    if isinstance(error, OutOfFilesError) and HANG_UP not in exchange.reply_headers:
        exchange.reply_headers.append(HANG_UP)
    if not exchange.is_streaming:
        await exchange.respond(body, error.status, headers=meaning.headers)
    elif api in (MESSAGES, COUNT_TOKENS, RESPONSES):
        await exchange.send_bytes(b"event: error\ndata: %b\n\n" % body, is_last=True)
    else:
        await exchange.send_bytes(frame_events([body, DONE]), is_last=True)


def _body_of(error: ServingError, exchange: Exchange, api: Api | None) -> dict[str, object]:
    param = name_field(error.field, exchange.field_names) or None
    message = f"{param}: {error.problem}" if param else error.problem
    if api is MESSAGES and isinstance(error, PromptTooLongError):
        message = f"prompt is too long: {message}"  # Claude Code knows by these words that it should compact.
    if api in (MESSAGES, COUNT_TOKENS):
        return {"type": "error", "error": {"type": meaning_of(error).anthropic_type, "message": message}}
    details = {"message": message, "param": param, "code": error.openai_code}
    kind = "server_error" if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    wrapped: dict[str, object] = {"error": {**details, "type": kind}}
    if api is RESPONSES and exchange.is_streaming:
        # The API has the message at the top, and its clients raise on an `error` object.
        return {"type": "error", **details, "sequence_number": exchange.next_sequence_number, **wrapped}
    return wrapped
