"""Pulls KV from other workers, over the link that routers use and with the same proof of the cluster's secret."""

import asyncio
import logging

from warmroute_host.links import call_worker
from warmroute_host.sockets import is_loopback
from warmroute_index.members import Member
from warmroute_proto.errors import one_line
from warmroute_proto.link import wire
from warmroute_proto.link.channel import Channel, LinkError
from warmroute_workers.cache.stores import Transfer

logger = logging.getLogger(__name__)

_FETCH_BYTES = 2**22
_OPEN_FETCHES = 16
"""Together, these bound what a peer copies between two of its steps, and what waits in its buffers."""

_PATIENCE_SECONDS = 3.0
"""For the greeting, and then for each answer. A peer answers between its steps."""

_WARNING_SECONDS = 60.0


class PeerLinks:
    """Make it on the event loop. `pull` may be called from any thread."""

    def __init__(self, member: Member, entry_bytes: tuple[int, ...], secret: str, authorities: bytes) -> None:
        """`entry_bytes` is for each cache group. Peers are called over TLS if there are `authorities` to trust."""
        self._member = member
        self._entry_bytes = entry_bytes
        self._secret = secret
        self._authorities = authorities
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._warn_at = 0.0

    def pull(self, address: str, entries: list[wire.WantedEntry], transfer: Transfer) -> None:
        def start() -> None:
            task = asyncio.create_task(self._pull(address, entries, transfer))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        self._loop.call_soon_threadsafe(start)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _pull(self, address: str, entries: list[wire.WantedEntry], transfer: Transfer) -> None:
        try:
            if not self._secret and not is_loopback(address):
                raise LinkError("without --cluster-secret, a worker pulls only on loopback")
            async with (
                asyncio.timeout(_PATIENCE_SECONDS) as patience,
                call_worker(address, self._secret, self._authorities, caller="worker") as (channel, _, peer),
            ):
                if not self._member.can_pull_from(peer):
                    raise LinkError("its KV is of another model, dtype or layout")
                await self._fetch(channel, entries, transfer, patience)
        except LinkError as error:
            self._warn(address, one_line(error))
        except TimeoutError:
            self._warn(address, f"it gave no answer in {_PATIENCE_SECONDS:g} s")
        finally:
            transfer.deliver([], is_last=True)

    async def _fetch(
        self,
        channel: Channel[wire.ToRouter],
        entries: list[wire.WantedEntry],
        transfer: Transfer,
        patience: asyncio.Timeout,
    ) -> None:
        fetches = self._cut(entries)
        for fetch in fetches[:_OPEN_FETCHES]:
            channel.send(fetch)
        answers: dict[int, list[bytearray]] = {}
        for fetch in fetches:
            patience.reschedule(self._loop.time() + _PATIENCE_SECONDS)
            while fetch.number not in answers:
                message = await channel.receive()
                if isinstance(message, wire.Fetched):
                    answers[message.number] = message.payloads
            payloads = answers.pop(fetch.number)
            transfer.deliver(map(memoryview, payloads[: len(fetch.entries)]), is_last=False)
            if len(payloads) < len(fetch.entries) or transfer.is_cancelled:
                return
            if fetch.number + _OPEN_FETCHES < len(fetches):
                channel.send(fetches[fetch.number + _OPEN_FETCHES])

    def _cut(self, entries: list[wire.WantedEntry]) -> list[wire.Fetch]:
        batches: list[list[wire.WantedEntry]] = []
        batch_bytes = _FETCH_BYTES
        for wanted in entries:
            if batch_bytes >= _FETCH_BYTES:
                batches.append([])
                batch_bytes = 0
            batches[-1].append(wanted)
            batch_bytes += self._entry_bytes[wanted.group]
        return [wire.Fetch(number, tuple(batch)) for number, batch in enumerate(batches)]

    def _warn(self, address: str, cause: str) -> None:
        if self._loop.time() >= self._warn_at:
            self._warn_at = self._loop.time() + _WARNING_SECONDS
            logger.warning("a pull from %s failed, so the rest of its prompt is computed: %s", address, cause)
