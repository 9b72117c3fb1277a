"""Collects the reply to a job that the router itself wants, and no caller sees."""

from collections.abc import Callable
from http import HTTPStatus

from warmroute_proto.errors import ServingError, UnavailableError, UpstreamError
from warmroute_proto.link.jobs import Update


class WholeReply:
    """An `OutputListener`. At its end the job must be forgotten, and cancelled unless it `is_over`."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self.is_over = False
        self._on_end = on_end
        self._status = 0
        self._pieces: list[bytes] = []
        self._error: ServingError | None = None

    def body(self) -> bytes:
        """Of a good reply. Raises ServingError."""
        if self._error:
            raise self._error
        body = b"".join(self._pieces)
        if self._status != HTTPStatus.OK:
            raise UpstreamError.from_body(body, self._status)
        return body

    def pass_on(self, piece: bytes) -> bool:
        return False

    def on_update(self, update: Update) -> None:
        if update.relayed:
            self._status = self._status or update.relayed.status
            self._pieces.append(update.relayed.body)
        self._error = update.error
        if update.error or any(delta.finish_reason for delta in update.deltas):
            self.is_over = True
            self._on_end()

    def on_worker_lost(self) -> None:
        self.is_over = True
        self.on_worker_stalled()

    def on_worker_draining(self) -> None:
        """Such a job is soon over."""

    def on_worker_stalled(self) -> None:
        self._error = UnavailableError("the server was lost")
        self._on_end()
