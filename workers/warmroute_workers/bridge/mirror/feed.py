"""The ZeroMQ end of one rank's events: a subscription, and replays to fill its gaps and to notice a restart."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn
from urllib.parse import urlsplit

import zmq
import zmq.asyncio

from warmroute_servers.backend import Backend, Event, EventSource, Malformed
from warmroute_workers.bridge.mirror.live_reader import BUSY_SECONDS, LiveReader
from warmroute_workers.bridge.mirror.sequencing import Break, Sequencer, Step

_IDLE_SECONDS = 1.0
_QUIET_STRETCH = 5
_REPLY_SECONDS = 2.0
_KEEP_ALIVE_SECONDS = 10
_END_OF_REPLAY = b"\xff" * 8


class EventFeed:
    def __init__(
        self,
        source: EventSource,
        backend: Backend,
        on_news: Callable[[list[Event] | Break], None],
        is_awaited: Callable[[], bool],
        stretch: Callable[[], float],
    ) -> None:
        """Call `expect` when `is_awaited` turns true."""
        self._is_awaited = is_awaited
        self._stretch = stretch
        self._reader: LiveReader | None = None
        self.replay_fails = False
        self.caught_up = asyncio.Event()
        """Set once the first replay has ended, one way or the other."""
        self._source = source
        self._decode = backend.decode_events
        self._on_news = on_news
        self._sequencer = Sequencer(can_replay=source.replay is not None)
        self._replay_needed = asyncio.Event()
        self._heard_at = self._rested_at = 0.0
        self._is_quiet = False  # Whether an idle check has found nothing, and nothing has happened since.

    async def run(self) -> None:
        """Until cancelled. Raises zmq.ZMQError for an endpoint that cannot be used."""
        context = zmq.asyncio.Context()
        context.linger = 0
        context.rcvhwm = 0  # A server drops what a slow reader has no room for.
        tasks: list[asyncio.Task[NoReturn]] = []
        try:
            live = _open(context, zmq.SUB, self._source.events)
            _keep_alive(live)
            monitor = live.get_monitor_socket(zmq.EVENT_DISCONNECTED)
            live.subscribe(b"")
            await self._attach(live)
            tasks += [asyncio.create_task(self._read_forever(live)), asyncio.create_task(self._watch_forever(monitor))]
            if self._source.replay:
                tasks.append(asyncio.create_task(self._replay_forever(context, self._source.replay)))
            else:
                self.caught_up.set()
            await asyncio.gather(*tasks)
        finally:
            self.caught_up.set()
            for task in tasks:
                task.cancel()
            if self._reader:
                self._reader.stop()
            context.destroy()

    def expect(self) -> None:
        """Take events in as they come."""
        self._end_quiet()
        if self._reader:
            self._reader.resume()

    def hurry(self) -> None:
        """If events are being left to gather, take in all that have come by now."""
        self._end_quiet()
        if self._reader:
            self._reader.hurry()

    async def _attach(self, live: zmq.asyncio.Socket) -> None:
        endpoint = self._source.events
        if self._source.may_listen and not await _is_listening(endpoint):
            with suppress(zmq.ZMQError):  # The address is another machine's.
                live.bind(endpoint)
                return
        live.connect(endpoint)

    async def _read_forever(self, live: zmq.asyncio.Socket) -> NoReturn:
        self._reader = LiveReader(zmq.Socket.shadow(live.underlying), self._take_live, self._is_awaited)
        await self._reader.run()

    def _take_live(self, frames: list[bytes]) -> None:
        self._heard_at = time.monotonic()
        if batch := _numbered_batch(frames):
            self._pass_on(self._sequencer.on_live(*batch))
        else:  # If this was a batch, a replay will bring it.
            self._on_news([Malformed("a message has no sequence number", may_remove=not self._source.replay)])

    async def _watch_forever(self, monitor: zmq.asyncio.Socket) -> NoReturn:
        while True:
            await monitor.recv_multipart()
            self.hurry()
            self._pass_on(self._sequencer.on_disconnect())

    async def _replay_forever(self, context: zmq.asyncio.Context, endpoint: str) -> NoReturn:
        while True:
            # What is left of an unfinished replay must not be taken for the next, so that gets a new socket.
            with _open(context, zmq.DEALER, endpoint) as socket:
                socket.connect(endpoint)
                while await self._replay(socket):
                    await self._until_replay_is_due()
            await self._until_replay_is_due()

    async def _replay(self, socket: zmq.asyncio.Socket) -> bool:
        """Returns whether it ran to its end."""
        self._is_quiet = not self._sequencer.wants_replay
        await socket.send_multipart([b"", self._sequencer.begin_replay().to_bytes(8)])
        has_answered = False
        while not self._sequencer.is_replay_abandoned and await socket.poll(round(_REPLY_SECONDS * 1000)):
            frames = await socket.recv_multipart()
            has_answered = True
            self.replay_fails = False
            if _END_OF_REPLAY in frames[-2:-1]:
                self._pass_on(self._sequencer.on_replay_end())
                self.caught_up.set()
                return True
            if batch := _numbered_batch(frames):
                self._pass_on(self._sequencer.on_replayed(*batch))
            await self._rest()
        self._is_quiet = False
        if not has_answered and not self._sequencer.is_replay_abandoned:
            self.replay_fails = True
            self._pass_on(self._sequencer.on_replay_failure())
        elif not self._sequencer.is_replay_abandoned:  # Its end was dropped.
            self._sequencer.wants_replay = True
        self.caught_up.set()
        return False

    async def _until_replay_is_due(self) -> None:
        """The loss of the newest batch shows only when another comes, so an idle publisher is asked.

        Each answer repeats that batch. So a publisher that stays idle is asked more rarely.
        """
        self._heard_at = time.monotonic()
        while not self._sequencer.wants_replay:
            pause_seconds = _IDLE_SECONDS * self._stretch() * (_QUIET_STRETCH if self._is_quiet else 1)
            left = self._heard_at + pause_seconds - time.monotonic()
            if left <= 0:
                return
            self._replay_needed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await self._replay_needed.wait()

    def _end_quiet(self) -> None:
        if self._is_quiet:
            self._is_quiet = False
            self._heard_at = time.monotonic()
            self._replay_needed.set()

    def _pass_on(self, steps: list[Step]) -> None:
        for step in steps:
            self._end_quiet()
            self._on_news(step if isinstance(step, Break) else self._decode(step))
        if self._sequencer.wants_replay:
            self._replay_needed.set()

    async def _rest(self) -> None:
        """A socket that has a message ready returns it without letting other tasks run."""
        if time.monotonic() - self._rested_at > BUSY_SECONDS:
            await asyncio.sleep(0)
            self._rested_at = time.monotonic()


def _open(context: zmq.asyncio.Context, kind: int, endpoint: str) -> zmq.asyncio.Socket:
    socket = context.socket(kind)
    socket.ipv6 = "[" in endpoint
    return socket


def _keep_alive(subscription: zmq.asyncio.Socket) -> None:
    """A subscriber never writes, so it would not notice that its server's machine has restarted."""
    subscription.tcp_keepalive = 1
    subscription.tcp_keepalive_idle = _KEEP_ALIVE_SECONDS
    subscription.tcp_keepalive_intvl = _KEEP_ALIVE_SECONDS


def _numbered_batch(frames: list[bytes]) -> tuple[int, bytes] | None:
    """From the last two frames, since older versions replay without a topic."""
    if len(frames) < 2 or len(frames[-2]) != len(_END_OF_REPLAY) or frames[-2] == _END_OF_REPLAY:
        return None
    return int.from_bytes(frames[-2]), frames[-1]


async def _is_listening(endpoint: str) -> bool:
    try:
        address = urlsplit(endpoint)
        async with asyncio.timeout(_REPLY_SECONDS):
            _, writer = await asyncio.open_connection(address.hostname, address.port)
    except (OSError, ValueError):
        return False
    writer.close()
    return True
