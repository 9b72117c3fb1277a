"""Errors, typed by whose fault they are. Every message is one line that names the cause."""

import json
from typing import ClassVar, Self

_UPSTREAM_CHARACTERS = 4096
_UPSTREAM_CODES = {
    **dict.fromkeys((400, 413, 422), "INVALID_ARGUMENT"),
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    **dict.fromkeys((502, 503, 504), "UNAVAILABLE"),
}


class StartError(Exception):
    """A process cannot start with the settings it was given."""


class ServingError(Exception):
    """A request failed. `code` is the name of its gRPC status."""

    code: str = "INTERNAL"
    openai_code: ClassVar[str | None] = None
    """Where OpenAI has a name for the fault that clients act on."""


class InvalidRequestError(ServingError):
    """The caller's fault. The message starts with the field, such as `prompts[1].text`."""

    code = "INVALID_ARGUMENT"


class PromptTooLongError(InvalidRequestError):
    openai_code = "context_length_exceeded"


class UnknownModelError(ServingError):
    code = "NOT_FOUND"
    openai_code = "model_not_found"


class UnavailableError(ServingError):
    """No worker could take or finish the request. Trying again may help."""

    code = "UNAVAILABLE"


class SlowReaderError(ServingError):
    """The caller left too much of its stream unread."""

    code = "RESOURCE_EXHAUSTED"


class OverloadedError(ServingError):
    """Too much is waiting. Nothing of the request has run, so it can be sent again."""

    code = "RESOURCE_EXHAUSTED"
    openai_code = "rate_limit_exceeded"


class UnauthenticatedError(ServingError):
    code = "UNAUTHENTICATED"
    openai_code = "invalid_api_key"


class EngineError(ServingError):
    """A worker failed while running the request."""


class UpstreamError(ServingError):
    """A vLLM server refused or failed the request. Its HTTP status and its message are passed on."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status
        self.code = _UPSTREAM_CODES.get(status, "INTERNAL")

    @classmethod
    def from_body(cls, body: bytes, status: int | None = None) -> Self:
        """An error inside a stream has its status in the body."""
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError):
            fields = None
        error = fields.get("error", fields) if isinstance(fields, dict) else None
        details = error if isinstance(error, dict) else {"message": error}
        message, code = details.get("message") or body.decode(errors="replace"), status or details.get("code")
        line = " ".join(str(message)[:_UPSTREAM_CHARACTERS].split()) or f"vLLM answered with status {code}"
        return cls(line, code if isinstance(code, int) and 400 <= code < 600 else 502)


def error_from_code(code: str, message: str) -> ServingError:
    kinds = {kind.code: kind for kind in ServingError.__subclasses__() if kind is not UpstreamError}
    return kinds.get(code, EngineError)(message)


def quote(text: str) -> str:
    """A caller's text inside a message, escaped and kept short."""
    return repr(text[:100])


def one_line(error: BaseException) -> str:
    """Another library's error as text for one of ours."""
    return " ".join(str(error).split()) or type(error).__name__
