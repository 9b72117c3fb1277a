"""Runs the first leg of a split prompt on a prefill server, and gets what the second needs to fetch the KV."""

import asyncio
import time
from collections.abc import Callable
from http import HTTPStatus

from warmroute_proto.errors import ServingError
from warmroute_proto.link.jobs import Sample
from warmroute_router.apis.forwarded import find_usage
from warmroute_router.dispatch.dispatcher import Dispatcher
from warmroute_router.dispatch.fleet import Fleet
from warmroute_router.dispatch.whole_reply import WholeReply
from warmroute_router.placement.splitting import LEASE_SECONDS, Split
from warmroute_servers.kinds import BACKENDS
from warmroute_servers.usage import ServerUsage

OnEnd = Callable[[bytes, ServerUsage | None], None]
"""It gets the hand-off, which is empty if the leg has failed, and the leg's usage."""


class PrefillLeg:
    """Unless it is stopped, it calls `on_end`."""

    def __init__(self, split: Split, dispatcher: Dispatcher, fleet: Fleet, on_end: OnEnd) -> None:
        self._ticket = split.leg
        self._dispatcher = dispatcher
        self._rotation = fleet.rotation
        self._on_end = on_end
        self._worker = split.prefill.worker
        self._reply = WholeReply(self._end)
        self._expires_at = time.monotonic() + LEASE_SECONDS
        self._alarm = asyncio.get_running_loop().call_later(LEASE_SECONDS, self._give_up)
        self._worker.note_sent(split.leg)
        self._link = fleet.links[self._worker]
        self._job_id = self._link.submit(split.leg.prompt, (Sample(0),), self._reply)

    def stop(self) -> None:
        self._alarm.cancel()
        self._link.forget(self._job_id, cancel=not self._reply.is_over)
        self._dispatcher.withdraw(self._ticket)

    def _give_up(self) -> None:
        self.stop()
        self._on_end(b"", None)

    def _end(self) -> None:
        try:
            body = self._reply.body()
        except ServingError as error:
            if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                self._rotation.blame(self._worker, error.problem)
            self._give_up()
            return
        self._dispatcher.note_first_token(self._ticket)
        self._worker.health.note_answer()
        self.stop()
        read = BACKENDS[self._worker.member.engine].traits.read_handoff
        # On an expired lease, vLLM 0.32 would read blocks that may be another prompt's by now.
        handoff = read(body) if read and time.monotonic() < self._expires_at else b""
        self._on_end(handoff, find_usage(body, is_event=False))
