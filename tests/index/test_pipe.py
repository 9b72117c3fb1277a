"""The one connection to a real Redis."""

import asyncio
from types import SimpleNamespace

import pytest
from redis import RedisError

from warmroute_index import pipe as pipes
from warmroute_index.pipe import Pipe, RefusedError


@pytest.fixture
async def pipe(redis_server):
    pipe = Pipe(redis_server.url)
    yield pipe
    await pipe.close()


async def test_calls_share_a_connection_and_get_their_own_replies(pipe, redis_server):
    commands = [("ECHO", b"x" * 100_000), ("NONSENSE",), ("GET", "absent"), ("INCR", "n"), ("CLIENT", "ID")] * 2
    replies = await asyncio.gather(*map(pipe.call, commands), return_exceptions=True)
    assert [replies[at] for at in (0, 2, 3, 8)] == [b"x" * 100_000, None, 1, 2]
    assert isinstance(replies[1], RefusedError)
    assert replies[4] == replies[9]


async def test_a_late_reply_does_not_pass_for_the_next(pipe, redis_server):
    await pipe.call(("PING",))
    redis_server.pause()
    with pytest.raises(TimeoutError):
        await pipe.call(("ECHO", "late"), 0.05)
    redis_server.resume()
    assert await pipe.call(("ECHO", "next")) == b"next"


async def test_a_silent_connection_is_replaced(pipe, redis_server, monkeypatch):
    monkeypatch.setattr(pipes, "CALL_SECONDS", 0.1)
    before = await pipe.call(("CLIENT", "ID"))
    redis_server.pause()
    with pytest.raises(ConnectionError):
        await pipe.call(("PING",), 60)
    redis_server.resume()
    monkeypatch.undo()
    assert await pipe.call(("CLIENT", "ID")) != before


async def test_a_call_that_is_cut_off_fails_and_is_not_sent_again(pipe, redis_server):
    await pipe.call(("PING",))
    redis_server.pause()
    call = asyncio.create_task(pipe.call(("INCR", "n")))
    await asyncio.sleep(0)
    redis_server.kill()
    redis_server.start()
    with pytest.raises(ConnectionError):
        await call
    assert await pipe.call(("GET", "n")) is None


async def test_a_redis_py_that_keeps_its_socket_elsewhere_is_named(pipe):
    pipe._connection = SimpleNamespace(connect=pipe._connection.connect, disconnect=pipe._connection.disconnect)
    with pytest.raises(RedisError, match="this redis-py hides its socket"):
        await pipe.call(("PING",))


async def test_the_urls_password_and_database_hold(redis_server):
    redis_server.client.execute_command("ACL", "SETUSER", "ann", "on", ">pw", "+@all", "~*")
    pipe = Pipe(f"redis://ann:pw@127.0.0.1:{redis_server.port}/3")
    assert b" db=3 " in (about := await pipe.call(("CLIENT", "INFO")))
    assert b" user=ann " in about
    await pipe.close()
