"""Errors, typed by whose fault they are. Every message is one line that names the cause."""

import json
from typing import ClassVar, Self

_UPSTREAM_CHARACTERS = 4096


class StartError(Exception):
    """A process cannot start with the settings it was given."""


class ServingError(Exception):
    """A request failed. The router's front/errors.py says what each `status` means to callers."""

    status: int = 500
    openai_code: ClassVar[str | None] = None
    """Where OpenAI has a name for the fault that clients act on."""

    def __init__(self, problem: str, field: str = "") -> None:
        """`field` is the part of the request that is at fault, such as `prompts[1].text`."""
        super().__init__(problem)
        self.problem = problem
        self.field = field

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}" if self.field else self.problem


class InvalidRequestError(ServingError):
    """The caller's fault."""

    status = 400


class PromptTooLongError(InvalidRequestError):
    openai_code = "context_length_exceeded"


class UnknownModelError(ServingError):
    status = 404
    openai_code = "model_not_found"


class UnknownRequestError(ServingError):
    status = 404


class UnavailableError(ServingError):
    """No worker could take or finish the request. Trying again may help."""

    status = 503


class SlowReaderError(ServingError):
    """The caller left too much of its stream unread."""

    status = 429


class OverloadedError(ServingError):
    """Too much is waiting. Nothing of the request has run, so it can be sent again."""

    status = 429
    openai_code = "rate_limit_exceeded"


class LimitError(OverloadedError):
    """The request would exceed one of its tenant's limits."""

    def __init__(self, problem: str, limit_name: str, retry_after: int | None) -> None:
        """`retry_after` is in seconds, or None if no wait would help."""
        super().__init__(problem)
        self.limit_name = limit_name
        self.retry_after = retry_after


class OutOfFilesError(OverloadedError):
    """One of our own processes can open no further connection. That says nothing of any server."""

    @classmethod
    def at(cls, limit: int) -> Self:
        return cls(f"warmroute is overloaded: a process is at its limit of {limit} open files (ulimit -Hn)")


class UnauthenticatedError(ServingError):
    status = 401
    openai_code = "invalid_api_key"


class EngineError(ServingError):
    """A worker, or the router itself, failed while running the request."""


class UpstreamError(ServingError):
    """An outside server refused or failed the request. Its HTTP status and its message are passed on."""

    retry_after: int | None = None

    def __init__(self, problem: str, status: int) -> None:
        super().__init__(problem)
        self.status = status

    @classmethod
    def from_body(cls, body: bytes, status: int | None = None) -> Self:
        """An error inside a stream has its status in the body."""
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError):
            fields = None
        error = fields.get("error", fields) if isinstance(fields, dict) else None
        details = error if isinstance(error, dict) else {"message": error}
        message = details.get("message") or body.decode(errors="replace")
        code = status or details.get("code")
        line = " ".join(str(message)[:_UPSTREAM_CHARACTERS].split()) or f"the server answered with status {code}"
        return cls(line, code if isinstance(code, int) and 400 <= code < 600 else 502)


def quote(text: str) -> str:
    """A caller's text inside a message, escaped and kept short."""
    return repr(text[:100])


def one_line(error: BaseException) -> str:
    """Another library's error as text for one of ours."""
    return " ".join(str(error).split()) or type(error).__name__
