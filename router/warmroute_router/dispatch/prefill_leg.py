"""Runs the first leg of a split prompt on a prefill server, and gets what the second needs to fetch the KV."""

import asyncio
import time
from collections.abc import Callable
from http import HTTPStatus

from warmroute_proto.link.jobs import Sample, Update
from warmroute_router.dispatch.dispatcher import Dispatcher
from warmroute_router.dispatch.fleet import Fleet
from warmroute_router.placement.splitting import LEASE_SECONDS, Split
from warmroute_servers.kinds import BACKENDS


class PrefillLeg:
    """An `OutputListener`. Unless it is stopped, `on_end` gets the hand-off, which is empty if the leg has failed."""

    def __init__(self, split: Split, dispatcher: Dispatcher, fleet: Fleet, on_end: Callable[[bytes], None]) -> None:
        self._split = split
        self._dispatcher = dispatcher
        self._rotation = fleet.rotation
        self._on_end = on_end
        self._worker = split.prefill.worker
        self._status = 0
        self._pieces: list[bytes] = []
        self._expires_at = time.monotonic() + LEASE_SECONDS
        self._alarm = asyncio.get_running_loop().call_later(LEASE_SECONDS, self.on_worker_stalled)
        self._worker.note_sent(split.leg)
        self._link = fleet.links[self._worker]
        self._job_id = self._link.submit(split.leg.prompt, (Sample(0),), self)

    def stop(self, *, cancel: bool) -> None:
        self._alarm.cancel()
        self._link.forget(self._job_id, cancel=cancel)
        self._dispatcher.withdraw(self._split.leg)

    def pass_on(self, piece: bytes) -> bool:
        return False

    def on_update(self, update: Update) -> None:
        if update.relayed:
            self._status = self._status or update.relayed.status
            self._pieces.append(update.relayed.body)
        if update.error:
            self._status = update.error.status
        elif not any(delta.finish_reason for delta in update.deltas):
            return
        if self._status == HTTPStatus.OK:
            self._dispatcher.note_first_token(self._split.leg)
            self._worker.health.note_answer()
        elif self._status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            self._rotation.blame(self._worker, f"it answered with status {self._status}")
        self.stop(cancel=False)
        self._on_end(self._read_handoff())

    def on_worker_lost(self) -> None:
        self.stop(cancel=False)
        self._on_end(b"")

    def on_worker_draining(self) -> None:
        """A leg is soon over."""

    def on_worker_stalled(self) -> None:
        self.stop(cancel=True)
        self._on_end(b"")

    def _read_handoff(self) -> bytes:
        """On an expired lease, vLLM 0.32 would read blocks that may be another prompt's by now."""
        read = BACKENDS[self._worker.member.engine].traits.read_handoff
        if read is None or self._status != HTTPStatus.OK or time.monotonic() >= self._expires_at:
            return b""
        return read(b"".join(self._pieces))
