"""A subscription to a server's events, over real ZeroMQ."""

import asyncio
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import msgspec
import pytest

from tests.support.waiting import until
from warmroute.lab.stand_in.events import EventSockets
from warmroute_servers.backend import EventSource
from warmroute_workers.bridge.mirror import feed, live_reader

KEEP_ALIVE_TIMER = "02"


@pytest.fixture
async def sockets():
    sockets = EventSockets("127.0.0.1", 0, 0, buffer_batches=9)
    yield sockets
    sockets.close()


@pytest.fixture
async def follow(monkeypatch):
    """Starts a feed that is asked every 10 ms, or every 1,000 s once it is quiet."""
    tasks = []

    def start(source, is_awaited=True):
        heard = asyncio.Queue()
        backend = SimpleNamespace(decode_events=lambda payload: msgspec.msgpack.decode(payload)[1])
        running = feed.EventFeed(source, backend, heard.put_nowait, lambda: is_awaited, lambda: 1.0)
        tasks.append(asyncio.create_task(running.run()))
        return running, heard

    monkeypatch.setattr(feed, "_IDLE_SECONDS", 0.01)
    monkeypatch.setattr(feed, "_QUIET_STRETCH", 1e5)
    yield start
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_a_quiet_server_is_not_asked_for_lost_events_until_some_are_expected(sockets, follow):
    running, heard = follow(EventSource("inproc://silent", sockets.replay_endpoint))
    for name in ("first", "second"):
        await until(lambda: running._is_quiet)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(heard.get(), 0.1)
        await sockets.publish([name], 0)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(heard.get(), 0.2)
        running.expect()
        assert await asyncio.wait_for(heard.get(), 20) == [name]


@pytest.mark.parametrize("ending", ["expect", "hurry", "time"])
async def test_events_that_no_prompt_awaits_gather_until_the_pause_ends(sockets, follow, monkeypatch, ending):
    monkeypatch.setattr(live_reader, "_PAUSE_SECONDS", 1 if ending == "time" else 600)
    running, heard = follow(EventSource(sockets.endpoint), is_awaited=False)

    async def is_subscribed():
        await sockets.publish([], 0)
        return not heard.empty()

    await until(is_subscribed)
    await sockets.publish(["late"], 0)
    await until(lambda: running._reader._alarm)
    assert ["late"] not in heard._queue
    if ending != "time":
        await until(lambda: getattr(running, ending)() or ["late"] in heard._queue)
    await until(lambda: ["late"] in heard._queue)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
async def test_the_kernel_checks_that_a_silent_publisher_is_still_there(sockets, follow):
    follow(EventSource(sockets.endpoint))
    port = f":{urlsplit(sockets.endpoint).port:04X}"

    def is_checked():
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        return any(row[2].endswith(port) and row[5].startswith(KEEP_ALIVE_TIMER) for row in rows)

    await until(is_checked)
